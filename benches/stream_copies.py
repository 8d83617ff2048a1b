"""The baseline of `circuit`: GPT-2's edges as other tools find them, with a copy of the stream for each destination."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

Metric = Callable[[Tensor], Tensor]
"""From the last token's logits `[pair, vocabulary]` to a number for each pair."""


class Graph:
    """Edges are a matrix `[source, destination]`, both in the order of the forward pass."""

    def __init__(self, name: str = "openai-community/gpt2") -> None:
        self.model = AutoModelForCausalLM.from_pretrained(name).eval().requires_grad_(False)
        self.tokenizer, self.heads = AutoTokenizer.from_pretrained(name), self.model.config.n_head
        self.sources, self.destinations, fed_by = ["input"], [], []
        for block in range(self.model.config.n_layer):
            heads = [f"a{block}.h{head}" for head in range(self.heads)]
            self.destinations += [f"{head}<{part}>" for part in "qkv" for head in heads] + [f"m{block}"]
            fed_by += [len(self.sources)] * (3 * self.heads) + [len(self.sources) + self.heads]
            self.sources += [*heads, f"m{block}"]
        self.destinations.append("logits")
        self.real = torch.arange(len(self.sources))[:, None] < torch.tensor([*fed_by, len(self.sources)])
        nodes = [*self.sources, "logits"]
        self.node_of = torch.tensor([nodes.index(name.split("<")[0]) for name in self.destinations])

    def embed(self, prompts: list[str], bos: bool) -> Tensor:
        ids = self.tokenizer([self.tokenizer.bos_token * bos + prompt for prompt in prompts], return_tensors="pt")
        return self.model.transformer.wte(ids.input_ids)

    def run(
        self, x: Tensor, cut: Tensor | None = None, corrupt: Tensor | None = None
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Logits, the sources' outputs `[source, pair, position, width]`, and the destinations' inputs in groups.

        An edge that is 1 in `cut` carries its source's output from `corrupt`, and not from this run.
        """
        decoder = self.model.transformer
        stream = x + decoder.wpe.weight[: x.shape[1]]
        outputs = [x[None]]
        inputs: list[Tensor] = []

        def copies(count: int) -> Tensor:
            own = stream.expand(count, *stream.shape).clone()
            if cut is not None and corrupt is not None:
                made, first = torch.cat(outputs), sum(len(group) for group in inputs)
                own = own + torch.einsum(
                    "sd,sbpw->dbpw", cut[: len(made), first : first + count], corrupt[: len(made)] - made
                )
            inputs.append(own)
            return own

        for block in decoder.h:
            width, parts = x.shape[2], 3 * self.heads
            qkv = torch.einsum(
                "hbpw,whe->hbpe", block.ln_1(copies(parts)), block.attn.c_attn.weight.view(width, parts, -1)
            )
            q, k, v = (qkv + block.attn.c_attn.bias.view(parts, 1, 1, -1)).chunk(3)
            z = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            outputs.append(torch.einsum("hbpe,hew->hbpw", z, block.attn.c_proj.weight.view(self.heads, -1, width)))
            stream = stream + outputs[-1].sum(0) + block.attn.c_proj.bias
            outputs.append(block.mlp(block.ln_2(copies(1))))
            stream = stream + outputs[-1][0]
        return self.model.lm_head(decoder.ln_f(copies(1)[0, :, -1])), torch.cat(outputs), inputs

    def scores(self, clean: Tensor, corrupt: Tensor, metric: Metric, steps: int = 0) -> Tensor:
        """The metric that corrupting each edge would lose, summed over pairs. 0 steps is EAP, and more is EAP-IG."""
        with torch.no_grad():
            difference = self.run(clean)[1] - self.run(corrupt)[1]
        points = [corrupt + k / steps * (clean - corrupt) for k in range(steps)] or [clean]
        slopes = torch.zeros(len(self.destinations), *clean.shape)
        for point in points:
            logits, _, inputs = self.run(point.clone().requires_grad_())
            slopes += torch.cat(torch.autograd.grad(metric(logits).sum(), inputs)) / len(points)
        return torch.einsum("sbpw,dbpw->sd", difference, slopes) * self.real

    def top(self, scores: Tensor, count: int) -> Tensor:
        """The `count` edges of largest magnitude, less those on no path from the input to the logits."""
        kept = scores.abs() >= scores.abs().flatten().topk(count).values[-1]
        while True:
            is_fed = torch.zeros(len(self.sources) + 1).index_add(0, self.node_of, kept.any(0).float()) > 0
            is_fed[0] = True
            is_alive = is_fed & torch.cat([kept.any(1), torch.tensor([True])])
            pruned = kept & is_alive[:-1, None] & is_alive[self.node_of]
            if pruned.equal(kept):
                return kept
            kept = pruned

    @torch.no_grad()
    def evaluate(self, clean: Tensor, corrupt: Tensor, metric: Metric, kept: Tensor) -> Tensor:
        return metric(self.run(clean, (self.real & ~kept).float(), self.run(corrupt)[1])[0])
