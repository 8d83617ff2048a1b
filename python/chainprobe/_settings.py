"""The commands' settings as the native module declares them, and Python's values as those settings."""

import json
import keyword
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _native
from ._errors import InputError
from ._inputs import conversation, is_conversation
from ._types import is_real, is_whole, plain, several, wrong_type

# The settings that `load` takes, which then become the defaults of that model's commands.
OF_MODEL = ("device", "dtype", "kernels", "memory", "threads", "bos", "chat", "thinking", "base_weights", "quiet")


@dataclass(frozen=True)
class Setting:
    name: str
    help: str
    form: str
    choices: list[str]
    # The setting's default as text, if it declares one.
    usual: str | None
    takes_many: bool
    is_positional: bool
    is_required: bool

    @property
    def keyword(self) -> str:
        return f"{self.name}_" if keyword.iskeyword(self.name) else self.name

    @property
    def default(self) -> Any:
        """The default that a signature shows. None leaves the choice to the command, or to `load`."""
        if self.name in OF_MODEL:
            return None
        if self.form == "switch":
            return False
        if self.usual is None or self.form == "model":
            return None
        return {"whole": int, "real": float}.get(self.form, str)(self.usual)

    def converted(self, value: Any) -> Any:
        """Converts a Python value to this setting's JSON form."""
        if self.form in ("spans", "reals"):
            return _listed(self.keyword, value)
        if self.form == "numbers":
            return _numbers(self.keyword, value)
        if self.form == "units":
            return _units(self.keyword, value)
        if self.form == "columns" and isinstance(value, Mapping):
            return [f"{name}={_as_typed(own)}" for name, own in value.items()]
        if self.form == "prompt" and is_conversation(value):
            value = conversation(value)
        if not self.takes_many:
            return self._one(plain(value))
        return [self._one(item) for item in _not_empty(self.keyword, several(value))]

    def _one(self, value: Any) -> Any:
        match self.form:
            case "switch" if not isinstance(value, bool | np.bool_):
                raise wrong_type(self.keyword, "True or False", value)
            case "whole" if not is_whole(value):
                raise wrong_type(self.keyword, "a whole number", value)
            case "real" if not is_real(value):
                raise wrong_type(self.keyword, "a number", value)
            case "real" if not math.isfinite(value):
                raise InputError(f"`{self.keyword}` must be a finite number, not {value}")
            case "size" if not (is_real(value) or isinstance(value, str)):
                raise wrong_type(self.keyword, 'a number of bytes, or text such as "4GB"', value)
            case "prompt" if is_conversation(value):
                return conversation(value)
            case "prompt" if not isinstance(value, str):
                raise wrong_type(self.keyword, "text, or a list of turns", value)
            case "text" | "columns" if not isinstance(value, str):
                raise wrong_type(self.keyword, "text" if self.form == "text" else "a dict or text", value)
            case "label" if not isinstance(value, str | int):
                raise wrong_type(self.keyword, "text or a whole number", value)
            case "label":
                return str(value)
            case "switch" | "text" | "prompt" | "columns":
                return value
            case "whole":
                return int(value)
            case "real":
                return float(value)
            case "size":
                return value if isinstance(value, str) else f"{value:.0f}"
        if not isinstance(value, str | os.PathLike):
            raise wrong_type(self.keyword, "a name or a path", value)
        return os.path.expanduser(os.fspath(value))


def _as_typed(value: Any) -> str:
    """A value in `set` or `columns`, as on the command line. A tuple within a list is a head or a neuron."""
    value = plain(value)
    if value is None:
        return ""
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, range) and value.step == 1:
        return f"{value.start}:{value.stop}"
    return ",".join(".".join(map(str, several(item))) for item in several(value))


def _not_empty(name: str, items: list[Any]) -> list[Any]:
    if not items:
        raise InputError(f"`{name}` is empty")
    return items


def _numbers(name: str, value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, range) and value.step == 1:
        return f"{value.start}:{value.stop}"
    items = _not_empty(name, several(value))
    for item in items:
        if not is_whole(item):
            raise wrong_type(name, 'whole numbers, a range, or text such as "1-6"', item)
    return ",".join(map(str, items))


def _listed(name: str, value: Any) -> str:
    """Spans or real numbers, with commas between them."""
    if isinstance(value, range) and value.start >= 0:
        return _numbers(name, value)
    items = _not_empty(name, several(value))
    for item in items:
        if not (isinstance(item, str) or is_real(item)):
            raise wrong_type(name, "a number, text, or a list of them", item)
    return ",".join(map(str, items))


def _units(name: str, value: Any) -> list[str]:
    is_one = isinstance(value, tuple) and all(is_whole(part) for part in value[:2]) and len(value) > 1
    written = []
    for unit in _not_empty(name, [value] if is_one else several(value)):
        # As numbers, the heads 10.1 and 10.10 would be the same.
        if not isinstance(unit, str | tuple | list):
            raise wrong_type(name, 'pairs such as (9, 6), or text such as "9.6"', unit)
        written.append(".".join(map(str, several(unit))))
    return written


@dataclass(frozen=True)
class Command:
    # The command's name as it is typed: `reach` or `lab train`.
    name: str
    about: str
    # The command's settings, by their Python keywords.
    settings: dict[str, Setting]


def _described() -> dict[str, Command]:
    commands = {}
    for command in json.loads(_native.describe()):
        # `--json` is left out, since a `Result` is JSON already.
        settings = [Setting(**fields) for fields in command["settings"] if fields["name"] != "json"]
        by_keyword = {setting.keyword: setting for setting in settings}
        commands[command["name"]] = Command(command["name"], command["about"], by_keyword)
    return commands


COMMANDS = _described()


def as_json(command: str, keywords: Mapping[str, Any]) -> str:
    """Some of a command's settings as JSON, for a native call that takes only those settings."""
    settings = COMMANDS[command].settings
    return json.dumps({name: settings[name].converted(value) for name, value in keywords.items() if value is not None})
