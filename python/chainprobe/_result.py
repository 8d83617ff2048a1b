"""A command's result, and its figures."""

import base64
import html
import json
import math
import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._errors import InputError
from ._scratch import Scratch
from ._types import Array, PathLike, wrong_type
from ._work import Work

# The tensors of a file of more bytes than this are mapped, and not read.
MOST_READ = 2**32


def _path(name: str, value: PathLike) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise wrong_type(name, "a path", value)
    return Path(value).expanduser()


def _padded(grid: Any, layers: int) -> Any:
    """A hybrid model's grid by block and head, with NaN for the heads that a block lacks. Other values are kept."""
    if not isinstance(grid, list) or len(grid) != layers or not all(isinstance(row, list) and row for row in grid):
        return grid
    heads = max(map(len, grid))
    return [row + [np.full(np.shape(row[0]), np.nan).tolist()] * (heads - len(row)) for row in grid]


class Figure:
    """One of a result's figures. A notebook shows it."""

    def __init__(self, result: _native.Result, index: int, caption: str) -> None:
        self._result = result
        self._index = index
        self.caption = caption

    @cached_property
    def _drawn(self) -> tuple[bytes, str, int]:
        return self._result.picture(self._index)

    @property
    def png(self) -> bytes:
        """The content of a PNG file."""
        return self._drawn[0]

    @property
    def svg(self) -> str:
        """The content of an SVG file."""
        return self._drawn[1]

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return self.png, {"width": self._drawn[2]}

    def _html(self) -> str:
        source = f"data:image/png;base64,{base64.b64encode(self.png).decode()}"
        image = f'<img src="{source}" width="{self._drawn[2]}" style="max-width:100%" alt="">'
        return f"{image}<p><small>{html.escape(self.caption)}</small></p>"

    def __repr__(self) -> str:
        return f"<Figure: {self.caption}>"


class Named(dict[str, Any]):
    """A dict that lists its keys when one is missing."""

    def __missing__(self, key: str) -> Any:
        raise KeyError(f"{key!r} is not one of: {', '.join(self)}")


class Result(Mapping[str, Any]):
    """A command's result. As a mapping it is `result.json`: `result["reach"]["value"]`.

    A notebook shows its sentence, its short tables and its figures, and `print` all but the figures. Unless the command
    had `out`, its files are in a temporary folder that goes with this object; `save` keeps them.
    """

    def __init__(self, native: _native.Result, scratch: Scratch | None, keywords: Mapping[str, str]) -> None:
        self._native = native
        self._scratch = scratch
        self._path = native.folder().absolute()
        # The keyword of each input that was given as a Python object, by the path of the file that holds it.
        self._keywords = keywords

    @classmethod
    def open(cls, folder: PathLike) -> "Result":
        """Reads a result that was saved from the command line or from Python, without loading the model."""
        return cls(_native.Result(_path("folder", folder)), None, {})

    @cached_property
    def _json(self) -> dict[str, Any]:
        return Named(json.loads(self._native.json()))

    @cached_property
    def _summary(self) -> dict[str, Any]:
        summary: dict[str, Any] = json.loads(self._native.summary())
        return summary

    def __getitem__(self, key: str) -> Any:
        return self._json[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._json)

    def __len__(self) -> int:
        return len(self._json)

    @property
    def answer(self) -> str:
        """The sentence that answers the command's question."""
        return self._by_keyword(self._summary["answer"])

    @property
    def notes(self) -> list[str]:
        """Notes on what could make the answer wrong, and on how the inputs were understood."""
        return [self._by_keyword(note) for note in self._summary["notes"]]

    def _by_keyword(self, sentence: str) -> str:
        for path, keyword in self._keywords.items():
            sentence = sentence.replace(path, keyword)
        return sentence

    @property
    def folder(self) -> Path | None:
        """The folder where the result is saved, or None if it is unsaved."""
        return None if self._scratch else self._path

    @property
    def is_reused(self) -> bool:
        """Whether the result was found in its folder rather than computed."""
        return self._native.is_reused()

    @cached_property
    def tables(self) -> dict[str, dict[str, list[Any]]]:
        """The result's CSV tables, each as a dict of columns: `pandas.DataFrame(result.tables["items"])`."""
        return Named(json.loads(self._native.tables()))

    @cached_property
    def figures(self) -> dict[str, Figure]:
        """The result's figures, by the stems of their file names."""
        listed = enumerate(self._summary["figures"])
        return Named({own["name"]: Figure(self._native, index, own["caption"]) for index, own in listed})

    def array(self, *keys: str | int) -> NDArray[np.float64]:
        """A grid as an array, with NaN for null: `array("pooled")`, or `array("grids", 0, "accuracy")`.

        A name in place of an index takes that field of every item: `array("pairs", "effect")`.
        """
        found = _picked(self._json, keys)
        if self["kind"] in ("logits", "attention", "strides") and "delta_rule" in self["run"]["model"]:
            found = _padded(found, self["run"]["model"]["layers"])
        try:
            grid = np.array(found, dtype=object)
            if not any(isinstance(cell, str) for cell in grid.flat):
                return grid.astype(np.float64)
        except (TypeError, ValueError):
            pass
        raise InputError(f"{keys} is not a grid of numbers whose rows are of one length")

    @cached_property
    def tensors(self) -> dict[str, Array]:
        """The result's tensors, from safetensors files: `record`'s activations, a probe's directions, or an adapter."""
        self._check_folder()
        names = [name for name in self["run"]["files"] if name.endswith(".safetensors") and Path(name).name == name]
        tensors = Named()
        for path in (self._path / name for name in names):
            for name, shape, offset in _native.Result.tensors(path):
                if path.stat().st_size > MOST_READ:
                    tensors[name] = np.memmap(path, "<f4", "r", offset, tuple(shape))
                else:
                    tensors[name] = np.fromfile(path, "<f4", math.prod(shape), offset=offset).reshape(shape)
        return tensors

    def save(self, folder: PathLike, *, force: bool = False) -> Path:
        """Writes the folder that the command line would, and gives its path. `force` replaces another result there."""
        path = _path("folder", folder)
        self._check_folder()
        if path.resolve() != self._path.resolve():
            self._copy_to(path, force)
        if self._scratch is not None:
            saved = Result.open(path)
            vars(self).clear()
            vars(self).update(vars(saved))
        return path

    def _check_folder(self) -> None:
        """Checks that the folder still holds this result: files are read lazily, and `force` may have replaced them."""
        if self.folder is not None and Result.open(self.folder)["run"]["digest"] != self["run"]["digest"]:
            raise InputError(f"{self.folder} now holds another result than this one; give each its own folder")

    def _copy_to(self, folder: Path, force: bool) -> None:
        is_temporary = self._scratch is not None
        try:
            Work(quiet=True).run(lambda monitor: _native.Result.copy(self._path, folder, is_temporary, force, monitor))
        except InputError as error:
            raise InputError(str(error).replace("`out`", "folder"), error.kind) from None

    def _taken_by(self, command: str, setting: str) -> Any:
        self._check_folder()
        taken = json.loads(self._native.taken_by(command, setting, self._path))
        # The JSON's own path may be relative to a folder that the process has left.
        return str(self._path / Path(taken).name) if self._summary["kind"] == "train" else taken

    def __reduce__(self) -> tuple[Any, ...]:
        if self.folder is None:
            raise TypeError("an unsaved result cannot be pickled; `save` it first, or pickle dict(result)")
        self._check_folder()
        return Result.open, (self.folder,)

    def __repr__(self) -> str:
        return "\n".join([*self._summary["tables"], self.answer, *self.notes])

    def _repr_html_(self) -> str:
        parts = [f"<h4>{html.escape(self._summary['title'])}</h4>", f"<p><b>{html.escape(self.answer)}</b></p>"]
        parts += [f"<p>{html.escape(note)}</p>" for note in self.notes]
        parts += [f"<pre>{html.escape(table)}</pre>" for table in self._summary["tables"]]
        parts += [figure._html() for figure in self.figures.values()]
        # These classes keep a notebook from reading a prompt's dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _picked(value: Any, keys: tuple[str | int, ...]) -> Any:
    if not keys:
        return value
    if isinstance(value, list) and isinstance(keys[0], str):
        return [_picked(item, keys) for item in value]
    if not isinstance(value, list | dict):
        raise KeyError(f"{keys[0]!r} cannot be taken from {value!r}")
    inner: Any = Named(value) if isinstance(value, dict) else value
    return _picked(inner[keys[0]], keys[1:])
