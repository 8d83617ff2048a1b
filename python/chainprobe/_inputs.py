"""Lists, dicts and data frames as the files that the commands read."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from ._errors import InputError
from ._types import plain, several, wrong_type

SHAPES = "a path, a list of dicts, a dict of columns or a data frame"


def table(name: str, value: Any, column_of_text: str) -> bytes:
    """A table as a JSON array, whose rows count from 0 as Python's do. A text-only row goes in `column_of_text`."""
    rows: list[str] = []
    for row in _rows(name, value):
        if is_conversation(row):
            row = {"messages": row}
        if not isinstance(row, str | Mapping):
            raise TypeError(f"row {len(rows)} of `{name}` must be a dict or text, not {type(row).__name__}")
        cells = {column_of_text: row} if isinstance(row, str) else row
        rows.append(json.dumps(_cell(cells), default=str))
    if not rows:
        raise InputError(f"`{name}` has no rows")
    return ("[\n" + ",\n".join(rows) + "\n]\n").encode()


def is_conversation(value: Any) -> bool:
    """Whether a value is a list of turns, each a dict."""
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(turn, Mapping) for turn in value)


def is_prompt(value: Any) -> bool:
    return isinstance(value, str) or is_conversation(value)


def conversation(turns: Any) -> str:
    """A conversation as JSON. Each turn starts with its role, by which the commands recognise a conversation."""
    for turn in turns:
        if "role" not in turn and "from" not in turn:
            raise InputError(f"a turn needs a `role` or a `from`, and this one has {list(turn)}")
    return json.dumps([{key: None for key in ("role", "from") if key in turn} | _cell(turn) for turn in turns])


def words(name: str, value: Any) -> bytes:
    listed = several(value)
    for word in listed:
        if not isinstance(word, str):
            raise wrong_type(name, "a path or a list of words", word)
    return "".join(f"{word}\n" for word in listed).encode()


def _rows(name: str, value: Any) -> Iterable[Any]:
    if hasattr(value, "columns"):
        columns = list(value.columns)
        if len(set(columns)) < len(columns):
            raise InputError(f"`{name}` has two columns of one name")
        return _from_columns(name, {column: value[column] for column in columns})
    if isinstance(value, Mapping):
        is_one_row = any(isinstance(cell, str) or not isinstance(cell, Iterable) for cell in value.values())
        return [value] if is_one_row else _from_columns(name, value)
    if isinstance(value, bytes) or not isinstance(value, Iterable):
        raise wrong_type(name, SHAPES, value)
    return value


def _from_columns(name: str, columns: Mapping[Any, Any]) -> list[dict[Any, Any]]:
    if any(isinstance(cells, Mapping) for cells in columns.values()):
        raise TypeError(f"each column of `{name}` must be a list, not a dict")
    listed = {column: list(cells) for column, cells in columns.items()}
    lengths = {column: len(cells) for column, cells in listed.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(f"the columns of `{name}` differ in length: {lengths}")
    return [dict(zip(listed, cells, strict=True)) for cells in zip(*listed.values(), strict=True)]


def _cell(value: Any, keeps_bools: bool = False) -> Any:
    """A cell as a JSON value. Any of pandas' missing values is null.

    True and False become text, as in the frame's CSV file, except within tools and tool calls.
    """
    value = plain(value)
    if isinstance(value, Mapping):
        return {str(key): _cell(own, keeps_bools or key in ("tools", "tool_calls")) for key, own in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return [_cell(item, keeps_bools) for item in value]
    if isinstance(value, bool) and not keeps_bools:
        return str(value)
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return None if type(value).__name__ in ("NAType", "NaTType") else value
