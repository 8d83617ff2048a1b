"""Time `circuit`, `paths` and head patching on GPT-2 beside PyTorch, and print the table of docs/performance.md.

    pip install transformer-lens      for the cases `heads` and `fact`
    python benches/circuits.py [CASE ...]

chainprobe's time is its whole process. A baseline's leaves out Python's start and the model's loading. The last column
is the largest gap between the two sides' results, which shows that they did the same work.
"""

from __future__ import annotations

import argparse
import json
import random
import shlex
import tempfile
import time
import tomllib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from baseline import Json, batches
from compare import HERE, output, timed
from stream_copies import Graph

MODEL = "openai-community/gpt2"
NOUNS = "war reign voyage siege trial feud truce famine treaty dynasty rivalry journey plague project decline".split()
FACT = {"clean": "The capital of France is", "corrupt": "The capital of Italy is", "answer": "Paris", "foil": "Rome"}
Baseline = Callable[[], float]
"""Does the work, and gives its largest gap from chainprobe's result."""


def year_pairs(count: int) -> list[Json]:
    """Prompts of Hanna et al.'s greater-than task, with years that are two tokens of two digits."""
    tokenizer, draw = AutoTokenizer.from_pretrained(MODEL), random.Random(0)
    years = [year for year in range(1102, 1799) if 1 < year % 100 < 99]
    years = [year for year in years if tokenizer.tokenize(f" {year}")[1:] == [f"{year % 100:02}"]]
    endings = [f"{ending:02}" for ending in range(100)]

    def pair(noun: str, century: int, ending: int) -> Json:
        clean, corrupt = (f"The {noun} lasted from the year {century}{e:02} to the year {century}" for e in (ending, 1))
        return {"clean": clean, "corrupt": corrupt, "answers": endings[ending + 1 :], "foils": endings[: ending + 1]}

    return [pair(draw.choice(NOUNS), *divmod(draw.choice(years), 100)) for _ in range(count)]


def circuit(result: Json) -> Baseline:
    graph = Graph(MODEL)

    is_of_years = result["settings"]["metric"] == "probability"

    def metric(signs: Tensor, logits: Tensor) -> Tensor:
        return ((logits.softmax(-1) if is_of_years else logits) * signs).sum(-1)

    cases = []
    for pairs in batches(result["pairs"], 10 if is_of_years else 12):
        signs = torch.zeros(len(pairs), graph.model.config.vocab_size)
        for row, pair in zip(signs, pairs, strict=True):
            for field, sign in (("answer", 1), ("foil", -1)):
                row[[graph.tokenizer.encode(answer)[0] for answer in pair[field].split("|")]] = sign
        clean, corrupt = (graph.embed([pair[side] for pair in pairs], bos=is_of_years) for side in ("clean", "corrupt"))
        cases.append((clean, corrupt, partial(metric, signs)))

    def work() -> float:
        with torch.no_grad():
            for *sides, of_logits in cases:
                for side in sides:
                    of_logits(graph.model(inputs_embeds=side, logits_to_keep=1).logits[:, -1])
        scores = torch.stack([graph.scores(*case, result["steps"]) for case in cases]).sum(0)
        gaps = []
        for tested in result["curve"] or [result["circuit"]]:
            kept = graph.top(scores, tested["taken"])
            gaps.append(torch.cat([graph.evaluate(*case, kept) for case in cases]).mean() - tested["value"])
        for edge in result["circuit"]["edges"]:
            score = scores[graph.sources.index(edge["source"]), graph.destinations.index(edge["destination"])]
            gaps.append(score / len(result["pairs"]) - edge["score"])
        return float(torch.stack(gaps).abs().max())

    return work


def tokenized(result: Json) -> tuple[dict[str, Tensor], Callable[[Tensor], Tensor]]:
    """The prompts, which must have one length, and the mean margin of the last token's logits."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    fields = ("clean", "corrupt", "answer", "foil")
    ids = {field: torch.tensor(tokenizer([pair[field] for pair in result["pairs"]]).input_ids) for field in fields}
    return ids, lambda logits: (logits.gather(1, ids["answer"]) - logits.gather(1, ids["foil"])).mean()


def paths(result: Json) -> Baseline:
    """Wang et al.'s four passes, with all the pairs in a batch. The first two are made once, for all the senders."""
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval().requires_grad_(False)
    blocks, heads = model.transformer.h, model.config.n_head
    ids, margin = tokenized(result)

    def run(side: str, given: dict[Any, Tensor], received: dict[Any, Tensor]) -> tuple[Tensor, dict[Any, Tensor]]:
        """Heads' outputs are taken from `given`, and the receivers' inputs from `received`. It keeps both kinds."""
        seen = {}

        def at_outputs(block: int, _: object, args: tuple[Tensor]) -> Tensor:
            seen["z", block] = args[0]
            return given.get(("z", block), args[0])

        def at_inputs(block: int, _: object, __: object, qkv: Tensor) -> None:
            seen["qkv", block] = qkv.unflatten(2, (3, heads, -1))
            for own in result["receivers"] if received else []:
                place = (slice(None), slice(None), "qkv".index(own["input"]), own["head"])
                if own["block"] == block:
                    seen["qkv", block][place] = received["qkv", block][place]

        hooks = []
        for index, block in enumerate(blocks):
            hooks.append(block.attn.c_proj.register_forward_pre_hook(partial(at_outputs, index)))
            hooks.append(block.attn.c_attn.register_forward_hook(partial(at_inputs, index)))
        value = margin(model(ids[side], use_cache=False, logits_to_keep=1).logits[:, -1])
        for hook in hooks:
            hook.remove()
        return value, seen

    def work() -> float:
        unpatched, clean = run("clean", {}, {})
        corrupt = run("corrupt", {}, {})[1]
        gaps = []
        for block, effects in enumerate(result["effect"]):
            for head, effect in enumerate(effect for effect in effects if effect is not None):
                sent = clean["z", block].unflatten(2, (heads, -1)).clone()
                sent[:, :, head] = corrupt["z", block].unflatten(2, (heads, -1))[:, :, head]
                value, direct = run("clean", clean | {("z", block): sent.flatten(2)}, {})
                if result["receivers"]:
                    value = run("clean", {}, direct)[0]
                gaps.append(abs(float(value / unpatched) - 1 - effect))
        return float(max(gaps))

    return work


def heads(result: Json) -> Baseline:
    """TransformerLens's own function for patching each head."""
    from transformer_lens import TransformerBridge, patching

    model = TransformerBridge.boot_transformers(MODEL, device="cpu")
    model.enable_compatibility_mode(disable_warnings=True)
    model.requires_grad_(False)
    ids, margin = tokenized(result)

    def work() -> float:
        logits, cache = model.run_with_cache(ids["clean"])
        clean, corrupt = margin(logits[:, -1]), margin(model(ids["corrupt"])[:, -1])
        effects = patching.get_act_patch_attn_head_out_all_pos(
            model, ids["corrupt"], cache, lambda logits: (margin(logits[:, -1]) - corrupt) / (clean - corrupt)
        )
        return float((effects - torch.tensor(result["pooled"])).abs().max())

    return work


YEARS = "--pairs years.jsonl --bos always --answer-space never --metric probability --no-curve"
CASES: dict[str, tuple[str, Callable[[Json], Baseline]]] = {
    "circuit": (f"circuit {YEARS}", circuit),
    "eap": (f"circuit {YEARS} --steps 0", circuit),
    "names": ("circuit --pairs twelve.jsonl --no-curve --edges 1000", circuit),
    "names-curve": ("circuit --pairs twelve.jsonl", circuit),
    "to-logits": ("paths --pairs names.jsonl", paths),
    "to-heads": ("paths --pairs names.jsonl --to 9.9.q,9.6.q,10.0.q", paths),
    "heads": ("patch --pairs swaps.jsonl --site head", heads),
    "fact": ("patch --pairs fact.jsonl --site head", heads),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--runs", type=int, default=1, help="the two sides take turns, and the medians count")
    parser.add_argument("--binary", type=Path, default=HERE.parent / "target" / "release" / "chainprobe")
    arguments = parser.parse_args()
    binary = str(arguments.binary.resolve())
    logging.disable_progress_bar()
    names = (HERE.parent / "tests/fixtures/inputs/indirect-objects.jsonl").read_text().splitlines()
    files = {
        "years": year_pairs(200),
        "names": map(json.loads, names),
        "twelve": map(json.loads, names[:12]),
        "swaps": tomllib.loads((HERE.parent / "probes/ioi.toml").read_text())["step"][0]["pairs"],
        "fact": [FACT],
    }
    print("| Command | chainprobe | Baseline | Ratio | Gap |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, pairs in files.items():
            Path(folder, f"{name}.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
        output([binary, "lens", "--model", MODEL, "--prompt", "warm"], folder)
        for name in arguments.cases or CASES:
            command, prepare = CASES[name]
            times = []
            for _ in range(arguments.runs):
                own, result = timed([binary, *shlex.split(command), "--model", MODEL], folder)
                work = prepare(json.loads(result))
                start = time.perf_counter()
                gap = work()
                times.append((own, time.perf_counter() - start))
            own, baseline = (median(side) for side in zip(*times, strict=True))
            print(f"| `{command}` | {own:.1f} s | {baseline:.1f} s | {baseline / own:.1f} | {gap:.0e} |", flush=True)


if __name__ == "__main__":
    main()
