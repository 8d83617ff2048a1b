"""The audits of the commands that take spans or directions, for audit.py. Definitions: docs/directions.md."""

from __future__ import annotations

import json
from collections.abc import Callable

import numpy as np
import torch
from safetensors import safe_open
from sklearn.linear_model import RidgeClassifier
from torch import Tensor

import draws
from oracle import Edit, Gaps, Json, Oracle, Point, copy_rows

Edits = dict[Point, Edit]


def rows_of(path: str, layer: int) -> Tensor:
    """A file's directions at a layer, [count, width]."""
    with safe_open(path, "pt") as file:
        notes, names = file.metadata() or {}, file.keys()
        if "classes" in notes:
            rows = file.get_tensor("weight")[layer].double()
            return rows - rows.mean(0) if json.loads(notes["classes"]) else rows
        if "B.weight" in names:
            return file.get_tensor("B.weight").T.double()
        return torch.atleast_2d(file.get_tensor("v" if "v" in names else names[0])).double()


def projector(rows: Tensor) -> Tensor:
    return torch.linalg.pinv(rows, rtol=1e-5) @ rows


def projectors(path: str, layer: int, seed: int) -> list[Tensor]:
    """Onto a file's directions at a layer, and onto their random control."""
    own = projector(rows_of(path, layer))
    return [own, projector(draws.normal(seed, "random directions", [layer, 0], round(own.trace().item()), len(own)))]


def interchange(donor: Tensor, places: dict[int, int], onto: Tensor | None) -> Edit:
    """`places` maps the donor's positions to the edited run's. Without a projector, the whole activation is copied."""
    copy = copy_rows(donor, places)
    return copy if onto is None else lambda x: x + (copy(x) - x) @ onto.to(x.dtype)


def removing(onto: Tensor) -> Edit:
    return lambda x: x - x @ onto.to(x.dtype)


def logprob(oracle: Oracle, ids: list[int], answer: list[int], edits: Edits) -> Tensor:
    return oracle.logprobs(ids + answer[:-1], edits, len(answer))[range(len(answer)), answer].sum()


def metric_of(oracle: Oracle, item: Json, metric: str) -> Callable[[list[int], Edits], float]:
    def of(ids: list[int], edits: Edits) -> float:
        sides = [[logprob(oracle, ids, own, edits) for own in item[side]] for side in ("answer_ids", "foil_ids")]
        answer, foil = (torch.stack(side).logsumexp(0) if side else torch.tensor(-torch.inf) for side in sides)
        return (answer.exp() - foil.exp() if metric == "probability" else answer - foil).item()

    return of


def noises(oracle: Oracle, result: Json, item: Json) -> list[Tensor]:
    """For each draw, what is added to the embeddings of the subject's tokens and of those before them."""
    subject, width = item["subject"], oracle.config.hidden_size
    found = []
    for draw in range(result["noise"]["draws"]):
        added = torch.zeros(subject[-1] + 1, width, dtype=oracle.model.dtype)
        noise = draws.normal(result["run"]["seed"], "noise", [item["row"], draw], len(subject), width)
        added[subject] = (result["noise"]["deviation"] * noise).to(added.dtype)
        found.append(added)
    return found


def adding(added: Tensor) -> Edit:
    """Adds a vector at each of the first positions."""
    return lambda x: x + torch.nn.functional.pad(added, (0, 0, 0, x.shape[1] - len(added)))


def noised(edits: Edits, added: Tensor | None) -> Edits:
    """The noise acts first, so that restoring an embedding undoes it."""
    if added is None:
        return edits
    then = edits.get(("resid", 0), lambda x: x)
    return edits | {("resid", 0): lambda x: then(adding(added)(x))}


def patch(oracle: Oracle, result: Json) -> Gaps:
    """In causal tracing, gaps are shares of the clean probability."""
    is_tracing, grids = bool(result["noise"]), [result, *result["others"]]
    by_role = is_tracing and not result["settings"]["positions"]
    if is_tracing:
        embeddings = oracle.model.get_input_embeddings()(torch.arange(oracle.config.vocab_size))
        yield (
            "summary",
            abs(result["settings"]["noise"] * embeddings.std(correction=0).item() - result["noise"]["deviation"]),
        )
    for number, item in enumerate(result["items"]):
        metric = metric_of(oracle, item, result["metric"])
        added = noises(oracle, result, item) if is_tracing else [None]
        clean, corrupt = (
            metric(item["token_ids"], {}),
            np.mean([metric(item["corrupt_ids"], noised({}, own)) for own in added]),
        )
        unit = clean if is_tracing else 1
        yield "score", max(abs(clean - item["clean"]), abs(corrupt - item["corrupt"])) / unit
        restores = result["direction"] == "restore"
        own_ids, donor_ids = (item["corrupt_ids"], item["token_ids"])[:: 1 if restores else -1]
        for grid in grids:
            donors, window = oracle.record(donor_ids, grid["site"]), grid["window"]
            for (layer, span), gain in np.ndenumerate(np.array(grid["gains"][number], float)):
                if np.isnan(gain):
                    continue
                onto = grid["along"] and projectors(result["settings"]["along"], layer, result["run"]["seed"])
                onto = onto[grid["along"] == "random"] if onto else None
                matched = list(zip(item["positions"][span], item["corrupt_positions"][span], strict=True))
                band = range(max(0, layer - window // 2), min(len(donors), layer - (-window // 2)))
                values = []
                for together in [[pair] for pair in matched] if by_role else [matched]:
                    places = dict(pair if restores else pair[::-1] for pair in together)
                    edits = {(grid["site"], at): interchange(donors[at], places, onto) for at in band}
                    values += [metric(own_ids, noised(edits, own)) for own in added]
                yield "score", abs(np.mean(values) - (corrupt if restores else clean) - gain) / unit
    changes = np.array([item["clean"] - item["corrupt"] for item in result["items"]])
    for grid in grids:
        for cell, reported in np.ndenumerate(np.array(grid["pooled"], float)):
            if not np.isnan(reported):
                gains = np.array(grid["gains"], float)[:, *cell]
                yield "summary", abs((np.nanmean(gains) if is_tracing else gains.sum() / changes.sum()) - reported)


def subspace(oracle: Oracle, result: Json) -> Gaps:
    gains = []
    for pair in result["held_out"]:
        answers, foils = ([[token] for token in side] for side in pair["choice_ids"])
        metric = metric_of(oracle, dict(answer_ids=answers, foil_ids=foils), "margin")
        clean, corrupt = pair["token_ids"]
        donors = oracle.record(clean, "resid")
        yield (
            "logprob",
            max(abs(metric(clean, {}) - pair["clean_margin"]), abs(metric(corrupt, {}) - pair["corrupt_margin"])),
        )
        for row, margins in zip(result["layers"], pair["margins"], strict=True):
            layer = row["layer"]
            for onto, reported in zip(
                [*projectors(result["directions"], layer, result["run"]["seed"]), None], margins, strict=True
            ):
                yield (
                    "effect",
                    abs(
                        metric(corrupt, {("resid", layer): interchange(donors[layer], dict(pair["positions"]), onto)})
                        - reported
                    ),
                )
        gains.append(np.array(pair["margins"]) - pair["corrupt_margin"])
    effects = np.sum(gains, 0) / sum(pair["clean_margin"] - pair["corrupt_margin"] for pair in result["held_out"])
    reported = [[row[name]["value"] for name in ("effect", "random", "whole")] for row in result["layers"]]
    yield "summary", np.abs(effects - reported).max()


def edits_of(oracle: Oracle, result: Json, edited: Json, condition: Json) -> list[Edits]:
    """A condition's edits, and its control's. Steering must be along a probe's direction or a bare vector."""
    settings, seed, layer = result["settings"], result["run"]["seed"], condition["layer"] or 0
    if edited["edit"] != "steer":
        layers = [layer] if edited["edit"] == "along" else range(oracle.layers + 1)
        both = projectors(settings.get("along") or settings["remove"], layer, seed)
        return [{("resid", at): removing(onto) for at in layers} for onto in both]
    with safe_open(settings["steer"], "pt") as file:
        classes = json.loads((file.metadata() or {}).get("classes", "null"))
    own = rows_of(settings["steer"], layer)[classes.index(settings["toward"]) if classes else 0]
    random = draws.normal(seed, "random directions", [layer, 0], 1, len(own))[0]

    def steering(direction: Tensor) -> Edit:
        unit = (condition["strength"] * direction / direction.norm()).to(oracle.model.dtype)
        return lambda x: x + unit * (own.norm().item() if classes is None else x.norm(dim=-1, keepdim=True))

    return [{("resid", layer): steering(direction)} for direction in (own, random)]


def causal_relay(
    oracle: Oracle, result: Json, causal: Json, x: np.ndarray, y: np.ndarray, pointers: list[list[int]]
) -> Gaps:
    """For the target `chain` of two. `x` has the streams, [program, layer, level, width], and `y` the classes."""
    train = result["train"]
    for draw, unmoved in enumerate(causal["margins"]):
        index = train + draw
        program = result["programs"][index]
        ids = oracle.ids(program["prompt"])
        other = next(own for own in program["candidates"] if own != program["answer"])
        sides = [[oracle.answer_ids(program["prompt"], " " + own)] for own in (program["answer"], other)]
        margin = metric_of(oracle, dict(answer_ids=sides[0], foil_ids=sides[1]), "margin")
        yield "score", abs(margin(ids, {}) - unmoved)
        for layer, level in np.ndindex(x.shape[1:3]):
            streams, position = x[:train, layer, level], pointers[index][level]
            means = [streams[y[:train] == label].mean(0) for label in (0, 1)]
            penalty = 0.1 * ((streams - streams.mean(0)) ** 2).sum(1).mean()
            weights = RidgeClassifier(alpha=penalty).fit(streams, y[:train]).coef_.ravel()
            target, direction = means[1 - y[index]], means[1] - means[0]
            move = direction * (weights @ (target - x[index, layer, level])) / (weights @ direction)
            departure = streams[draw] - means[y[draw]]
            control = departure * np.linalg.norm(move) / np.linalg.norm(departure)
            for vector, reported in zip((move, control), causal["cells"][level][layer]["margins"][draw], strict=True):
                added = torch.zeros(position + 1, len(vector), dtype=oracle.model.dtype)
                added[position] = torch.tensor(vector)
                yield "score", abs(margin(ids, {("resid", layer): adding(added)}) - reported)
