"""Time a training step of the lab's smallest model on `haystack`, beside the same step in PyTorch.

    python benches/lab.py
    python benches/lab.py --beside OTHER  in turns with another build of chainprobe too

PyTorch gets the same samples, already tokenised and left-padded, and computes logits at the last position alone.
chainprobe's time is its whole process, with drawing the samples, over the number of steps.
"""

from __future__ import annotations

import argparse
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BINARY = str(Path(__file__).resolve().parents[1] / "target" / "release" / "chainprobe")
STEPS, BATCH = 50, 1000


def pytorch_step(folder: str, samples: list[str]) -> float:
    model = AutoModelForCausalLM.from_pretrained(folder).train()
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left", pad_token="UNK")
    batches = [
        tokenizer(samples[i : i + BATCH], padding=True, return_tensors="pt") for i in range(0, len(samples), BATCH)
    ]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=1e-3)
    times = []
    for batch in batches:
        start = time.perf_counter()
        ids, mask = batch.input_ids[:, :-1], batch.attention_mask[:, :-1]
        positions = (mask.cumsum(-1) - 1).clamp(min=0)
        logits = model(ids, attention_mask=mask, position_ids=positions, use_cache=False, logits_to_keep=1).logits
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits[:, -1], batch.input_ids[:, -1]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        times.append(time.perf_counter() - start)
    return sum(times[1:]) / len(times[1:])


def own_step(binary: str, folder: str) -> float:
    flags = ["--steps", str(STEPS), "--batch", str(BATCH), "--test-every", str(STEPS), "--quiet", "--force"]
    start = time.perf_counter()
    subprocess.run([binary, "lab", "train", "haystack", *flags, "--out", folder], check=True, capture_output=True)
    return (time.perf_counter() - start) / STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--beside", metavar="OTHER")
    parser.add_argument("--runs", type=int, default=1, help="gives the median")
    arguments = parser.parse_args()
    binaries = [BINARY, arguments.beside] if arguments.beside else [BINARY]
    with tempfile.TemporaryDirectory() as folder:
        runs = [[own_step(binary, folder) for binary in binaries] for _ in range(arguments.runs)]
        own, *others = (median(times) for times in zip(*runs, strict=True))
        samples = subprocess.check_output([BINARY, "lab", "data", "haystack", "--n", str(STEPS * BATCH)], text=True)
        baseline = pytorch_step(folder, samples.splitlines())
    for other in others:
        print(f"the other build {1000 * other:.0f} ms a step")
    print(
        f"chainprobe {1000 * own:.0f} ms, PyTorch {1000 * baseline:.0f} ms a step: {baseline / own:.2f} times as fast"
    )


if __name__ == "__main__":
    main()
