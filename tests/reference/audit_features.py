"""The audits of corpora, dictionaries and the Jacobian lens, for audit.py. Definitions: docs/features.md.

A dictionary here is SAELens's standard kind. `peers.py` checks the other kinds and formats against their own libraries.
"""

from __future__ import annotations

import csv
import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from audit_pairs import parts_of
from audit_spans import Edits, rows_of
from oracle import Edit, Gaps, Json, Oracle, keeping, silence


def write_dictionary(folder: Path, width: int, layer: int) -> None:
    """Each of some orthogonal directions and its opposite, perturbed so that the fit is not exact."""
    random = torch.Generator().manual_seed(0)
    basis = torch.linalg.qr(torch.randn(width, width, generator=random)).Q
    decoder = torch.cat([basis, -basis]) + 0.1 * torch.randn(2 * width, width, generator=random) / width**0.5
    weights = dict(W_enc=torch.cat([basis, -basis]).T.contiguous(), W_dec=decoder)
    weights |= dict(b_enc=torch.full([2 * width], -0.01), b_dec=0.01 * torch.randn(width, generator=random))
    folder.mkdir()
    save_file(weights, folder / "sae_weights.safetensors")
    (folder / "cfg.json").write_text(json.dumps(dict(hook_name=f"blocks.{layer}.hook_resid_pre", prepend_bos=False)))


class Dictionary:
    def __init__(self, oracle: Oracle, result: Json) -> None:
        weights = load_file(Path(result["settings"]["dictionary"], "sae_weights.safetensors"))
        self.weights = {name: tensor.to(oracle.model.dtype) for name, tensor in weights.items()}
        self.layer = int(result["dictionary"]["site"].split(".")[1])
        self.is_centred = result["dictionary"]["is_centred"]
        self.point = ("resid", self.layer)

    def mean(self, x: Tensor) -> Tensor:
        return x.mean(-1, keepdim=True) * self.is_centred

    def encode(self, x: Tensor) -> Tensor:
        return ((x - self.mean(x) - self.weights["b_dec"]) @ self.weights["W_enc"] + self.weights["b_enc"]).relu()

    def reconstruct(self, x: Tensor) -> Tensor:
        return self.encode(x) @ self.weights["W_dec"] + self.weights["b_dec"] + self.mean(x)

    def setting(self, features: list[int], values: Tensor | float) -> Edit:
        return after_first(lambda x: x + (values - self.encode(x)[..., features]) @ self.weights["W_dec"][features])

    def edits(self, features: list[int], strength: float | None) -> Edits:
        if strength is None:
            return {self.point: self.setting(features, 0.0)}
        return {self.point: lambda x: x + strength * self.weights["W_dec"][features].sum(0)}


def after_first(edit: Edit) -> Edit:
    """In generation with a cache, a single token is never the first."""
    return lambda x: torch.cat([x[:, :1], edit(x)[:, 1:]], 1) if x.shape[1] > 1 else edit(x)


def token_logprobs(oracle: Oracle, ids: list[int], edits: Edits) -> Tensor:
    return oracle.logprobs(ids, edits, len(ids))[range(len(ids) - 1), ids[1:]]


def fit(oracle: Oracle, result: Json) -> Gaps:
    dictionary, reported = Dictionary(oracle, result), result["dictionary"]
    x = torch.cat([oracle.record(ids, "resid")[dictionary.layer][1:] for ids in reported["passages"]])
    explained = 1 - (x - dictionary.reconstruct(x)).square().sum() / (x - x.mean(0)).square().sum()
    yield "score", abs(explained.item() - reported["variance_explained"])
    yield "score", abs((dictionary.encode(x) > 0).sum(1).double().mean().item() / reported["l0"] - 1)
    for edit, loss in zip((torch.clone, dictionary.reconstruct, torch.zeros_like), reported["losses"], strict=True):
        edits = {dictionary.point: after_first(edit)}
        yield (
            "logprob",
            abs(loss + torch.cat([token_logprobs(oracle, ids, edits) for ids in reported["passages"]]).mean().item()),
        )


def corpus(oracle: Oracle, result: Json) -> list[list[int]]:
    lines = [line for line in Path(result["settings"]["text"]).read_text().split("\n") if line.strip()]
    return [oracle.ids(line)[: result["settings"]["tokens"]] for line in lines]


def score(oracle: Oracle, result: Json) -> Gaps:
    edit = result["edit"]
    edits = {point: silence(chosen, oracle.units(point)) for point, chosen in parts_of(edit).items()}
    if edit["features"]:
        edits |= Dictionary(oracle, result).edits(edit["features"], None)
    pairs = result.get("pairs", [])
    start = [] if oracle.start() or not pairs else result["passages"][0]["token_ids"][:1]
    passages = [start + oracle.ids(text) for pair in pairs for text in pair["texts"]] or corpus(oracle, result)
    for side, own_edits, scores in ((oracle, edits, result), (oracle.frozen(), {}, result.get("frozen")))[
        : 1 + ("frozen" in result)
    ]:
        yield "wrong", float([passage["token_ids"] for passage in scores["passages"]] != passages)
        expected = [token_logprobs(side, ids, own_edits) for ids in passages]
        for own, passage in zip(expected, scores["passages"], strict=True):
            yield "logprob", (own - torch.tensor(passage["logprobs"][1:])).abs().max().item()
        yield "logprob", abs(torch.cat(expected).mean().item() + scores["loss"])
        for index, pair in enumerate(scores.get("pairs", [])):
            yield "logprob", abs((expected[2 * index].sum() - expected[2 * index + 1].sum()).item() - pair["change"])


def activations(oracle: Oracle, result: Json, ids: list[int], layer: int, unit: int) -> Tensor:
    settings = result["settings"]
    if settings["neurons"]:
        return oracle.record(ids, "neuron")[layer][:, unit]
    stream = oracle.record(ids, "resid")[layer]
    if settings["dictionary"]:
        return Dictionary(oracle, result).encode(stream)[:, unit]
    direction = rows_of(settings["along"], layer)[unit].to(stream.dtype)
    return stream @ direction / direction.norm()


def scan(oracle: Oracle, result: Json) -> Gaps:
    passages = corpus(oracle, result)
    for unit in result["units"]:
        values = [activations(oracle, result, ids, unit["layer"], unit["unit"])[1:] for ids in passages]
        scale = torch.cat(values).abs().max().item() or 1
        yield "probe", abs((torch.cat(values) > 0).double().mean().item() - unit["frequency"])
        peaks = sorted((own[own != 0].max().item() for own in values if own.any()), reverse=True)
        for peak, top in zip(peaks[: result["settings"]["top"]], unit["top"], strict=True):
            for expected in (peak, values[top["passage"]][top["position"] - 1].item()):
                yield "activation", abs(expected - top["activation"]) / scale
        # With a post-norm or a centring final norm, the direct path is more than this product.
        if result["settings"]["dictionary"] and oracle.config.model_type == "qwen3":
            written = Dictionary(oracle, result).weights["W_dec"][unit["unit"]]
            raised = oracle.tokenizer.decode([oracle.unembed(1e3 * written).argmax().item()], False)
            yield "wrong", float("\ufffd" not in raised and raised != unit["promoted"]["raised"][0])


def record(oracle: Oracle, result: Json) -> Gaps:
    """Of some neurons or features, on a corpus."""
    folder, passages = Path(result["settings"]["out"]), corpus(oracle, result)
    with (folder / "tokens.csv").open(newline="") as file:
        places = [(int(row["prompt"]), int(row["position"])) for row in csv.DictReader(file)]
    yield "wrong", float(places != [(index, at) for index, ids in enumerate(passages) for at in range(len(ids))])
    for tensor in result["tensors"]:
        saved = load_file(folder / "activations.safetensors")[tensor["name"]]
        for column, unit in zip(saved.T, tensor["units"], strict=True):
            expected = torch.cat([activations(oracle, result, ids, tensor["layer"], unit) for ids in passages])
            yield "activation", ((expected - column).abs().max() / saved.abs().max()).item()


def patch(oracle: Oracle, result: Json) -> Gaps:
    """On even pairs, with answers of one token."""
    dictionary, is_restoring = Dictionary(oracle, result), result["direction"] == "restore"
    total = sum(pair["clean_margin"] - pair["corrupt_margin"] for pair in result["pairs"])
    every = [own["feature"] for own in result["features"]]
    effects: dict[object, float] = {}
    for pair in result["pairs"]:
        own, donor = (oracle.ids(pair[side]) for side in ("corrupt", "clean")[:: 1 if is_restoring else -1])
        sides = [
            [oracle.answer_ids(pair["clean"], word)[0] for word in pair[side].split("|")] for side in ("answer", "foil")
        ]

        def margin(edit: Edit, own: list[int] = own, sides: list[list[int]] = sides) -> Tensor:
            logprobs = oracle.logprobs(own, {dictionary.point: edit})[0]
            return logprobs[sides[0]].logsumexp(0) - logprobs[sides[1]].logsumexp(0)

        stream = oracle.record(donor, "resid")[dictionary.layer]
        wanted, present = dictionary.encode(stream), dictionary.encode(oracle.record(own, "resid")[dictionary.layer])
        patches = {feature: dictionary.setting([feature], wanted[:, [feature]]) for feature in every}
        patches["together"] = dictionary.setting(every, wanted[:, every])
        patches["whole"] = after_first(lambda _, stream=stream: stream[None])
        nudge = torch.zeros_like(stream, requires_grad=True)
        unpatched = margin(nudge.add)
        slopes = torch.autograd.grad(unpatched, nudge)[0] @ dictionary.weights["W_dec"].T
        gains = {("estimate", feature): ((wanted - present) * slopes)[1:, feature].sum() for feature in every}
        gains |= {name: margin(edit) - unpatched for name, edit in patches.items()}
        effects = {name: effects.get(name, 0) + gain.item() / total for name, gain in gains.items()}
    for name in ("together", "whole"):
        yield "effect", abs(effects[name] - result[name]["value"]) * abs(total)
    for own in result["features"]:
        if own["exact"]:
            yield "effect", abs(effects[own["feature"]] - own["exact"]["value"]) * abs(total)
        if own["estimate"] is not None:
            yield "effect", abs(effects["estimate", own["feature"]] - own["estimate"]) * abs(total)


def edits_of(oracle: Oracle, result: Json, edited: Json, condition: Json) -> list[Edits]:
    """A condition's edits, and for zeroed features its first control's."""
    sets = [edited["features"], *edited.get("zeroed", {}).get("controls", [])[:1]]
    return [Dictionary(oracle, result).edits(features, condition["strength"]) for features in sets]


def jacobians(oracle: Oracle, ids: list[int], skip: int) -> Tensor:
    """One passage's, [layer, row, column], from a backward pass for each row."""
    streams: list[Tensor] = []
    edits = {("resid", layer): keeping(streams) for layer in range(oracle.layers + 1)}
    edits["resid", 0] = lambda x: keeping(streams)(x.requires_grad_())
    oracle.logprobs(ids, edits)
    totals = streams[-1][0, skip:-1].sum(0)
    rows = [
        torch.stack(torch.autograd.grad(total, streams, retain_graph=True))[:, 0, skip:-1].mean(1) for total in totals
    ]
    return torch.stack(rows, 1)


def jacobian(oracle: Oracle, result: Json) -> Gaps:
    each = torch.stack([jacobians(oracle, ids, result["settings"]["skip"]) for ids in result["passages"]])
    mean = each.mean(0)
    for expected, found in zip(mean, load_file(result["lens"])["J"], strict=True):
        yield "activation", ((expected - found).norm() / expected.norm()).item()
    errors = (each.var(0).sum((1, 2)) / len(each)).sqrt() / mean.norm(dim=(1, 2))
    yield "score", np.abs(errors.numpy() - [layer["relative_error"] for layer in result["layers"]]).max()


def through_lens(oracle: Oracle, result: Json, prompt: str) -> list[Tensor]:
    """The residual stream at each layer, times its J if the result has a Jacobian lens."""
    streams = oracle.record(prompt, "resid")
    if not (path := result["settings"].get("jacobian")):
        return streams
    return [stream @ own.to(stream.dtype).T for stream, own in zip(streams, load_file(path)["J"], strict=True)]


def directions(oracle: Oracle, result: Json) -> Gaps:
    row = oracle.model.lm_head.weight[result["tracked"]["id"]].float()
    expected = row @ load_file(result["settings"]["jacobian"])["J"]
    yield "activation", ((load_file(result["directions"])["weight"][:, 0] - expected).norm() / expected.norm()).item()


def relay_lenses(oracle: Oracle, result: Json, pointers: list[list[int]]) -> Gaps:
    """`pointers` has each program's positions at levels 2 and up. One near tie may go the other way."""
    rights = []
    for program, positions in list(zip(result["programs"], pointers, strict=True))[result["train"] :]:
        other = next(own for own in program["candidates"] if own != program["answer"])
        first, second = (oracle.answer_ids(program["prompt"], " " + own)[0] for own in (program["answer"], other))
        both = [through_lens(oracle, result, program["prompt"]), oracle.record(program["prompt"], "resid")]
        logprobs = oracle.unembed(torch.stack([torch.stack(streams) for streams in both])[:, :, [*positions, -1]])
        rights += [logprobs[..., first] > logprobs[..., second]] * (first != second)
    reported = [[line[lens] for line in result["lenses"]["lines"]] for lens in ("jacobian", "logit")]
    gaps = (torch.stack(rights).double().mean(0).mT - torch.tensor(reported)).abs() * len(rights)
    yield "wrong", float(gaps.sum() > 1.01)
