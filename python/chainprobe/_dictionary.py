"""A sparse dictionary, or sparse autoencoder, that has been checked on a model."""

import json
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, SupportsIndex

from numpy.typing import ArrayLike

from . import _native
from ._edit import Edit, fixed_positions, some_positions
from ._errors import InputError
from ._types import Array, Positions, float32, several, whole, wrong_type

if TYPE_CHECKING:
    from ._batch import Batch, Run
    from ._model import Model


class Dictionary:
    """From `Model.dictionary`. It has `size` features, for the activations at `site`.

    `fit` has what the check found: `l0`, `variance_explained` and `loss_recovered`.
    """

    def __init__(self, native: _native.Dictionary, model: "Model") -> None:
        self._native = native
        self._model = model
        facts = json.loads(native.facts())
        self._sentence: str = facts["sentence"]
        self.fit: dict[str, Any] = facts["fit"]
        self.site: str = self.fit["site"]
        self.size: int = self.fit["features"]
        self.width: int = facts["width"]

    def __repr__(self) -> str:
        return f"<Dictionary: {self._sentence}>"

    def _features(self, features: Any) -> list[int]:
        return [whole("features", feature, self.size) for feature in several(features)]

    def _rows(self, activations: ArrayLike) -> Array:
        rows = float32("`activations`", activations)
        if rows.shape[-1:] != (self.width,) or rows.size == 0:
            raise InputError(f"`activations` must have the shape [..., {self.width}], not {list(rows.shape)}")
        return rows

    def encode(self, activations: ArrayLike, features: SupportsIndex | Iterable[SupportsIndex] | None = None) -> Array:
        """The values `[..., feature]` of some features, or of all, in activations `[..., width]` from `site`."""
        rows = self._rows(activations)
        chosen = None if features is None else self._features(features)
        return self._native.encode(rows.ravel(), chosen).reshape(*rows.shape[:-1], -1)

    def reconstruct(self, activations: ArrayLike) -> Array:
        """What the dictionary makes of activations `[..., width]`."""
        rows = self._rows(activations)
        return self._native.reconstruct(rows.ravel()).reshape(rows.shape)

    def directions(self, features: SupportsIndex | Iterable[SupportsIndex]) -> Array:
        """The decoder's rows `[feature, width]`, for `Edit.add` and `Edit.project`."""
        return self._native.directions(self._features(features)).reshape(-1, self.width)

    def set(self, positions: Positions, values: Mapping[int, float]) -> Edit:
        """An edit that gives features these values, such as `{17: 0.0}`, and keeps the reconstruction's error.

        With `positions` None it acts at every position but the first, and on generated tokens. No gradient passes it.
        """
        if not isinstance(values, Mapping):
            raise wrong_type("values", "a dict from feature to value", values)
        given = fixed_positions(positions)
        numbers = float32("`values`", list(values.values())).tolist()
        wanted = list(zip(self._features(values.keys()), numbers, strict=True))

        def fit(batch: "Batch", run: "Run") -> list[_native.Edit]:
            if batch._model is not self._model:
                raise InputError("this dictionary was checked on another model than the batch's")
            return [self._native.set(some_positions(len(run), given), wanted)]

        return Edit(f"set features at {self.site}", fit)
