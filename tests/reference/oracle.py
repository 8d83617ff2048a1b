"""Slow, obvious versions of chainprobe's interventions on Hugging Face transformers.

One prompt per forward pass, float32 by default, nothing cached or shared. Definitions: docs/method.md.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import safe_open
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.masking_utils import eager_mask
from transformers.utils import cached_file, logging

Edit = Callable[[Tensor], Tensor]
Point = tuple[str, int]
"""A site (resid, attn, mlp, head or pattern) and a layer."""

logging.set_verbosity_error()
logging.disable_progress_bar()


def editable_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    scaling: float,
    softcap: float | None = None,
    **_: object,
) -> tuple[Tensor, Tensor]:
    """Plain attention whose weights pass through `module.pattern`, where a hook can reach them."""
    group = query.shape[1] // key.shape[1]
    scores = query @ key.repeat_interleave(group, 1).mT * scaling
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    weights = module.pattern((scores + attention_mask).softmax(-1))
    return (weights @ value.repeat_interleave(group, 1)).transpose(1, 2).contiguous(), weights


AttentionInterface.register("editable", editable_attention)
AttentionMaskInterface.register("editable", eager_mask)


def part(module: nn.Module, *names: str) -> Any:
    """The first of the children `names` that `module` has; GPT-2 and GPT-NeoX spell them differently."""
    return next((getattr(module, name) for name in names if hasattr(module, name)), None)


def before(module: nn.Module, edit: Edit) -> RemovableHandle:
    return module.register_forward_pre_hook(lambda _, args: (edit(args[0]), *args[1:]))


@dataclass
class Adapter:
    """h <- s h + B A h on the residual stream entering `layer`."""

    layer: int
    a: Tensor
    b: Tensor
    s: Tensor

    @classmethod
    def load(cls, path: str, dtype: torch.dtype = torch.float32) -> Adapter:
        with safe_open(path, "pt") as file:
            tensors = (file.get_tensor(name).to(dtype) for name in ("A.weight", "B.weight", "s"))
            return cls(int(file.metadata()["layer"]), *tensors)

    def __call__(self, h: Tensor) -> Tensor:
        return self.s * h + h @ self.a.T @ self.b.T


@dataclass(frozen=True)
class Prompting:
    """The flags `--chat` and `--bos`."""

    chat: bool = False
    bos: str = "auto"


class Oracle:
    def __init__(
        self,
        model: str,
        adapter: Adapter | None = None,
        prompting: Prompting | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.prompting = prompting or Prompting()
        self.auto_tokenizer = AutoTokenizer.from_pretrained(model) if self.prompting != Prompting() else None
        self.tokenizer = Tokenizer.from_file(cached_file(model, "tokenizer.json"))
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=dtype, attn_implementation="editable")
        self.model.eval().requires_grad_(False)
        decoder = part(self.model.base_model, "language_model") or self.model.base_model
        self.blocks = part(decoder, "layers", "h")
        self.final_norm = part(decoder, "norm", "ln_f", "final_layer_norm")
        self.layers = len(self.blocks)
        self.heads = decoder.config.num_attention_heads
        self.adapter = adapter
        for block in self.blocks:
            part(block, "self_attn", "attn", "attention").pattern = nn.Identity()

    def framed(self, prompt: str) -> str:
        """The text that the model reads."""
        if not self.prompting.chat:
            return prompt
        turns = [{"role": "user", "content": prompt}]
        return self.auto_tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)

    def start(self) -> list[int]:
        """The tokens that go before that text."""
        if self.prompting.bos == "always":
            bos, eos = self.auto_tokenizer.bos_token_id, self.auto_tokenizer.eos_token_id
            return [eos if bos is None else bos]
        letter = self.tokenizer.encode("a")
        added = letter.ids[: letter.special_tokens_mask.index(0)]
        return added if self.prompting == Prompting() else []

    def ids(self, prompt: str, answer: str = "") -> list[int]:
        start, ids = self.start(), self.tokenizer.encode(self.framed(prompt) + answer, add_special_tokens=False).ids
        return ids if ids[: len(start)] == start else start + ids

    def answer_ids(self, prompt: str, answer: str) -> list[int]:
        """The tokens that `answer`, with its own leading space if any, adds to `prompt`."""
        return self.ids(prompt, answer)[len(self.ids(prompt)) :]

    def logprobs(self, ids: list[int], edits: Mapping[Point, Edit] | None = None, last: int = 1) -> Tensor:
        """Log-probabilities [last, vocabulary] at the final `last` positions."""
        with self._hooks(edits or {}):
            return self.model(torch.tensor([ids]), use_cache=False, logits_to_keep=last).logits[0].log_softmax(-1)

    def unembed(self, stream: Tensor) -> Tensor:
        """The log-probabilities that the model would give if this stream left its last block."""
        logits = self.model.lm_head(self.final_norm(stream))
        if cap := getattr(self.model.config, "final_logit_softcapping", None):
            logits = cap * (logits / cap).tanh()
        return logits.log_softmax(-1)

    def score(self, prompt: str, answer: str, edits: Mapping[Point, Edit] | None = None) -> float:
        """Summed log-probability of the answer's tokens."""
        answer_ids = self.answer_ids(prompt, answer)
        rows = self.logprobs(self.ids(prompt) + answer_ids[:-1], edits, len(answer_ids))
        return rows[range(len(answer_ids)), answer_ids].sum().item()

    def record(self, prompt: str, site: str) -> list[Tensor]:
        """The value at `site` for every layer; `resid` has one more, the stream leaving the last block."""
        seen: list[Tensor] = []

        def keep(x: Tensor) -> Tensor:
            seen.append(x[0])
            return x

        self.logprobs(self.ids(prompt), {(site, layer): keep for layer in range(self.layers + (site == "resid"))})
        return seen

    @contextmanager
    def _hooks(self, edits: Mapping[Point, Edit]) -> Iterator[None]:
        first = [(("resid", self.adapter.layer), self.adapter)] if self.adapter else []
        handles = [self._hook(point, edit) for point, edit in [*first, *edits.items()]]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    def _hook(self, point: Point, edit: Edit) -> RemovableHandle:
        site, layer = point
        if site == "resid":
            return before([*self.blocks, self.final_norm][layer], edit)
        block = self.blocks[layer]
        attention = part(block, "self_attn", "attn", "attention")
        output = part(attention, "o_proj", "c_proj", "dense")
        if site == "head":
            return before(output, edit)
        post_norm = hasattr(block, "post_feedforward_layernorm")
        module = {
            "pattern": attention.pattern,
            "attn": block.post_attention_layernorm if post_norm else output,
            "mlp": block.post_feedforward_layernorm if post_norm else block.mlp,
        }[site]
        return module.register_forward_hook(lambda _module, _args, out: edit(out))


def overwrite(donor: Tensor, rows: int | slice, columns: slice = slice(None)) -> Edit:
    """Copy part of `donor` [positions, width] over the running value."""

    def edit(x: Tensor) -> Tensor:
        x = x.clone()
        x[0, : len(donor)][rows, columns] = donor[rows, columns]
        return x

    return edit


def copy_rows(donor: Tensor, places: Mapping[int, int], columns: slice = slice(None)) -> Edit:
    """As `overwrite`, from each position of `donor` that is a key of `places` to the position that is its value."""

    def edit(x: Tensor) -> Tensor:
        x = x.clone()
        for source, target in places.items():
            x[0, target, columns] = donor[source, columns]
        return x

    return edit


def cut_edges(edges: list[tuple[int, int]], renormalize: bool) -> Edit:
    """Zero the attention weight of each (query, key) edge in every head."""

    def edit(weights: Tensor) -> Tensor:
        weights = weights.clone()
        for query, key in edges:
            weights[:, :, query, key] = 0
        return weights / weights.sum(-1, keepdim=True) if renormalize else weights

    return edit


def silence_heads(heads: list[int], of: int) -> Edit:
    def edit(x: Tensor) -> Tensor:
        x = x.unflatten(-1, (of, -1)).clone()
        x[:, :, heads] = 0
        return x.flatten(-2)

    return edit
