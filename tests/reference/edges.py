"""A transformers model as a graph of edges, with a copy of the stream for each destination and one prompt at a time.

The norms, attention and MLPs are the model's own modules. Definitions: docs/circuits.md.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from oracle import Edit, Oracle, attention_of, keeping, output_of, part

Metric = Callable[[Tensor], Tensor]
"""From the last token's log-probabilities to a number."""
FURTHER_SITES = {"q": ("gate",), "k": ("log_decay", "beta"), "v": ()}
"""What else each of a head's inputs feeds, in a block that has it."""


def with_fixed_divisor(norm: torch.nn.Module, whole: Tensor) -> Edit:
    """What a norm makes of a part of `whole`, without its bias. Its gain is read from what it makes of ±1."""
    is_centred = torch.allclose(norm(whole + 1), norm(whole), atol=1e-4, rtol=1e-4)
    centre = (lambda x: x - x.mean(-1, keepdim=True)) if is_centred else (lambda x: x)
    eps = getattr(norm, "eps", getattr(norm, "variance_epsilon", 1e-5))
    signs = 1e4 * (-1.0) ** torch.arange(whole.shape[-1], dtype=whole.dtype)
    gain = (norm(signs) - norm(-signs)) / 2 * signs.sign()
    return lambda part: gain * centre(part) / (centre(whole).square().mean(-1, keepdim=True) + eps).sqrt()


@dataclass
class Run:
    """Tensors are [position, width], and lists are in the order of the forward pass."""

    stream: Tensor
    outputs: list[Tensor]
    """Of the sources so far."""
    cut: Tensor | None = None
    """[source, destination]: 1 where an edge carries the donor's output."""
    donor: Tensor | None = None
    inputs: list[Tensor] = field(default_factory=list)

    def read(self) -> Tensor:
        """The next destination's input."""
        own = self.stream.clone()
        if self.cut is not None and self.donor is not None:
            changes = self.donor[: len(self.outputs)] - torch.stack(self.outputs)
            own = own + torch.tensordot(self.cut[: len(changes), len(self.inputs)].to(own.dtype), changes, 1)
        self.inputs.append(own)
        return own


class Graph:
    """Edges are a matrix [source, destination]."""

    def __init__(self, oracle: Oracle) -> None:
        self.oracle = oracle
        self.is_parallel = getattr(oracle.model.config, "use_parallel_residual", False)
        self.sources, self.destinations, fed_by = ["input"], [], []

        def add(names: list[str], count: int) -> None:
            self.destinations += names
            fed_by.extend([count] * len(names))

        for layer in range(oracle.layers):
            if self.has_adapter(layer):
                name = f"adapter{layer}" if "adapter" in self.sources else "adapter"
                add([name], len(self.sources))
                self.sources.append(name)
            heads = [f"a{layer}.h{head}" for head in range(oracle.heads[layer])]
            add([f"{head}<{letter}>" for letter in "qkv" for head in heads], len(self.sources))
            add([f"m{layer}"], len(self.sources) + len(heads) * (not self.is_parallel))
            self.sources += [*heads, f"m{layer}"]
        add(["logits"], len(self.sources))
        self.is_edge = torch.arange(len(self.sources))[:, None] < torch.tensor(fed_by)

    def has_adapter(self, layer: int) -> bool:
        return layer in self.oracle.edited_streams()

    def matrix(self, values: Mapping[str, float]) -> Tensor:
        rows, columns = ({name: at for at, name in enumerate(names)} for names in (self.sources, self.destinations))
        matrix = torch.zeros(self.is_edge.shape, dtype=torch.float64)
        for name, value in values.items():
            source, destination = name.split("->")
            matrix[rows[source], columns[destination]] = value
        return matrix

    def arguments(self, ids: list[int]) -> list[dict[str, Any]]:
        """The masks and rotations that transformers gives each block's attention."""
        seen: list[dict[str, Any]] = []
        hooks = [
            attention_of(block).register_forward_pre_hook(lambda _, __, own: seen.append(dict(own)), with_kwargs=True)
            for block in self.oracle.blocks
        ]
        self.oracle.logprobs(ids)
        for hook, own in zip(hooks, seen, strict=True):
            hook.remove()
            own.pop("hidden_states", None)
        return seen

    def embed(self, ids: list[int]) -> Tensor:
        return self.oracle.model.get_input_embeddings()(torch.tensor(ids))

    def attend(self, layer: int, inputs: Tensor, arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Each head's write, and the whole sublayer's. `inputs` has a stream for each query, then key, then value."""
        oracle, block = self.oracle, self.oracle.blocks[layer]
        attention, count = attention_of(block), oracle.heads[layer]
        normed = (part(block, "input_layernorm", "ln_1") or torch.clone)(inputs)
        feeds = {site: letter for letter in "qkv" for site in (letter, *FURTHER_SITES[letter])}
        feeds |= {"raw_q": "q", "raw_k": "k"} if self.shares_qk_norm(layer) else {}
        seen: dict[str, list[Tensor]] = {site: [] for site in feeds if oracle.has((site, layer))}
        with oracle.hooked({(site, layer): keeping(own) for site, own in seen.items()}):
            attention(normed, **arguments)

        heads, picked = torch.arange(count), {}
        for site, (projected,) in seen.items():
            units, own = oracle.units((site, layer)), "qkv".index(feeds[site]) * count + heads
            picked[site] = projected.unflatten(2, (units, -1))[own, :, heads * units // count].transpose(0, 1)
        if self.shares_qk_norm(layer):
            for letter in "qk":
                picked[letter] = self.normed_together(getattr(attention, f"{letter}_norm"), picked.pop(f"raw_{letter}"))

        outputs: list[Tensor] = []
        edits = {(site, layer): lambda _, own=own: own.flatten(1)[None] for site, own in picked.items()}
        with oracle.hooked(edits | {("head", layer): keeping(outputs)}):
            whole = attention(normed[:1], **arguments)
        whole = (whole if oracle.has_delta_rule(layer) else whole[0])[0]
        alone = torch.eye(count).repeat_interleave(outputs[0].shape[-1] // count, 1)[:, None]
        writes = output_of(block)(outputs[0] * alone) - output_of(block)(0 * outputs[0])
        if hasattr(block, "post_feedforward_layernorm"):
            norm = block.post_attention_layernorm
            return with_fixed_divisor(norm, whole)(writes), norm(whole)
        return writes, whole

    def shares_qk_norm(self, layer: int) -> bool:
        attention = attention_of(self.oracle.blocks[layer])
        return hasattr(attention, "q_norm") and len(attention.q_norm.weight) > attention.head_dim

    def normed_together(self, norm: torch.nn.Module, heads: Tensor) -> Tensor:
        """OLMo's norm and clip of [position, head, head width], where each head has a key of its own."""
        gain = norm.weight.view(-1, heads.shape[2])
        gain = gain.repeat_interleave(heads.shape[1] // len(gain), 0)
        normed = gain * heads / (heads.square().mean((1, 2), keepdim=True) + norm.variance_epsilon).sqrt()
        clip = getattr(self.oracle.config, "clip_qkv", None)
        return normed.clamp(-clip, clip) if clip else normed

    def feed_forward(self, block: torch.nn.Module, stream: Tensor) -> Tensor:
        if after := part(block, "post_feedforward_layernorm"):
            return after(block.mlp((part(block, "pre_feedforward_layernorm") or torch.clone)(stream[None])))[0]
        return block.mlp(part(block, "post_attention_layernorm", "ln_2")(stream[None]))[0]

    def run(
        self, ids: list[int], embedded: Tensor, cut: Tensor | None = None, donor: Tensor | None = None
    ) -> tuple[Tensor, Run]:
        """The last token's log-probabilities. `ids` gives only the length."""
        oracle, positions = self.oracle, part(self.oracle.model.base_model, "wpe")
        run = Run(embedded + (0 if positions is None else positions.weight[: len(ids)]), [embedded], cut, donor)
        for layer, (block, arguments) in enumerate(zip(oracle.blocks, self.arguments(ids), strict=True)):
            if self.has_adapter(layer):
                entering = run.read()
                run.outputs.append(oracle.adapter(entering) - entering)
                run.stream = run.stream + run.outputs[-1]
            writes, whole = self.attend(
                layer, torch.stack([run.read() for _ in range(3 * oracle.heads[layer])]), arguments
            )
            beside = run.read() if self.is_parallel else None
            run.outputs += writes
            run.stream = run.stream + whole
            entering = run.read() if beside is None else beside
            run.outputs.append(self.feed_forward(block, entering))
            run.stream = run.stream + run.outputs[-1]
        return oracle.unembed(run.read()[-1]), run

    def outputs(self, ids: list[int]) -> Tensor:
        return torch.stack(self.run(ids, self.embed(ids))[1].outputs)

    def scores(self, clean: list[int], corrupt: list[int], metric: Metric, steps: int) -> Tensor:
        start, end = self.embed(corrupt), self.embed(clean)
        gradients = []
        for point in [start.lerp(end, step / steps) for step in range(steps)] or [end]:
            logprobs, run = self.run(clean, point.clone().requires_grad_())
            gradients.append(torch.stack(torch.autograd.grad(metric(logprobs), run.inputs)))
        differences = self.outputs(clean) - self.outputs(corrupt)
        return differences.flatten(1) @ torch.stack(gradients).mean(0).flatten(1).T * self.is_edge

    def top(self, scores: Tensor, count: int) -> Tensor:
        """The largest edges that lie on a path from the input to the logits. Of equal ones, the earlier are taken."""
        sizes = scores.abs().masked_fill(~self.is_edge, -1).T.flatten()
        taken = torch.zeros(len(sizes), dtype=torch.bool).index_fill(
            0, sizes.argsort(descending=True, stable=True)[:count], True
        )
        taken = taken.view(len(self.destinations), -1).T
        nodes = [*self.sources, "logits"]
        node_of = torch.tensor([nodes.index(name.partition("<")[0]) for name in self.destinations])
        leads = torch.eye(len(nodes))
        leads[:-1].index_add_(1, node_of, taken.float())
        for _ in range(len(nodes).bit_length()):
            leads = (leads @ leads > 0).float()
        return taken & (leads[0, :-1, None] > 0) & (leads[node_of, -1] > 0)

    def evaluate(self, clean: list[int], corrupt: list[int], metric: Metric, kept: Tensor) -> float:
        return metric(self.run(clean, self.embed(clean), self.is_edge & ~kept, self.outputs(corrupt))[0]).item()
