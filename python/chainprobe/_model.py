"""A loaded model."""

import json
import os
from collections.abc import Iterable
from typing import Any, Literal, SupportsIndex

from numpy.typing import ArrayLike

from . import _native
from ._batch import Batch, Results
from ._commands import Commands
from ._dictionary import Dictionary
from ._errors import InputError, ModelError
from ._inputs import conversation, is_prompt
from ._result import Result
from ._settings import as_json
from ._types import Array, Conversation, Numbers, PathLike, Token, float32, several, whole, wrong_type
from ._work import Work


def load(
    model: PathLike | Result,
    *,
    device: str = "auto",
    dtype: Literal["f32", "bf16", "split"] | None = None,
    kernels: Literal["auto", "portable", "cuda"] = "auto",
    memory: int | str | None = None,
    threads: int | None = None,
    bos: Literal["auto", "always", "never"] | None = None,
    chat: bool | None = None,
    thinking: Literal["on", "off", "template"] | None = None,
    base_weights: bool = False,
    quiet: bool = False,
) -> "Model":
    """Loads a model once, for any number of commands and batches. The keywords are then their defaults.

    Parameters
    ----------
    model
        An alias (see `models()`), a hub id "owner/name[@revision]", a folder, or a result of the lab's that is a model.
    device
        "auto", "cpu", "cuda", "cuda:N", or several cards as "cuda:0,1".
    dtype
        The precision of the arithmetic. By default f32 on the CPU. On CUDA it is split for batches and for commands
        on pairs, bf16 for other commands, and f32 for Pythia.
    kernels
        Which kernels do the arithmetic.
    memory
        The memory budget for activations, in bytes or as "4GB". By default half the machine's, or most of the GPU's.
    threads
        CPU threads. By default all.
    bos
        Whether a prompt starts with a BOS: if the tokenizer adds one, "always" as in TransformerLens, or "never".
        By default a command takes it from its adapter's training.
    chat
        Whether plain text is put in the checkpoint's chat template as a user turn. Conversations always use it. By
        default a command takes it from its adapter's training.
    thinking
        Whether a reasoning model thinks first. It implies `chat`. By default it does not, but in the command
        `generate` the template decides.
    base_weights
        Run the model's own weights, where a PEFT adapter lies beside them.
    quiet
        Show no progress.
    """
    if isinstance(device, str) and device.startswith("cuda") and not _native.HAS_CUDA:
        raise ModelError(
            f'`device="{device}"`: this build has no CUDA; install the CUDA toolkit, and install chainprobe again with '
            'MATURIN_PEP517_ARGS="--features cuda" set'
        )
    if model is None:
        raise wrong_type("model", "a name or a path", model)
    name = model._taken_by("reach", "model") if isinstance(model, Result) else model
    given: dict[str, Any] = {"device": device, "dtype": dtype, "kernels": kernels, "memory": memory, "threads": threads}
    given |= {"bos": bos, "chat": chat, "thinking": thinking, "base_weights": base_weights}
    given |= {"quiet": quiet, "model": name}
    settings = as_json("reach", given)
    of_batches = as_json("reach", given | {"no_chat": chat is False and thinking is None})
    try:
        native = Work(quiet).run(lambda monitor: _native.Model(of_batches, monitor))
    except InputError as error:
        raise ModelError(str(error), error.kind, error.setting) from None
    return Model(native, json.loads(settings), model._scratch if isinstance(model, Result) else None)


def _as_json(prompt: Any) -> str:
    if not is_prompt(prompt):
        raise wrong_type("prompt", "text, or a list of turns", prompt)
    return json.dumps(prompt, ensure_ascii=False) if isinstance(prompt, str) else conversation(prompt)


class Model(Commands):
    """A frozen model, from `load`. Each command that runs a model is a method, with its flags as keywords.

    `layers` counts its blocks, `width` is its residual stream's width, and `context` is the most tokens in a run.
    """

    def __init__(self, native: _native.Model, settings: dict[str, Any], folder_holder: object) -> None:
        self._native = native
        self._name = settings.pop("model")
        # `bos` and `chat` are passed on even at their usual values, since an adapter may have others.
        is_stated = {name: value not in ("auto", False) or name in ("bos", "chat") for name, value in settings.items()}
        self._defaults = {name: value for name, value in settings.items() if is_stated[name]}
        self._is_quiet = bool(settings.get("quiet"))
        self._folder_holder = folder_holder
        facts = json.loads(native.facts())
        self.id: str = facts["id"]
        self.revision: str | None = facts["revision"]
        self.family: str = facts["family"]
        self.layers: int = facts["layers"]
        self.width: int = facts["width"]
        self.heads: int = facts["heads"]
        self.key_heads: int = facts["key_heads"]
        self.head_dim: int = facts["head_dim"]
        self.heads_by_layer: list[int] = facts["heads_by_layer"]
        self.delta_layers: list[int] = facts["delta_layers"]
        self.vocabulary: int = facts["vocabulary"]
        self.context: int = facts["context"]
        self.device: str = facts["device"]
        self.dtype: str = facts["dtype"]

    def __repr__(self) -> str:
        shape = f"{self.family}, {self.layers} layers of width {self.width}"
        return f"<Model {self.id}: {shape}, on {self.device} in {self.dtype}>"

    def batch(self, *, loop: Numbers | None = None, loops: int | None = None) -> Batch:
        """An empty batch. With `loop` or `loops` its runs repeat blocks, and each repeat counts as a layer."""
        looped = self._native.looped(as_json("reach", {"loop": loop, "loops": loops}))
        return Batch(self, looped, json.loads(looped.facts())["layers"])

    def run(self, batch: Batch) -> Results:
        """Computes all that a batch reads."""
        if not isinstance(batch, Batch):
            raise wrong_type("batch", "what `Model.batch` gives", batch)
        if batch._model is not self:
            raise InputError("`batch` belongs to another model")
        return batch._run()

    def encode(self, prompt: str | Conversation) -> list[int]:
        """The token ids of a text or of a conversation, with the `bos`, `chat` and `thinking` of `load`."""
        return self._encoded(prompt)[0]

    def _encoded(self, prompt: Any) -> tuple[list[int], bool]:
        """A prompt's token ids, and whether they are in the chat template."""
        return self._native.prompt_ids(_as_json(prompt))

    def span(self, prompt: str | Conversation, text: str) -> list[int]:
        """The positions of the tokens of `text`, which must occur once in the prompt, or in the user's last turn."""
        if not isinstance(text, str):
            raise wrong_type("text", "text", text)
        return self._native.span(_as_json(prompt), text)

    def weight(self, name: str) -> Array:
        """A copy of a weight, by TransformerLens's name and in its shape: "blocks.5.attn.W_Q". Nothing is folded."""
        if not isinstance(name, str):
            raise wrong_type("name", 'text such as "blocks.5.attn.W_Q"', name)
        shape, numbers = self._native.weight(name)
        return numbers.reshape(shape)

    def dictionary(self, path: PathLike, *, site: str | None = None, min_explained: float | None = None) -> Dictionary:
        """Opens a sparse autoencoder from a folder, a file or the hub, and refuses it unless it fits this model.

        `site` is for one whose files do not name it. `min_explained` is the least share of the variance to explain.
        """
        if not isinstance(path, str | os.PathLike):
            raise wrong_type("path", "a path", path)
        name = os.path.expanduser(path)
        work = Work(self._is_quiet)
        return Dictionary(
            work.run(lambda monitor: _native.Dictionary(self._native, name, site, min_explained, monitor)), self
        )

    def decode(self, ids: SupportsIndex | Iterable[SupportsIndex]) -> str:
        """The text of some tokens."""
        return self._native.decode([], self._ids(ids))

    def tokens(self, prompt: str | Conversation | Iterable[SupportsIndex]) -> list[str]:
        """The text of each token of a prompt, or of each id."""
        return self._native.tokens(self._encoded(prompt)[0] if is_prompt(prompt) else self._ids(prompt))

    def token_id(self, token: Token) -> int:
        """The id of a text that is exactly one token. Within a sentence, most words have a space before them."""
        if not isinstance(token, str):
            return whole("token", token, self.vocabulary)
        ids = self._native.inner_ids(token)
        if len(ids) != 1:
            raise InputError(f"{token!r} is not one token, but {self.tokens(ids)}")
        return ids[0]

    def unembed(self, stream: ArrayLike) -> Array:
        """Log-probabilities `[..., vocabulary]` from a residual stream `[..., width]`, by the final norm and head.

        On a residual stream from before the last layer, this is the logit lens.
        """
        rows = float32("`stream`", stream)
        if rows.shape[-1:] != (self.width,):
            raise InputError(f"`stream` must have the shape [..., {self.width}], not {list(rows.shape)}")
        logprobs = Work(self._is_quiet).run(lambda monitor: self._native.unembed(rows.ravel(), monitor))
        return logprobs.reshape(*rows.shape[:-1], self.vocabulary)

    def _ids(self, ids: Any) -> list[int]:
        listed = several(ids)
        if any(isinstance(item, str | list) for item in listed):
            raise TypeError(
                "token ids must be one flat list, with no batch axis; for several prompts, make a run of each"
            )
        return [whole("token", item, self.vocabulary) for item in listed]

    def _token_ids(self, tokens: Any) -> list[int]:
        return [self.token_id(token) for token in several(tokens)]
