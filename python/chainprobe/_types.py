"""Type aliases for arguments, and shared checks of their values."""

import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._errors import InputError


class Frame(Protocol):
    """A data frame of pandas or Polars."""

    @property
    def columns(self) -> Any: ...


Array: TypeAlias = NDArray[np.float32]
PathLike: TypeAlias = str | os.PathLike[str]
# A number, several, or as on the command line: "1-6" or "14:23".
Numbers: TypeAlias = int | Iterable[int] | str
# Heads or neurons: [(9, 6), (9, 9)], or "9.6,9.9".
Units: TypeAlias = str | Iterable[str | Iterable[int]] | tuple[int, int]
Conversation: TypeAlias = Sequence[Mapping[str, Any]]
# A table: a file, rows as dicts, a dict of columns, a data frame, or prompts alone.
Rows: TypeAlias = PathLike | Iterable[Mapping[str, Any] | str | Conversation] | Mapping[str, Any] | Frame
Positions: TypeAlias = SupportsIndex | slice | Iterable[SupportsIndex] | None
# The text of exactly one token, with its leading space, or its id.
Token: TypeAlias = str | SupportsIndex

# The exclusive upper limit on any count that Python passes to the native module.
LARGEST = 2**31


def wrong_type(name: str, wanted: str, value: object) -> TypeError:
    return TypeError(f"`{name}` must be {wanted}, not {type(value).__name__}")


def is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_real(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def plain(value: Any) -> Any:
    """An array, a tensor, a series or a NumPy number as Python's own lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def several(value: Any) -> list[Any]:
    """The items of a collection, or a lone value in a list."""
    value = plain(value)
    is_collection = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    if isinstance(value, range) and value[LARGEST // 256 :]:
        raise InputError(f"{value} is too long")
    return [plain(item) for item in value] if is_collection else [value]


def whole(name: str, value: Any, limit: int = LARGEST) -> int:
    """Checks that a value is a whole number from 0 to `limit - 1`, and returns it as an int."""
    value = plain(value)
    if not is_whole(value):
        raise wrong_type(name, "a whole number", value)
    if not 0 <= value < limit:
        raise InputError(f"`{name}` must be from 0 to {limit - 1}, not {value}")
    return int(value)


def position_in(length: int, position: Any) -> int:
    """Converts a position that may count from the end to one that counts from the start."""
    position = plain(position)
    if not is_whole(position):
        raise TypeError(f"a position must be a whole number, not {type(position).__name__}")
    if not -length <= position < length:
        raise InputError(f"position {position} is out of range: the run has {length} tokens")
    return int(position) % length


def positions_in(length: int, positions: Positions) -> list[int]:
    if positions is None:
        return list(range(length))
    listed = range(length)[positions] if isinstance(positions, slice) else several(positions)
    if not listed:
        raise InputError(f"`positions` is {positions}, which has none of the run's {length} tokens")
    return [position_in(length, position) for position in listed]


def float32(name: str, value: Any) -> Array:
    """A contiguous copy of some finite real numbers."""
    array = np.asarray(value)
    if array.dtype.kind not in "fiu":
        kind = f"an array of {array.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
        raise TypeError(f"{name} must be an array of real numbers, not {kind}")
    with np.errstate(over="ignore"):
        converted = np.array(array, dtype=np.float32, order="C")
    if not np.isfinite(converted).all():
        raise InputError(f"{name} holds NaN or infinity")
    return converted
