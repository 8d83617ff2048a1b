"""A function for each command, with its settings as keywords and its help as the docstring."""

import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from ._calls import Call
from ._settings import COMMANDS, OF_MODEL, Command, Setting

# Help texts for the settings whose command-line help does not hold in Python.
HELP = {
    "out": "Save the result in this folder, and reuse or resume what is there [default: nothing is saved]",
    "quiet": "Show no progress",
    "columns": 'Where the columns have other names: {"prompt": "statement"}',
    "set": 'Change a setting in every step that has it, or in one step: {"n": 8, "train.steps": 100}',
}
ALSO = {
    "table": "A path, a list of dicts, a dict of columns or a data frame.",
    "passages": "A path, a list of passages, or a table.",
    "prompt": "Here a conversation is a list of dicts.",
    "words": "A path or a list.",
    "artifact": "A path, or the `Result` that made it.",
    "units": "Also as [(9, 6), (9, 9)].",
}


def is_method(command: Command) -> bool:
    """Whether a command is a method of `Model`."""
    return "model" in command.settings and " " not in command.name


def parameters(command: Command, as_method: bool) -> list[Setting]:
    """The settings that a command's function takes, with the positional ones first."""
    own = [setting for setting in command.settings.values() if not (as_method and setting.name == "model")]
    return sorted(own, key=lambda setting: not setting.is_positional)


def _parameter(setting: Setting) -> inspect.Parameter:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD if setting.is_positional else inspect.Parameter.KEYWORD_ONLY
    default = inspect.Parameter.empty if setting.is_required else setting.default
    return inspect.Parameter(setting.keyword, kind, default=default)


def _docstring(command: Command, as_method: bool) -> str:
    lines = [command.about, "", "Parameters", "----------"]
    for setting in parameters(command, as_method):
        own = setting.help if command.name == "export" else HELP.get(setting.name, setting.help)
        text = own.rstrip(".") + ". " + ALSO.get(setting.form, "")
        if as_method and setting.name in OF_MODEL:
            text += "If not given, as in `load`."
        choices = f" : {' | '.join(setting.choices)}" if setting.choices else ""
        lines += [setting.keyword + choices, *textwrap.wrap(text, 100, initial_indent="    ", subsequent_indent="    ")]
    return "\n".join(lines)


def function_of(name: str, module: str, as_method: bool = False) -> Callable[..., Any]:
    command = COMMANDS[name]
    own = [_parameter(setting) for setting in parameters(command, as_method)]
    first = [inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)] if as_method else []
    signature = inspect.Signature(first + own)

    def function(*arguments: Any, **keywords: Any) -> Any:
        if as_method and "model" in keywords:
            raise TypeError(f"{name} runs on the model whose method it is; `chainprobe.load` opens another")
        if len(arguments) > len(first) + sum(setting.is_positional for setting in command.settings.values()):
            keywords_only = [setting.keyword for setting in parameters(command, as_method) if not setting.is_positional]
            raise TypeError(f"{name} takes these by keyword only: {', '.join(keywords_only)}")
        # `Call` gives a better error for an unknown keyword than `bind` would.
        unknown = {keyword: value for keyword, value in keywords.items() if keyword not in signature.parameters}
        known = {keyword: value for keyword, value in keywords.items() if keyword not in unknown}
        given = dict((signature.bind_partial if unknown else signature.bind)(*arguments, **known).arguments)
        if as_method:
            given["model"] = given.pop("self")
        return Call(command, dict.fromkeys(unknown, True) | given).run()

    function.__name__ = name.split()[-1]
    function.__qualname__ = f"Model.{name}" if as_method else function.__name__
    function.__module__ = module
    function.__doc__ = _docstring(command, as_method)
    vars(function)["__signature__"] = signature
    return function
