"""Runs of a model, and what to read from them."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, SupportsIndex, TypeVar, overload

from . import _native
from ._edit import Edit, checked_site
from ._errors import InputError, RunError
from ._inputs import is_prompt
from ._native import Batch as NativeBatch
from ._native import Run as NativeRun
from ._types import (
    Array,
    Conversation,
    Positions,
    Token,
    is_real,
    position_in,
    positions_in,
    several,
    whole,
    wrong_type,
)
from ._work import Work

if TYPE_CHECKING:
    from ._model import Model

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Run:
    """A token sequence and the edits applied to it, within one batch. `len(run)` counts the tokens."""

    _batch: "Batch"
    _native: NativeRun
    ids: tuple[int, ...]
    # Whether the run is in the chat template. None if it was given as token ids.
    _in_template: bool | None

    @property
    def tokens(self) -> list[str]:
        """The text of each token."""
        return self._batch._model.tokens(self.ids)

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"<Run of {self.tokens}>"


@dataclass(frozen=True, eq=False, repr=False)
class Read(Generic[T]):
    """A handle to one value that a batch will compute: `model.run(batch)[read]`."""

    # The batch's `Desk`. Holding the batch itself would keep the model loaded for as long as any results live.
    _owner: object
    _index: int
    _finish: Callable[[Any], T]


@dataclass(frozen=True, eq=False, repr=False)
class Metric(Read[float]):
    """A read of one number, which `Batch.gradient` can differentiate."""

    _length: int


@dataclass(frozen=True)
class Prediction:
    """The likeliest next token, and the log-probability of each token that was asked about."""

    top: int
    top_token: str
    logprobs: Array


@dataclass(frozen=True)
class Generated:
    """The continuation generated for a run. An end token is in `token_ids` and not in `text`."""

    text: str
    token_ids: list[int]
    ended: bool


class Results(Mapping[Read[Any], Any]):
    """The values that a batch asked for, by their reads."""

    def __init__(self, values: dict[Read[Any], Any]) -> None:
        self._values = values

    def __getitem__(self, read: Read[T]) -> T:
        if not isinstance(read, Read):
            raise TypeError(f"results are indexed by a read, such as `Batch.record` gives, not {type(read).__name__}")
        if read not in self._values:
            raise KeyError("that read is of another batch, or was asked for after this one ran")
        value: T = self._values[read]
        return value

    def __iter__(self) -> Iterator[Read[Any]]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"<Results of {len(self)} reads>"


class Desk:
    """Holds a batch's running `Work`, so that its edits can call Python functions in the caller's thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._work: Work | None = None

    def wait_until_free(self) -> None:
        if self._lock.locked():
            raise RunError("this batch is running, and cannot be used until it is done")
        if self._work is not None:
            self._work.wait()

    def run(self, compute: Callable[[_native.Monitor], T], quiet: bool) -> T:
        if not self._lock.acquire(blocking=False):
            raise RunError("this batch is running already")
        try:
            self._work = Work(quiet)
            return self._work.run(compute)
        finally:
            self._lock.release()

    def relayed(self, function: Callable[..., Array]) -> Callable[..., Array]:
        def from_worker(*arrays: Array) -> Array:
            assert self._work is not None
            return self._work.ask_caller(lambda: function(*arrays))

        return from_worker


def _as_it_is(value: Any) -> Any:
    return value


class Batch:
    """The runs of an experiment and what to read from each. Nothing is computed until `Model.run`.

    Runs that begin alike share their work, a branch recomputes only what its edits can reach, and no layer is computed
    that no read needs. So one batch of a thousand branches is far cheaper than a thousand batches.

    Negative positions count from the end of a run. A token is its id, or its exact text with any leading space.
    """

    def __init__(self, model: "Model", looped: _native.Model, layers: int) -> None:
        self._model = model
        self._looped = looped
        self._batch = NativeBatch(looped)
        self._desk = Desk()
        self._reads: list[Read[Any]] = []
        # How many rows are to be made into log-probabilities.
        self._unembedded = 0
        # Native edits, cached by (edit, run length, in chat template). Runs share rows only under the same native edit.
        self._fitted: dict[tuple[Edit, int, bool | None], list[_native.Edit]] = {}
        self.layers = layers

    def __repr__(self) -> str:
        return f"<Batch of {len(self._reads)} reads on {self._model.id}>"

    @property
    def _native(self) -> NativeBatch:
        self._desk.wait_until_free()
        return self._batch

    def _own(self, run: Run, name: str = "run") -> NativeRun:
        if not isinstance(run, Run):
            raise wrong_type(name, "a run, such as `Batch.prompt` gives", run)
        if run._batch is not self:
            raise InputError(f"`{name}` belongs to another batch")
        return run._native

    def _site(self, site: str) -> str:
        self._looped.check_site(checked_site(site))
        return site

    def prompt(self, prompt: str | Conversation | Iterable[SupportsIndex]) -> Run:
        """A run of the unedited model, on a text or a conversation as `Model.encode` reads it, or on token ids."""
        ids, in_template = self._model._encoded(prompt) if is_prompt(prompt) else (self._model._ids(prompt), None)
        return Run(self, self._native.prompt(ids), tuple(ids), in_template)

    def extend(self, run: Run, more: str | Iterable[SupportsIndex]) -> Run:
        """A copy of `run` with more tokens after it. Its edits stay in force."""
        ids = self._model._native.inner_ids(more) if isinstance(more, str) else self._model._ids(more)
        return Run(self, self._native.extend(self._own(run), ids), run.ids + tuple(ids), run._in_template)

    def branch(self, run: Run, edits: Edit | Iterable[Edit]) -> Run:
        """A copy of `run` with more edits, which act in the order given."""
        base = self._own(run)
        fitted = []
        for edit in several(edits):
            if not isinstance(edit, Edit):
                raise wrong_type("edits", "made by the methods of `Edit`", edit)
            key = (edit, len(run), run._in_template)
            if key not in self._fitted:
                self._fitted[key] = edit._fit(self, run)
            fitted += self._fitted[key]
        return Run(self, self._native.branch(base, fitted), run.ids, run._in_template)

    def _read(self, index: int, finish: Callable[[Any], T] = _as_it_is) -> Read[T]:
        read = Read(self._desk, index, finish)
        self._reads.append(read)
        return read

    def _metric(self, index: int, run: Run) -> Metric:
        metric = Metric(self._desk, index, float, len(run))
        self._reads.append(metric)
        return metric

    def record(self, run: Run, site: str, positions: Positions = None) -> Read[Array]:
        """An activation `[position, width]`, after the run's edits at that site. Heads lie side by side."""
        return self._read(self._native.record(self._own(run), self._site(site), positions_in(len(run), positions)))

    def attention(self, run: Run, block: SupportsIndex, positions: Positions = None) -> Read[Array]:
        """A block's attention weights `[head, query, key]`, with `positions` as the queries."""
        index = self._native.attention(self._own(run), whole("block", block), positions_in(len(run), positions))
        return self._read(index, lambda weights: weights.swapaxes(0, 1))

    def predict(
        self, run: Run, tokens: Token | Iterable[Token] = (), *, position: SupportsIndex = -1
    ) -> Read[Prediction]:
        """The likeliest token after a position, and the log-probabilities of some tokens."""
        model = self._model
        index = self._native.predict(self._own(run), position_in(len(run), position), model._token_ids(tokens))
        return self._read(index, lambda found: Prediction(found[0], model.tokens([found[0]])[0], found[1]))

    def logits(self, run: Run, tokens: Token | Iterable[Token], *, position: SupportsIndex = -1) -> Read[Array]:
        """The logits of some tokens after a position. Cheaper than `predict`, which computes every logit."""
        own = self._own(run)
        ids = self._model._token_ids(tokens)
        if not ids:
            raise InputError("`tokens` is empty")
        return self._read(self._native.logits(own, position_in(len(run), position), ids))

    def logprobs(self, run: Run, positions: Positions = None) -> Read[Array]:
        """The next token's log-probabilities `[position, vocabulary]`."""
        own = self._own(run)
        listed = positions_in(len(run), positions)
        index = self._native.record(own, f"resid.{self.layers}", listed)
        self._unembedded += len(listed)
        return self._read(index, self._model.unembed)

    def token_logprobs(self, run: Run) -> Read[Array]:
        """The log-probability of each token after the first, `[len(run) - 1]`. Entry i is of token i + 1."""
        own = self._own(run)
        if len(run) < 2:
            raise InputError("`run` has one token, so none is predicted")
        return self._read(self._native.token_logprobs(own, list(run.ids[1:])))

    def margin(
        self, run: Run, answer: Token | Iterable[Token], foil: Token | Iterable[Token], *, position: SupportsIndex = -1
    ) -> Metric:
        """The logit difference, answer minus foil. For lists, log Σ p(answers) − log Σ p(foils)."""
        return self._choice(self._native.log_ratio, run, answer, foil, position)

    def probability(
        self, run: Run, answer: Token | Iterable[Token], foil: Token | Iterable[Token], *, position: SupportsIndex = -1
    ) -> Metric:
        """The probability difference, Σ p(answers) − Σ p(foils)."""
        return self._choice(self._native.probability, run, answer, foil, position)

    def _choice(self, ask: Callable[..., int], run: Run, answer: Any, foil: Any, position: SupportsIndex) -> Metric:
        own = self._own(run)
        answers = self._model._token_ids(answer)
        foils = self._model._token_ids(foil)
        return self._metric(ask(own, position_in(len(run), position), answers, foils), run)

    def cross_entropy(self, run: Run, *, start: SupportsIndex = 1) -> Metric:
        """The sum of −log p over the run's own tokens, from the one at position `start` to the last."""
        own = self._own(run)
        first = position_in(len(run), start)
        if first == 0:
            raise InputError("`start` must be after position 0, whose token nothing predicts")
        return self._metric(self._native.cross_entropy(own, first - 1, list(run.ids[first:])), run)

    def divergence(self, run: Run, reference: Run, *, start: SupportsIndex = 0) -> Metric:
        """KL(reference ‖ run) of the next-token distributions, summed over the positions from `start` to the last."""
        own = self._own(run)
        other = self._own(reference, "reference")
        if len(run) != len(reference):
            raise InputError(f"the run has {len(run)} tokens and its reference {len(reference)}")
        return self._metric(self._native.divergence(own, position_in(len(run), start), len(run), other), run)

    def gradient(self, metric: Metric, site: str, positions: Positions = None) -> Read[Array]:
        """A metric's gradient `[position, width]` with respect to the activation that `record` gives.

        What an edit copies from a donor is a constant, and so is a divergence's reference.
        """
        if not isinstance(metric, Metric):
            raise wrong_type("metric", "what `margin`, `probability`, `cross_entropy` or `divergence` gives", metric)
        if metric._owner is not self._desk:
            raise InputError("`metric` belongs to another batch")
        index = self._native.gradient(metric._index, self._site(site), positions_in(metric._length, positions))
        return self._read(index)

    def _run(self) -> Results:
        native = self._native
        values = self._desk.run(lambda monitor: native.run(self._unembedded, monitor), self._model._is_quiet)
        return Results({read: read._finish(values[read._index]) for read in self._reads})

    @overload
    def generate(
        self,
        runs: Run,
        tokens: int = 32,
        *,
        temperature: float = 0.0,
        seed: int = 0,
        stop: Token | Iterable[Token] | None = None,
    ) -> Generated: ...

    @overload
    def generate(
        self,
        runs: Iterable[Run],
        tokens: int = 32,
        *,
        temperature: float = 0.0,
        seed: int = 0,
        stop: Token | Iterable[Token] | None = None,
    ) -> list[Generated]: ...

    def generate(
        self,
        runs: Run | Iterable[Run],
        tokens: int = 32,
        *,
        temperature: float = 0.0,
        seed: int = 0,
        stop: Token | Iterable[Token] | None = None,
    ) -> Generated | list[Generated]:
        """Continues some runs under their edits, at once. The batch's reads are not computed.

        At `temperature` 0 each token is the likeliest. A text ends with one of `stop`, by default the model's end
        tokens, or the end of its turn in a conversation. An edit at given positions lies within the prompt, and later
        tokens see it through attention.
        """
        model = self._model
        listed: list[Run] = several(runs)
        own = [self._own(run, "runs") for run in listed]
        if not is_real(temperature):
            raise wrong_type("temperature", "a number", temperature)
        in_conversation = any(run._in_template for run in listed)
        ends = model._native.stop_tokens(in_conversation) if stop is None else model._token_ids(stop)
        settings = (whole("tokens", tokens), float(temperature), whole("seed", seed, 2**64), ends)
        native = self._native
        written = self._desk.run(lambda monitor: native.generate(own, *settings, monitor), model._is_quiet)
        generated = []
        for run, ids in zip(listed, written, strict=True):
            ended = ids[-1] in ends
            generated.append(Generated(model._native.decode(list(run.ids), ids[:-1] if ended else ids), ids, ended))
        return generated[0] if isinstance(runs, Run) else generated
