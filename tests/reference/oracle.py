"""Slow, obvious versions of chainprobe's interventions on Hugging Face transformers.

One prompt per forward pass, float32 by default, nothing cached or shared. Definitions: docs/method.md.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from unittest import mock

import torch
from safetensors import safe_open
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoModelForCausalLM,
    AutoTokenizer,
    FineGrainedFP8Config,
    PretrainedConfig,
)
from transformers.masking_utils import eager_mask
from transformers.utils import cached_file, logging

from delta import expose_delta_rule, expose_gate
from looped import lab_passes, load_ouro, ouro_config, unroll

Edit = Callable[[Tensor], Tensor]
Point = tuple[str, int]
"""A site and a layer. An edit gets [batch, position, width], or for `pattern` [batch, head, query, key]."""
Json = dict[str, Any]
Gaps = Iterator[tuple[str, float]]
"""Each figure's name with its distance from the oracle's value."""

logging.set_verbosity_error()
logging.disable_progress_bar()


def through(hook: nn.Module, heads: Tensor) -> Tensor:
    """Shows [batch, head, position, head width] to a hook with the heads side by side."""
    return hook(heads.transpose(1, 2).flatten(2)).unflatten(2, (-1, heads.shape[-1])).transpose(1, 2)


def expose_rotation(attention: nn.Module) -> None:
    """Has a family's queries and keys pass through `hook_q` and `hook_k` on their way to being rotated."""
    source = sys.modules[type(attention).__module__]
    attention.rotates = hasattr(source, "apply_rotary_pos_emb") and getattr(attention, "use_rope", True)
    attention.register_forward_pre_hook(lambda module, _: setattr(source, "running", module))
    if attention.rotates and not hasattr(source, "rotate"):
        source.rotate = source.apply_rotary_pos_emb

        def rotate(query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Any:
            query, key = through(source.running.hook_q, query), through(source.running.hook_k, key)
            return source.rotate(query, key, *args, **kwargs)

        source.apply_rotary_pos_emb = rotate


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
    if not module.rotates:
        query, key = through(module.hook_q, query), through(module.hook_k, key)
    value = through(module.hook_v, value)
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


def attention_of(block: nn.Module) -> Any:
    return part(block, "self_attn", "attn", "attention", "linear_attn")


def output_of(block: nn.Module) -> Any:
    """Attention's output projection."""
    return part(attention_of(block), "o_proj", "c_proj", "dense", "out_proj")


def down_projection_of(block: nn.Module) -> Any:
    return part(block.mlp, "down_proj", "c_proj", "dense_4h_to_h")


def expose_attention(attention: nn.Module) -> None:
    """Gives softmax attention a hook for each of its sites. It has raw queries and keys only if it normalises them."""
    for hook in ("hook_q", "hook_k", "hook_v", "pattern"):
        setattr(attention, hook, nn.Identity())
    expose_rotation(attention)
    for letter in "qk" if hasattr(attention, "q_norm") else "":
        setattr(attention, f"hook_raw_{letter}", hook := nn.Identity())
        before(getattr(attention, f"{letter}_norm"), lambda x, hook=hook: hook(x.flatten(2)).view_as(x))
    if hasattr(attention, "q_proj") and attention.q_proj.out_features > attention.o_proj.in_features:
        expose_gate(attention)


def keeping(seen: list[Tensor]) -> Edit:
    """An edit that changes nothing, and appends what it is given."""
    return lambda x: seen.append(x) or x


def before(module: nn.Module, edit: Edit) -> RemovableHandle:
    return module.register_forward_pre_hook(lambda _, args: (edit(args[0]), *args[1:]))


def load(model: str, dtype: torch.dtype, **options: Any) -> Any:
    """FP8 weights are widened as they are loaded, so that no activation is rounded to FP8."""
    if stored := PretrainedConfig.get_config_dict(model)[0].get("quantization_config"):
        options["quantization_config"] = FineGrainedFP8Config.from_dict(stored | {"dequantize": True})
    if dtype == torch.float64:
        options["experts_implementation"] = "eager"
    return AutoModelForCausalLM.from_pretrained(model, dtype=dtype, **options)


@dataclass
class Adapter:
    """One of any kind, with its tensors in the order of chainprobe's parameters. As an edit it acts on the stream."""

    layer: int
    tensors: dict[str, Tensor]
    kind: str = "stream"
    band: list[int] | None = None

    @classmethod
    def load(cls, path: str, dtype: torch.dtype = torch.float32) -> Adapter:
        with safe_open(path, "pt") as file:
            notes = file.metadata()
            tensors = {name.removeprefix("loop."): file.get_tensor(name).to(dtype) for name in file.keys()}
        band = [int(end) for end in notes["loop"].split(":")] if "loop" in notes else None
        return cls(int(notes["layer"]), tensors, notes.get("kind", "stream"), band)

    def __call__(self, h: Tensor) -> Tensor:
        own = self.tensors
        if self.kind == "vector":
            return own["s"] * h + h.square().mean(-1, keepdim=True).sqrt().clamp(min=1e-6) * own["v"]
        return own["s"] * h + h @ own["A.weight"].T @ own["B.weight"].T

    def updates(self, block: int) -> Iterator[tuple[str, Tensor, Tensor]]:
        """A LoRA's modules in a stored block, each with its A and B."""
        for name, a in self.tensors.items():
            if f".{block}." in name and name.endswith(".lora_A.weight"):
                module = name.partition(f".{block}.")[2].removesuffix(".lora_A.weight")
                yield module, a, self.tensors[name.replace("lora_A", "lora_B")]


@dataclass(frozen=True)
class Prompting:
    """The flags that say how prompts become tokens."""

    chat: bool = False
    bos: str = "auto"
    system: str | None = None
    thinking: str | None = None


class Turn(str):
    """The last turn of the user's, which knows its conversation."""

    messages: list[Json]
    tools: list[Json] | None


class Oracle:
    def __init__(
        self,
        model: str,
        adapter: Adapter | None = None,
        prompting: Prompting | None = None,
        dtype: torch.dtype = torch.float32,
        loops: Json | None = None,
    ) -> None:
        """`loops` is as a result's `run.model.loops`."""
        self.name = model
        self.prompting = prompting or Prompting()
        self.auto_tokenizer = AutoTokenizer.from_pretrained(model) if self.prompting != Prompting() else None
        self.tokenizer = Tokenizer.from_file(cached_file(model, "tokenizer.json"))
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        if config := ouro_config(model):
            self.model, loops = load_ouro(model, dtype), loops or dict(band=None, count=config["total_ut_steps"])
        else:
            self.model = load(model, dtype, attn_implementation="editable")
        self.model.eval().requires_grad_(False)
        decoder = part(self.model.base_model, "language_model") or self.model.base_model
        if passes := lab_passes(decoder):
            loops = loops or dict(band=None, count=passes)
        self.loops = loops
        self.schedule = unroll(decoder, **loops) if loops else list(range(len(part(decoder, "layers", "h"))))
        self.blocks = part(decoder, "layers", "h")
        self.final_norm = part(decoder, "norm", "ln_f", "final_layer_norm")
        self.layers = len(self.blocks)
        self.config = decoder.config
        self.heads = [self.units(("head", layer)) for layer in range(self.layers)]
        self.adapter = adapter
        for layer, block in enumerate(self.blocks):
            (expose_delta_rule if self.has_delta_rule(layer) else expose_attention)(attention_of(block))
        for layer in self.layers_of(adapter) if adapter and adapter.kind == "lora" else []:
            for module, a, b in adapter.updates(self.schedule[layer]):
                self.blocks[layer].get_submodule(module).register_forward_hook(
                    lambda _, args, y, a=a, b=b: y + args[0] @ a.T @ b.T if self.adapter else y
                )

    def with_loops(self, loops: Json | None, adapter: Adapter | None) -> Oracle:
        """The weights are shared unless a loop or a LoRA has to be built into the modules."""
        if loops != self.loops or any(own and own.kind == "lora" for own in (adapter, self.adapter)):
            return Oracle(self.name, adapter, self.prompting, self.model.dtype, loops)
        other = copy.copy(self)
        other.adapter = adapter
        return other

    def frozen(self) -> Oracle:
        """With no adapter, and no band run again."""
        if not hasattr(self, "_frozen"):
            self._frozen = self.with_loops(None if self.loops and self.loops["band"] else self.loops, None)
        return self._frozen

    def layers_of(self, adapter: Adapter) -> list[int]:
        """Where it acts: before each re-entry, or else wherever its block runs from its own layer on."""
        start, end = (self.loops or {}).get("band") or (0, 0)
        added = (end - start) * self.loops["count"] if end else 0
        if adapter.band:
            return list(range(end, end + added, end - start))
        first = adapter.layer + added * (adapter.layer >= end)
        return [layer for layer in range(first, self.layers) if self.schedule[layer] == self.schedule[first]] or [first]

    def edited_streams(self) -> list[int]:
        return self.layers_of(self.adapter) if self.adapter and self.adapter.kind != "lora" else []

    def generate(self, ids: list[int], tokens: int, edits: Mapping[Point, Edit], stop: bool = True) -> list[int]:
        """Greedily. Copies of a block would share their place in transformers' cache, so a looped model has none."""
        options = dict(max_new_tokens=tokens, do_sample=False, use_cache=not self.loops)
        given = torch.tensor([ids])
        with self.hooked(edits):
            ends = {} if stop else dict(eos_token_id=None)
            written = self.model.generate(given, attention_mask=torch.ones_like(given), **options, **ends)
        return written[0, len(ids) :].tolist()

    def framed(self, prompt: str) -> str:
        """The text that the model reads."""
        if not self.prompting.chat:
            return prompt
        turns = getattr(prompt, "messages", [{"role": "user", "content": prompt}])
        if self.prompting.system is not None and turns[0]["role"] != "system":
            turns = [{"role": "system", "content": self.prompting.system}, *turns]
        has_begun = turns[-1]["role"] == "assistant"
        thinking = {"on": {"enable_thinking": True}, "off": {"enable_thinking": False}}.get(self.prompting.thinking, {})
        with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
            clock.now.return_value = datetime(2024, 7, 26)
            return self.auto_tokenizer.apply_chat_template(
                turns,
                tools=getattr(prompt, "tools", None),
                tokenize=False,
                add_generation_prompt=not has_begun,
                continue_final_message=has_begun,
                **thinking,
            )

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
        return self.ids(prompt, answer)[len(self.ids_before(prompt, answer)) :]

    def ids_before(self, prompt: str, answer: str) -> list[int]:
        """The prompt's tokens when it is tokenised together with `answer`."""
        text = self.framed(prompt)
        offsets = self.tokenizer.encode(text + answer, add_special_tokens=False).offsets
        return self.ids(prompt, answer)[: -sum(start >= len(text) for start, _ in offsets) or None]

    def logprobs(self, ids: list[int], edits: Mapping[Point, Edit] | None = None, last: int = 1) -> Tensor:
        """Log-probabilities [last, vocabulary] at the final `last` positions."""
        with self.hooked(edits or {}):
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
        rows = self.logprobs(self.ids_before(prompt, answer) + answer_ids[:-1], edits, len(answer_ids))
        return rows[range(len(answer_ids)), answer_ids].sum().item()

    def record(self, prompt: str | list[int], site: str, edits: Mapping[Point, Edit] | None = None) -> list[Any]:
        """The value at `site` for every layer, or None where a block lacks it. `resid` has one more, after the last."""
        seen: list[list[Tensor]] = [[] for _ in range(self.layers + (site == "resid"))]
        keeps = {(site, layer): keeping(own) for layer, own in enumerate(seen) if self.has((site, layer))}
        self.logprobs(self.ids(prompt) if isinstance(prompt, str) else prompt, {**(edits or {}), **keeps})
        return [own[0][0] if own else None for own in seen]

    def has_delta_rule(self, layer: int) -> bool:
        return hasattr(self.blocks[layer], "linear_attn")

    def has(self, point: Point) -> bool:
        site, layer = point
        return site not in ("gate", "log_decay", "beta") or hasattr(attention_of(self.blocks[layer]), f"hook_{site}")

    def units(self, point: Point) -> int:
        """How many heads or neurons a site has."""
        site, layer = point[0].removeprefix("raw_"), point[1]
        if site in ("resid", "attn", "mid", "mlp"):
            return 1
        if not self.has(point):
            return 0
        block, mixer = self.blocks[layer], attention_of(self.blocks[layer])
        if site == "neuron":
            down = down_projection_of(block)
            return down.in_features if isinstance(down, nn.Linear) else down.nx
        if self.has_delta_rule(layer):
            return mixer.num_k_heads if site in ("q", "k") else mixer.num_v_heads
        is_grouped = site in ("k", "v") and hasattr(mixer, "k_proj")
        return self.config.num_key_value_heads if is_grouped else self.config.num_attention_heads

    def cut(self, edges: list[tuple[int, int]], layers: Iterable[int], renormalize: bool) -> dict[Point, Edit]:
        """The delta rule's weights have no fixed sum, and are never renormalised."""
        return {("pattern", at): cut_edges(edges, renormalize and not self.has_delta_rule(at)) for at in layers}

    @contextmanager
    def hooked(self, edits: Mapping[Point, Edit]) -> Iterator[None]:
        first = [(("resid", layer), self.adapter) for layer in self.edited_streams()]
        handles = [handle for point, edit in [*first, *edits.items()] for handle in self._hooks(point, edit)]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    def _hooks(self, point: Point, edit: Edit) -> list[RemovableHandle]:
        site, layer = point
        if site == "resid":
            return [before([*self.blocks, self.final_norm][layer], edit)]
        block = self.blocks[layer]
        if site == "head":
            return [before(output_of(block), edit)]
        if site == "neuron":
            return [before(down_projection_of(block), edit)]
        if site == "mid":
            entering: list[Tensor] = []
            added = self._hooks(("attn", layer), lambda out: edit(entering[-1] + out) - entering[-1])
            return [before(block, keeping(entering)), *added]
        post_norm = hasattr(block, "post_feedforward_layernorm")
        module = {
            "pattern": attention_of(block).pattern,
            "attn": block.post_attention_layernorm if post_norm else output_of(block),
            "mlp": block.post_feedforward_layernorm if post_norm else block.mlp,
        }.get(site) or getattr(attention_of(block), f"hook_{site}")
        return [module.register_forward_hook(lambda _module, _args, out: edit(out))]


def by_unit(x: Tensor, units: int) -> Tensor:
    """A view [position, unit, its width] of one prompt's activation or pattern."""
    return x.transpose(0, 1) if x.dim() == 3 else x.unflatten(-1, (units, -1))


def overwrite(donor: Tensor, rows: int | slice, columns: slice = slice(None)) -> Edit:
    """Copy part of `donor` [positions, width] over the running value."""

    def edit(x: Tensor) -> Tensor:
        x = x.clone()
        x[0, : len(donor)][rows, columns] = donor[rows, columns]
        return x

    return edit


def copy_rows(donor: Tensor, places: Mapping[int, int], chosen: list[int] | None = None, units: int = 1) -> Edit:
    """Copy some of a site's `units`, or all, from each position of `donor` that is a key of `places` to its value."""
    rows, which = by_unit(donor, units), slice(None) if chosen is None else chosen

    def edit(x: Tensor) -> Tensor:
        x = x.clone()
        for source, target in places.items():
            by_unit(x[0], units)[target, which, : rows.shape[2]] = rows[source, which]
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


def silence(chosen: list[int], units: int) -> Edit:
    """Zero some of a site's heads or neurons."""

    def edit(x: Tensor) -> Tensor:
        x = x.clone()
        by_unit(x[0], units)[:, chosen] = 0
        return x

    return edit
