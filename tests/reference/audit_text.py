"""The audits of `generate` and `answer`, for audit.py. The text is that of transformers' own `generate`."""

from __future__ import annotations

import json
import re
import string
from collections import Counter

import numpy as np
import torch
from safetensors import safe_open

from audit_features import Dictionary
from audit_spans import projectors, removing
from oracle import Adapter, Edit, Gaps, Json, Oracle, Point


def steering(oracle: Oracle, result: Json) -> dict[Point, Edit]:
    if "dictionary" in result:
        steered = result.get("steered", {})
        return Dictionary(oracle, result).edits(
            steered.get("features") or result["zeroed_features"], steered.get("strength")
        )
    if "removed" in result:
        onto = projectors(result["settings"]["remove"], result["removed"]["layer"] or 0, 0)[0]
        return {("resid", layer): removing(onto) for layer in range(oracle.layers + 1)}
    if "steered" not in result:
        return {}
    steered, path = result["steered"], result["settings"]["steer"]
    with safe_open(path, "pt") as file:
        if "classes" in file.metadata():
            weight = file.get_tensor("weight")[steered["layers"][0]]
            toward = json.loads(file.metadata()["classes"]).index(steered["toward"])
            direction = weight[toward] - weight.mean(0)
            v, s = direction / direction.square().mean().sqrt(), torch.ones(1)
        else:
            v, s = file.get_tensor("v"), file.get_tensor("s")
    edit = Adapter(0, {"v": steered["strength"] * v, "s": 1 + steered["strength"] * (s - 1)}, "vector")
    return {("resid", layer): edit for layer in steered["layers"]}


def shortfalls(oracle: Oracle, prompt: list[int], written: list[int], edits: dict[Point, Edit]) -> Gaps:
    """How far each written token lies under the likeliest, given those before it.

    In bf16 a near tie may fall the other way, and the texts then part for good. So this is what is compared there.
    """
    rows = oracle.logprobs([*prompt, *written[:-1]], edits, last=len(written))
    for row, token in zip(rows, written, strict=True):
        yield "logprob", (row.max() - row[token]).item()


def generate(oracle: Oracle, result: Json) -> Gaps:
    """Needs a temperature of 0. A conversation may end at the end of its turn, before transformers would stop."""
    sides = [(oracle, steering(oracle, result), result["outputs"]), (oracle.frozen(), {}, result.get("frozen", []))]
    for side, edits, outputs in sides:
        for output in outputs:
            prompt, written = side.ids(output["prompt"]), output["token_ids"]
            if result["run"]["dtype"] == "bf16":
                yield from shortfalls(side, prompt, written, edits)
                yield "wrong", float(not output["ended"] and len(written) != result["settings"]["tokens"])
                continue
            expected = side.generate(prompt, result["settings"]["tokens"], edits)
            if oracle.prompting.chat and output["ended"]:
                expected = expected[: len(written)]
            yield "text", float(expected != written)


def words(text: str) -> list[str]:
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"(?<!\S)(a|an|the)(?!\S)", " ", bare).split()


def f1(text: str, answer: str) -> float:
    found, wanted = Counter(words(text)), Counter(words(answer))
    if not (shared := (found & wanted).total()):
        return float(found == wanted)
    precision, recall = shared / found.total(), shared / wanted.total()
    return 2 * precision * recall / (precision + recall)


def answer(oracle: Oracle, result: Json) -> Gaps:
    """The scores are recomputed only under SQuAD's rule."""
    sides = [(oracle, result), *([(oracle.frozen(), result["frozen"])] if "frozen" in result else [])]
    for side, own in sides:
        for item in own["items"]:
            prompt = item["prompt"] if oracle.prompting.chat else item["prompt"].removesuffix(" ")
            ids, written = side.ids_before(prompt, "a" * side.framed(prompt).endswith("\n")), item["token_ids"]
            if result["run"]["dtype"] == "bf16":
                yield from shortfalls(side, ids, written, {})
            else:
                written = side.generate(ids, result.get("tokens", 16), {})
                yield "text", float(written[: len(item["token_ids"])] != item["token_ids"])
            if result.get("matching", "squad") != "squad":
                continue
            text = side.tokenizer.decode(written).split("\n")[0]
            yield "wrong", float(any(words(text) == words(one) for one in item["answers"]) != item["exact_match"])
            yield "summary", abs(max(f1(text, one) for one in item["answers"]) - item["f1"])
        for name in ("exact_match", "f1"):
            yield "summary", abs(np.mean([item[name] for item in own["items"]]) - own["overall"][name]["value"])
    for name in ("exact_match", "f1") if "gain" in result else ():
        after, before = (own["overall"][name]["value"] for _, own in sides)
        yield "summary", abs(after - before - result["gain"]["overall"][name]["value"])
