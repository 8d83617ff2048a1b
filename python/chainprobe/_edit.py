"""Changes to a run. An edit is a description, which a batch fits to each run that it is given with."""

import os
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from . import _native
from ._errors import ChainprobeWarning, InputError
from ._result import Result
from ._types import Array, PathLike, Positions, float32, position_in, positions_in, several, whole, wrong_type

if TYPE_CHECKING:
    from ._batch import Batch, Run


def checked_site(site: str) -> str:
    if not isinstance(site, str):
        raise wrong_type("site", 'text such as "blocks.3.hook_resid_pre"', site)
    _native.Edit.check_site(site)
    return site


def fixed_positions(positions: Positions) -> Any:
    """Copies positions, so that an iterator, or a list that is changed later, means the same for every run."""
    return positions if positions is None or isinstance(positions, slice) else several(positions)


def some_positions(length: int, positions: Positions) -> list[int] | None:
    return None if positions is None else positions_in(length, positions)


def _by_shift(run: "Run", donor: "Run", given: Any) -> dict[int, list[int]]:
    """The positions of `run`, by how much further on each one's counterpart is in `donor`."""
    length, is_listed = len(run), isinstance(given, list)
    if not is_listed and len(donor) != length:
        raise InputError(f"the run has {length} tokens and its donor {len(donor)}, so list the `positions`")
    by_shift: dict[int, list[int]] = {}
    for index, position in enumerate(positions_in(length, given)):
        shift = position_in(len(donor), given[index]) - position if is_listed else 0
        by_shift.setdefault(shift, []).append(position)
    return by_shift


def _subspace(directions: ArrayLike) -> _native.Subspace:
    numbers = float32("`directions`", directions)
    if numbers.ndim not in (1, 2):
        raise InputError(f"`directions` must have the shape [width] or [count, width], not {list(numbers.shape)}")
    return _native.Subspace(numbers.ravel(), numbers.shape[-1])


def _keeping_shape(name: str, function: Callable[..., ArrayLike]) -> Callable[..., Array]:
    def checked(*arrays: Array) -> Array:
        shape = list(arrays[0].shape)
        returned = float32(f"what {name} returns", function(*arrays))
        if list(returned.shape) != shape:
            raise InputError(f"{name} returned the shape {list(returned.shape)} for {shape}")
        return returned

    return checked


class Edit:
    """A change to a run, for `Batch.branch`. Make one with the methods below.

    A site is named as in TransformerLens, "blocks.3.attn.hook_z", or briefly, "head.3". `positions` is one position,
    several, or a slice; negative ones count from the end of the run that is edited. None is every position.
    """

    def __init__(self, description: str, fit: "Callable[[Batch, Run], list[_native.Edit]]") -> None:
        self._description = description
        # Builds the native edits for a run. It may use only the run's length and whether it is in the chat template.
        self._fit = fit

    def __repr__(self) -> str:
        return f"<Edit: {self._description}>"

    @staticmethod
    def replace(
        site: str, positions: Positions, donor: "Run", *, units: SupportsIndex | Iterable[SupportsIndex] | None = None
    ) -> "Edit":
        """Activation patching: copies the activation from the run `donor`. `units` copies only those heads or neurons.

        A negative position counts from the end of both runs. A slice or None needs runs of one length, and does not
        reach generated tokens.
        """
        checked_site(site)
        given = fixed_positions(positions)
        listed = None if units is None else [whole("units", unit) for unit in several(units)]

        def fit(batch: "Batch", run: "Run") -> list[_native.Edit]:
            batch._site(site)
            source = batch._own(donor, "donor")
            by_shift = _by_shift(run, donor, given)
            return [_native.Edit.replace(site, listed, own, source, shift) for shift, own in by_shift.items()]

        return Edit(f"replace at {site}", fit)

    @staticmethod
    def interchange(site: str, positions: Positions, donor: "Run", directions: ArrayLike) -> "Edit":
        """Takes the donor's coordinates in the span of `directions`, and keeps the rest. Positions are as in `replace`.

        `directions` is `[width]` or `[count, width]`. They need not be orthogonal or of unit length.
        """
        checked_site(site)
        given, along = fixed_positions(positions), _subspace(directions)

        def fit(batch: "Batch", run: "Run") -> list[_native.Edit]:
            batch._site(site)
            source = batch._own(donor, "donor")
            by_shift = _by_shift(run, donor, given)
            return [_native.Edit.interchange(site, own, source, shift, along) for shift, own in by_shift.items()]

        return Edit(f"interchange at {site}", fit)

    @staticmethod
    def project(site: str, positions: Positions, directions: ArrayLike) -> "Edit":
        """Removes the span of `directions`, `[width]` or `[count, width]`. `positions=None` covers new tokens too."""
        checked_site(site)
        given, removed = fixed_positions(positions), _subspace(directions)

        def fit(batch: "Batch", run: "Run") -> list[_native.Edit]:
            return [_native.Edit.project(batch._site(site), some_positions(len(run), given), removed)]

        return Edit(f"project at {site}", fit)

    @staticmethod
    def zero(site: str, positions: Positions, units: SupportsIndex | Iterable[SupportsIndex]) -> "Edit":
        """Zeroes some heads or neurons. A site that has neither is one unit, 0."""
        checked_site(site)
        given, listed = fixed_positions(positions), [whole("units", unit) for unit in several(units)]

        def fit(batch: "Batch", run: "Run") -> list[_native.Edit]:
            return [_native.Edit.zero(batch._site(site), some_positions(len(run), given), listed)]

        return Edit(f"zero at {site}", fit)

    @staticmethod
    def add(site: str, positions: Positions, vector: ArrayLike) -> "Edit":
        """Adds a vector `[width]`. With `positions` None it steers: generated tokens get it too."""
        checked_site(site)
        given = fixed_positions(positions)
        numbers = float32("`vector`", vector)
        if numbers.ndim != 1:
            raise InputError(f"`vector` must have the shape [width], not {list(numbers.shape)}")

        def fit(batch: "Batch", run: "Run") -> list[_native.Edit]:
            return [_native.Edit.add(batch._site(site), some_positions(len(run), given), numbers)]

        return Edit(f"add at {site}", fit)

    @staticmethod
    def map(
        site: str,
        positions: Positions,
        function: Callable[[Array], ArrayLike],
        *,
        backward: Callable[[Array, Array], ArrayLike] | None = None,
    ) -> "Edit":
        """Passes the activation through your function, from an array `[position, width]` to one of the same shape.

        The rows are in rising order of position. With `positions` None the function gets any number of a run's rows at
        a time, generated ones too, so it must treat each on its own. It may be called again for the same rows. It
        runs in the thread that runs the batch, where any exception of its own is raised.

        A gradient passes only if `backward` is given. That takes the function's input and the gradient of its output,
        and returns the gradient of its input.
        """
        checked_site(site)
        given = fixed_positions(positions)
        if not callable(function):
            raise wrong_type("function", "callable", function)
        if backward is not None and not callable(backward):
            raise wrong_type("backward", "callable", backward)

        def fit(batch: "Batch", run: "Run") -> list[_native.Edit]:
            forward = batch._desk.relayed(_keeping_shape(f"the edit at {site}", function))
            back = batch._desk.relayed(_keeping_shape(f"`backward` at {site}", backward)) if backward else None
            return [_native.Edit.map(batch._site(site), some_positions(len(run), given), forward, back)]

        return Edit(f"map at {site}", fit)

    @staticmethod
    def zero_heads(block: SupportsIndex, heads: SupportsIndex | Iterable[SupportsIndex]) -> "Edit":
        """Zeroes the output of some heads of a block, at every position."""
        native = _native.Edit.zero_heads(whole("block", block), [whole("heads", head) for head in several(heads)])
        return Edit(f"zero heads of block {block}", lambda _, __: [native])

    @staticmethod
    def cut(
        blocks: SupportsIndex | range,
        edges: Iterable[tuple[int, int]],
        mode: Literal["renormalize", "drop", "mass-matched"] = "renormalize",
    ) -> "Edit":
        """Cuts attention edges, each a (query, key) pair of positions, in all heads of a block or of a range of them.

        The other weights are scaled to sum to 1, or with "drop" stay as they are. "mass-matched" is the control for
        that: it keeps the edges, and takes as much weight from the others.
        """
        if isinstance(blocks, range) and blocks.step != 1:
            raise InputError(f"`blocks` must have no gaps, and {blocks} has")
        start = whole("blocks", blocks.start if isinstance(blocks, range) else blocks)
        end = whole("blocks", blocks.stop) if isinstance(blocks, range) else start + 1
        pairs = several(edges)
        if not pairs or any(np.shape(pair) != (2,) for pair in pairs):
            raise InputError("`edges` must be a list of (query, key) pairs")

        def fit(_: "Batch", run: "Run") -> list[_native.Edit]:
            length = len(run)
            placed = [(position_in(length, query), position_in(length, key)) for query, key in pairs]
            return [_native.Edit.cut(start, end, placed, mode)]

        return Edit(f"cut in blocks {start}:{end}", fit)

    @staticmethod
    def adapt(adapter: PathLike | Result, *, layer: SupportsIndex | None = None) -> "Edit":
        """Applies an adapter: a file, a PEFT folder or `train`'s result. `layer` is for a file that records none."""
        path = adapter._taken_by("reach", "adapter") if isinstance(adapter, Result) else adapter
        if not isinstance(path, str | os.PathLike):
            raise wrong_type("adapter", "a path or a result of `train`", adapter)
        loaded = _native.Adapter(os.path.expanduser(path), None if layer is None else whole("layer", layer))
        native = _native.Edit.adapt(loaded)

        def fit(batch: "Batch", run: "Run") -> list[_native.Edit]:
            for caution in batch._looped.cautions(loaded, run._in_template):
                warnings.warn(caution, ChainprobeWarning, stacklevel=3)
            return [native]

        return Edit(f"adapt by {path}", fit)
