"""Writes the commands' type stubs from the installed package: `python -I python/stubs.py`."""

from pathlib import Path

from chainprobe._settings import COMMANDS, Command, Setting
from chainprobe._signatures import is_method, parameters

HEAD = """\
# Written by python/stubs.py, from the commands' settings.

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, overload

from ._calls import Loaded
from ._result import Result
from ._types import Conversation, Numbers, PathLike, Rows, Units
"""
TYPES = {
    "switch": "bool",
    "whole": "int",
    "real": "float",
    "text": "str",
    "prompt": "str | Conversation",
    "label": "str | int",
    "size": "int | str",
    "numbers": "Numbers",
    "spans": "int | str | Iterable[int | str]",
    "reals": "float | str | Iterable[float]",
    "units": "Units | Result",
    "columns": "Mapping[str, Any] | str",
    "table": "Rows",
    "passages": "Rows | Result",
    "words": "PathLike | Iterable[str]",
    "artifact": "PathLike | Result",
    "model": "PathLike | Result | Loaded",
    "path": "PathLike",
}
RETURNS = {
    "export": "Path",
    "models": "list[dict[str, Any]]",
    "programs": "list[dict[str, Any]]",
    "lab data": "list[str]",
}


def parameter(setting: Setting) -> str:
    own = f"Literal[{', '.join(map(repr, setting.choices))}]" if setting.choices else TYPES[setting.form]
    if setting.takes_many and setting.form not in ("numbers", "units", "columns"):
        own = f"{own} | Iterable[{own}]"
    if setting.name == "layer":
        own += " | Result"
    if setting.is_required:
        return f"{setting.keyword}: {own}"
    return f"{setting.keyword}: {own}{' | None' if setting.default is None else ''} = {setting.default!r}"


def definition(command: Command, words: list[str], returned: str) -> list[str]:
    lines = [f"def {command.name.split()[-1]}(", "   "]
    for word in words:
        if lines[-1].strip() and len(lines[-1]) + len(word) > 112:
            lines.append("   ")
        lines[-1] += f" {word},"
    return [*lines, f") -> {returned}:", f'    """{command.about}"""']


def stub(command: Command, as_method: bool = False) -> list[str]:
    settings = parameters(command, as_method)
    words = ["self"] if as_method else []
    words += [parameter(setting) for setting in settings if setting.is_positional]
    keywords = [parameter(setting) for setting in settings if not setting.is_positional]
    words += ["*", *keywords] if keywords else []
    if command.name != "study":
        return definition(command, words, RETURNS.get(command.name, "Result"))
    # A dry run gives its plan as text, and Slurm its jobs.
    here = [
        word.replace(": bool", ": Literal[False]") if word.startswith(("dry_run", "slurm")) else word for word in words
    ]
    return ["@overload", *definition(command, here, "Result"), "@overload", *definition(command, words, "Result | str")]


def stubs() -> dict[str, str]:
    """Each file's name and text."""
    methods = [line for own in COMMANDS.values() if is_method(own) for line in stub(own, as_method=True)]
    functions = [line for name in ("export", "models", "report", "study") for line in stub(COMMANDS[name])]
    of_lab = [line for own in COMMANDS.values() if own.name.startswith("lab ") for line in stub(own)]
    return {
        "_commands.pyi": "\n".join(
            [HEAD, "class Commands(Loaded):", *(f"    {own}" for own in methods), "", *functions, ""]
        ),
        "lab.pyi": "\n".join([HEAD, *of_lab, ""]),
    }


if __name__ == "__main__":
    for name, text in stubs().items():
        (Path(__file__).parent / "chainprobe" / name).write_text(text, encoding="utf-8")
