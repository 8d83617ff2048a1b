"""The audits of the commands that take a user's pairs. audit.py calls them. Definitions: docs/circuits.md."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from edges import FURTHER_SITES, Graph, with_fixed_divisor
from oracle import Edit, Gaps, Json, Oracle, Point, copy_rows, keeping, output_of, silence

SIDES = ("clean", "corrupt")


def first_tokens(oracle: Oracle, pair: Json) -> list[list[int]]:
    """Of the answers, and of the foils."""
    texts = pair["answer"], pair["foil"]
    if pair.get("has_lists"):
        return [[oracle.answer_ids("\n", word)[0] for word in text.split("|")] for text in texts]
    return [oracle.answer_ids(pair["clean"], text)[:1] for text in texts]


def metric_of(oracle: Oracle, pair: Json, metric: str) -> Callable[[Tensor], Tensor]:
    """From the last token's log-probabilities to the margin, if answers and foils are one token each."""
    tokens = first_tokens(oracle, pair)

    def of(logprobs: Tensor) -> Tensor:
        answer, foil = (logprobs[ids].logsumexp(0) for ids in tokens)
        return answer.exp() - foil.exp() if metric == "probability" else answer - foil

    return of


def margin(oracle: Oracle, pair: Json, side: str, edits: dict[Point, Edit], metric: str) -> float:
    prompt, texts = pair[side], (pair["answer"], pair["foil"])
    if pair.get("has_lists") or all(len(oracle.answer_ids(prompt, text)) == 1 for text in texts):
        return metric_of(oracle, pair, metric)(oracle.logprobs(oracle.ids(prompt), edits)[0]).item()
    answer, foil = (oracle.score(prompt, text, edits) for text in texts)
    return np.exp(answer) - np.exp(foil) if metric == "probability" else answer - foil


def margin_gaps(oracle: Oracle, result: Json) -> Gaps:
    for pair in result["pairs"]:
        for side in SIDES:
            yield "logprob", abs(margin(oracle, pair, side, {}, result["metric"]) - pair[f"{side}_margin"])


def partners_of(own: list[int], other: list[int]) -> dict[int, int]:
    """Positions that go together: all of an even pair, or the common start and end and the token before that end."""
    if len(own) == len(other):
        return {at: at for at in range(len(own))}
    shorter = min(len(own), len(other))
    start = next((at for at in range(shorter - 1) if own[at] != other[at]), shorter - 1)
    end = next((back for back in range(1, shorter - start) if own[-back] != other[-back]), shorter - start)
    return {at: at for at in range(start)} | {len(own) - back: len(other) - back for back in range(1, end + 1)}


def patched_together(oracle: Oracle, result: Json, pair: Json) -> dict[int, int]:
    """The partners that a patch of several tokens has. If any pair is uneven, each has only its last changed token."""
    clean, corrupt = (oracle.ids(pair[side]) for side in SIDES)
    partners = partners_of(clean, corrupt)
    has_uneven = any(len(oracle.ids(own["clean"])) != len(oracle.ids(own["corrupt"])) for own in result["pairs"])
    if has_uneven and len(clean) == len(corrupt):
        changed = [at for at in partners if clean[at] != corrupt[at]]
        return {at: at for at in partners if not changed[0] <= at < changed[-1]}
    return partners


def restoration_gaps(
    oracle: Oracle, pair: Json, cells: Iterable[tuple[Point, Edit, float]], metric: str = "margin"
) -> Gaps:
    """Effects are compared in the margin's units, so that a small denominator cannot fail them."""
    clean, corrupt = (margin(oracle, pair, side, {}, metric) for side in ("clean", "corrupt"))
    yield "logprob", abs(clean - corrupt - pair["change"])
    if pair.get("clean_margin") is not None:
        yield "logprob", max(abs(clean - pair["clean_margin"]), abs(corrupt - pair["corrupt_margin"]))
    for point, edit, effect in cells:
        yield "effect", abs(margin(oracle, pair, "corrupt", {point: edit}, metric) - corrupt - effect * pair["change"])


def roles_of(clean: list[int], corrupt: list[int], partners: dict[int, int]) -> list[set[int]]:
    """The clean positions that are before the change, changed, next, later and last."""
    changed = {at for at, other in partners.items() if clean[at] != corrupt[other]}
    moved = {at for at, other in partners.items() if at != other}
    differing = changed | (set(range(len(clean))) - set(partners))
    first, last = min(differing | moved), len(clean) - 1
    after = {at for at in partners if first <= at < last} - changed
    following = {at for at in after if at - 1 in differing or at == first}
    return [set(range(first)), changed, following, after - following, {last}]


def pooling_gaps(result: Json) -> Gaps:
    grids = np.array([pair["role_effect" if result["roles"] else "effect"] for pair in result["pairs"]], float)
    changes = np.array([pair["change"] for pair in result["pairs"]])[:, None, None] * ~np.isnan(grids)
    for cell, reported in np.ndenumerate(np.array(result["pooled"], float)):
        weights, effects = changes[:, *cell], np.nan_to_num(grids[:, *cell])
        if weights.any():
            yield "summary", abs(effects @ weights - reported * weights.sum())


class Patcher:
    """One site of one pair."""

    def __init__(self, oracle: Oracle, result: Json, pair: Json) -> None:
        self.oracle, self.pair, self.result = oracle, pair, result
        self.site, self.metric = result.get("site", "resid"), result.get("metric", "margin")
        self.by = result.get("by") or ("head" if self.site == "head" else "token")
        self.own, donor = SIDES if result.get("direction") == "corrupt" else SIDES[::-1]
        self.donors = oracle.record(pair[donor], self.site)
        self.units = [oracle.units((self.site, layer)) for layer in range(len(self.donors))]
        clean, corrupt = (oracle.ids(pair[side]) for side in SIDES)
        aligned = pair.get("aligned", range(len(clean)))
        self.partners = {at: other for at, other in enumerate(aligned) if other is not None}
        self.together = patched_together(oracle, result, pair)
        self.roles = roles_of(clean, corrupt, self.together)
        self.unpatched = margin(oracle, pair, self.own, {}, self.metric)
        self.gradients: dict[int, Tensor] = {}
        self.activations: dict[int, Tensor] = {}

    def cell(self, row: int, column: int, by_role: bool) -> tuple[int, dict[int, int], list[int] | None]:
        """The layer, the donor's positions with those that they go to, and the unit."""
        layer, unit = divmod(row, max(self.units)) if self.by == "head-token" else (row, None)
        positions = self.roles[column] if by_role else [column]
        if self.by in ("head", "neuron"):
            positions, unit = self.together, column
        places = [(at, self.partners[at]) for at in positions]
        return layer, dict(p if self.own == "corrupt" else p[::-1] for p in places), None if unit is None else [unit]

    def has(self, row: int, column: int) -> bool:
        """Whether the cell's block has its site and its unit."""
        layer, unit = divmod(row, max(self.units)) if self.by == "head-token" else (row, 0)
        return (column if self.by in ("head", "neuron") else unit) < self.units[layer]

    def exact(self, row: int, column: int, by_role: bool) -> float:
        layer, places, chosen = self.cell(row, column, by_role)
        edits = {(self.site, layer): copy_rows(self.donors[layer], places, chosen, self.units[layer])}
        return margin(self.oracle, self.pair, self.own, edits, self.metric) - self.unpatched

    def estimate(self, row: int, column: int, by_role: bool) -> float:
        if not self.gradients:
            seen: list[Tensor] = []
            keep = keeping(seen)
            layers = [layer for layer, units in enumerate(self.units) if units]
            edits = {(self.site, layer): lambda x: keep(x.clone().requires_grad_()) for layer in layers}
            logprobs = self.oracle.logprobs(self.oracle.ids(self.pair[self.own]), edits)[0]
            value = metric_of(self.oracle, self.pair, self.metric)(logprobs)
            self.activations = dict(zip(layers, seen, strict=True))
            self.gradients = dict(zip(layers, torch.autograd.grad(value, seen), strict=True))
        layer, places, chosen = self.cell(row, column, by_role)
        own = self.activations[layer].detach()
        return (
            ((copy_rows(self.donors[layer], places, chosen, self.units[layer])(own) - own) * self.gradients[layer])
            .sum()
            .item()
        )

    def gaps(self) -> Gaps:
        gain = self.estimate if self.result.get("method") == "gradient" else self.exact
        rows = len(self.donors) * (max(self.units) if self.by == "head-token" else 1)
        columns = max(self.units) if self.by in ("head", "neuron") else max(self.partners) + 1
        yield "wrong", float(np.shape(self.pair["effect"]) != (rows, columns))
        yield "wrong", float(self.partners != partners_of(*(self.oracle.ids(self.pair[side]) for side in SIDES)))
        for by_role, grid in ((False, self.pair["effect"]), (True, self.pair.get("role_effect", []))):
            for (row, column), effect in np.ndenumerate(np.array(grid, float).reshape(rows, -1)):
                has_tokens = self.by in ("head", "neuron") or (
                    self.roles[column] if by_role else column in self.partners
                )
                # A trace leaves out the tokens before the program.
                if self.result.get("kind") != "trace":
                    yield "wrong", float(bool(has_tokens and self.has(row, column)) == np.isnan(effect))
                if not np.isnan(effect):
                    yield "effect", abs(gain(row, column, by_role) - effect * self.pair["change"])


def patch(oracle: Oracle, result: Json) -> Gaps:
    patchers = [Patcher(oracle, result, pair) for pair in result["pairs"]]
    for patcher in patchers:
        yield from restoration_gaps(oracle, patcher.pair, [], patcher.metric)
        yield from patcher.gaps()
    if "pooled" in result:
        yield from pooling_gaps(result)
    for cell in result.get("checked", []):
        row, column, by_role = cell["row"], cell["column"], bool(result["roles"])
        having = [patcher for patcher in patchers if not by_role or patcher.roles[column]]
        gain = np.mean([patcher.exact(row, column, by_role) for patcher in having])
        yield "effect", abs(gain - cell["exact"]["value"] * np.mean([patcher.pair["change"] for patcher in having]))
        yield "wrong", float(cell["estimate"] != result["pooled"][row][column])
    for other in result.get("others", []):
        yield from patch(oracle, other)


def parts_of(condition: Json) -> dict[Point, list[int]]:
    """Each site that a condition of `ablate` changes, with its units there."""
    parts = defaultdict(list, {("mlp", block): [0] for block in condition.get("mlps", [])})
    for site in ("head", "neuron"):
        for block, unit in condition.get(f"{site}s", []):
            parts[site, block].append(unit)
    return parts


def classes_of(oracle: Oracle, own: str, other: str, by_role: bool) -> list[object]:
    """For each token, what its mean is over."""
    ids = oracle.ids(own), oracle.ids(other)
    if not by_role:
        return list(range(len(ids[0])))
    roles = roles_of(*ids, partners_of(*ids))
    return [
        "first",
        *(max((n for n, role in enumerate(roles) if at in role), default=1) for at in range(1, len(ids[0]))),
    ]


def ablate(oracle: Oracle, result: Json) -> Gaps:
    def replacement(pair: Json, site: str, layer: int, chosen: list[int]) -> Edit:
        donor = oracle.record(pair["corrupt"], site)[layer]
        units = oracle.units((site, layer))
        if result["with"] == "zero":
            return silence(chosen, units)
        if result["with"] == "resample":
            partners = patched_together(oracle, result, pair)
            return copy_rows(donor, {other: at for at, other in partners.items()}, chosen, units)
        rows = defaultdict(list)
        for other in result["pairs"]:
            classes = classes_of(oracle, other["corrupt"], other["clean"], result["by_role"])
            for kind, row in zip(classes, oracle.record(other["corrupt"], site)[layer], strict=True):
                rows[kind].append(row)
        classes = classes_of(oracle, pair["clean"], pair["corrupt"], result["by_role"])
        means = torch.stack([torch.stack(rows[kind]).mean(0) for kind in classes])
        return copy_rows(means, {at: at for at in range(len(means))}, chosen, units)

    yield from margin_gaps(oracle, result)
    for condition in result["conditions"]:
        for pair, reported in zip(result["pairs"], condition["margins"], strict=True):
            edits = {point: replacement(pair, *point, chosen) for point, chosen in parts_of(condition).items()}
            yield "effect", abs(margin(oracle, pair, "clean", edits, result["metric"]) - reported)
        yield "summary", abs(np.mean(condition["margins"]) - condition["margin"]["value"])


def shares(oracle: Oracle, pair: Json, side: str) -> dict[str, Tensor]:
    def last(site: str) -> list[Tensor]:
        return [x[-1] for x in oracle.record(pair[side], site)]

    answers, foils = (oracle.model.get_output_embeddings().weight[ids].mean(0) for ids in first_tokens(oracle, pair))
    top = last("resid")[-1]
    final = with_fixed_divisor(oracle.final_norm, top)
    writes = []
    for block, heads, outputs in zip(oracle.blocks, oracle.heads, last("head"), strict=True):
        output, alone = output_of(block), torch.eye(heads).repeat_interleave(len(outputs) // heads, 1)
        writes.append(output(outputs * alone) - output(0 * outputs))
        if hasattr(block, "post_feedforward_layernorm"):
            writes[-1] = with_fixed_divisor(block.post_attention_layernorm, output(outputs))(writes[-1])
    mlps = last("mlp")
    for layer, (block, *parts) in enumerate(zip(oracle.blocks, last("resid"), last("attn"), list(mlps), strict=False)):
        if hasattr(getattr(block, "after_pass", None), "weight"):
            between = with_fixed_divisor(block.after_pass, sum(parts))
            writes[: layer + 1], mlps[: layer + 1] = map(between, writes[: layer + 1]), map(between, mlps[: layer + 1])
    found = {
        "heads": final(torch.cat(writes)),
        "mlps": final(torch.stack(mlps)),
        "total": oracle.final_norm(top),
    }
    found = {name: value @ (answers - foils) for name, value in found.items()}
    return found | {"rest": found["total"] - found["heads"].sum() - found["mlps"].sum()}


def logits(oracle: Oracle, result: Json) -> Gaps:
    for side, reported in zip(SIDES, (result, result["corrupt"]), strict=True):
        each = [shares(oracle, pair, side) for pair in result["pairs"]]
        yield "wrong", float([len(block) for block in reported["heads"]] != oracle.heads)
        reported = reported | {"heads": sum(reported["heads"], [])}
        for name in each[0]:
            expected = torch.stack([own[name] for own in each]).mean(0)
            yield "effect", (expected - torch.tensor(reported[name])).abs().max().item()
        parts = np.sum(reported["heads"]) + sum(reported["mlps"]) + reported["rest"]
        yield "effect", abs(parts - reported["total"])
    yield from margin_gaps(oracle, result)


def paths(oracle: Oracle, result: Json) -> Gaps:
    """Wang et al.'s four passes for each sender."""
    receivers = defaultdict(list)
    for receiver in result["receivers"]:
        site, block, unit = receiver["input"], receiver["block"], receiver["head"]
        receivers[site, block].append(unit)
        sharing = oracle.heads[block] // oracle.units((site, block))
        for further in filter(oracle.has, ((own, block) for own in FURTHER_SITES[site])):
            receivers[further] += range(unit * sharing, (unit + 1) * sharing)
    senders = max((block for _, block in receivers), default=oracle.layers)
    changes = np.full((oracle.layers, max(oracle.heads)), np.nan)
    senders = [(block, head) for block in range(senders) for head in range(oracle.heads[block])]
    changes[*zip(*senders, strict=True)] = 0
    for pair in result["pairs"]:
        ids = [oracle.ids(pair[side]) for side in SIDES]
        same = {at: at for at in range(len(ids[0]))}
        moved = {other: at for at, other in patched_together(oracle, result, pair).items()}
        clean, corrupt = (oracle.record(own, "head") for own in ids)
        unpatched = margin(oracle, pair, "clean", {}, result["metric"])
        for block, head in senders:
            edits = {("head", layer): copy_rows(held, same) for layer, held in enumerate(clean)}
            edits["head", block] = copy_rows(corrupt[block], moved, [head], oracle.heads[block])
            if receivers:
                got = {site: oracle.record(ids[0], site, edits) for site in {site for site, _ in receivers}}
                later = {point: heads for point, heads in receivers.items() if point[1] > block}
                edits = {
                    (s, at): copy_rows(got[s][at], same, heads, oracle.units((s, at)))
                    for (s, at), heads in later.items()
                }
            changes[block, head] += margin(oracle, pair, "clean", edits, result["metric"]) - unpatched
    reported = np.array(result["effect"], float) * sum(pair["clean_margin"] for pair in result["pairs"])
    yield "wrong", float((np.isnan(reported) != np.isnan(changes)).any())
    yield "effect", np.nanmax(np.abs(reported - changes)) / len(result["pairs"])
    yield from margin_gaps(oracle, result)


def circuit(oracle: Oracle, result: Json) -> Gaps:
    """Scores' gaps are shares of the largest score. The reported scores choose the circuits: ties are close."""
    graph = Graph(oracle)
    edges = json.loads(Path(result["settings"]["out"], "circuit.json").read_text())["edges"]
    cases = [
        (*(oracle.ids(pair[side]) for side in SIDES), metric_of(oracle, pair, result["metric"]))
        for pair in result["pairs"]
    ]
    expected = torch.stack([graph.scores(*case, result["steps"]) for case in cases]).mean(0)
    reported = graph.matrix({name: edge["score"] for name, edge in edges.items()})
    yield "wrong", float(not len(edges) == result["total_edges"] == graph.is_edge.sum())
    yield "score", ((expected - reported).abs().max() / expected.abs().max()).item()

    kept = graph.matrix({name: edge["in_graph"] for name, edge in edges.items()}) > 0
    listed = graph.matrix({f"{edge['source']}->{edge['destination']}": 1 for edge in result["circuit"]["edges"]}) > 0
    yield "wrong", float(not (kept.equal(listed) and kept.equal(graph.top(reported, result["circuit"]["taken"]))))
    for tested in (result["circuit"], *result["curve"]):
        kept = graph.top(reported, tested["taken"])
        yield "wrong", float(kept.sum() != tested["kept"])
        yield "effect", abs(np.mean([graph.evaluate(*case, kept) for case in cases]) - tested["value"])
        gain = tested["faithfulness"] * (result["clean"] - result["corrupt"])
        yield "summary", abs(result["corrupt"] + gain - tested["value"])
    yield from margin_gaps(oracle, result)
