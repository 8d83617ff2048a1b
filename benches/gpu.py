"""Time chainprobe on a GPU at the shape of Qwen3-8B, beside transformers on the same card.

    python benches/gpu.py                                   every case
    python benches/gpu.py recipe --profile kernel_times.so  one case, with its time by kernel

It writes random weights (16 GB) unless --model has a checkpoint. chainprobe's time is its whole process less that of a
one-token run, which is the cost of loading. The baseline's is its computation alone, at the best batch size that fits,
and the better of two runs.
Exits 1 if a case misses its target.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoTokenizer

from baseline import Baseline, Json

ROOT = Path(__file__).resolve().parents[1]
RANDOM_WEIGHTS = Path(tempfile.gettempdir(), "qwen3-8b-shape")
STEPS = 20
TRAIN = f"train --layer 14 --steps {STEPS} --no-eval"


@dataclass(frozen=True)
class Case:
    command: str
    # The baseline has no KL penalty.
    has_baseline: bool = True
    least_ratio: float = 0.0
    most_seconds: float = float("inf")


# The targets are for an H100.
CASES = {
    "reach": Case("reach", least_ratio=1.5),
    "deep": Case("reach --chains 2 --depths 16,24 --n 150"),
    "trace": Case("trace --change pointer --depth 3 --level 2 --keep all --n 4", least_ratio=5),
    "cutoff": Case("cutoff --keep all --n 24"),
    "relay": Case("relay --depth 16", least_ratio=1.5),
    "train": Case(f"{TRAIN} --kl 0 --programs programs.jsonl --in-order", least_ratio=1.8),
    "recipe": Case(f"{TRAIN} --text text.txt", has_baseline=False, most_seconds=0.17 * STEPS),
    "2000-tokens": Case("reach --programs 2000.jsonl", least_ratio=1),
    "8000-tokens": Case("reach --programs 8000.jsonl", least_ratio=1),
    "generate": Case("generate --data prompts.jsonl --tokens 64", least_ratio=1.5),
}


def run(command: list[str], profile: Path | None = None) -> tuple[float, Json]:
    environment = os.environ | ({"CUDA_INJECTION64_PATH": str(profile)} if profile else {})
    start = time.perf_counter()
    done = subprocess.run([*command, "--json", "--force", "--quiet"], stdout=subprocess.PIPE, env=environment)
    seconds = time.perf_counter() - start
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed")
    return seconds, json.loads(done.stdout)


def write_random_weights(folder: Path, tokenizer: Path | None) -> None:
    """Writes a checkpoint of Qwen3-8B's shape, unless the folder has one."""
    if not (folder / "tokenizer.json").exists():
        given = ["--tokenizer", str(tokenizer)] if tokenizer else []
        subprocess.run([sys.executable, ROOT / "tests/reference/checkpoint.py", "qwen3-8b", folder, *given], check=True)


def write_inputs(binary: str, model: str) -> None:
    programs = subprocess.check_output([binary, "programs", "--model", model, "--max-depth", "20", "--n", "320"])
    Path("programs.jsonl").write_bytes(programs)
    passages = (f"In {1700 + i} the river rose, and the mill moved. " * 16 + "\n" for i in range(200))
    Path("text.txt").write_text("".join(passages))

    def write(name: str, rows: Iterable[Json]) -> None:
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    # Each long prompt begins with its own number, so that next to nothing is shared.
    tokenizer = AutoTokenizer.from_pretrained(model)
    filler = tokenizer.encode(" the river rose, and the mill moved." * 2000, add_special_tokens=False)
    for tokens in (2000, 8000):
        prompts = (f"{index:02}{tokenizer.decode(filler[:tokens])} Then the" for index in range(64_000 // tokens))
        write(f"{tokens}.jsonl", ({"prompt": prompt, "answer": "river", "foil": "mill"} for prompt in prompts))
    write("prompts.jsonl", ({"prompt": f"{index}. In {1700 + index} the river rose, and"} for index in range(256)))


def misses(binary: str, model: str, device: str, names: list[str], profile: Path | None) -> list[str]:
    """Prints the table, and returns the cases that miss their targets."""
    flags = ["--model", model, "--device", device]
    baseline = None if profile else Baseline(model, device)
    if baseline:
        baseline.warm_up()
    loading = min(run([binary, "lens", *flags, "--prompt", "a"])[0] for _ in range(2))
    print(
        f"Loading takes {loading:.2f} s.\n\n| Case | Precision | chainprobe | Baseline | Ratio |\n|---|---|---|---|---|"
    )
    missed = []
    for name in names:
        case = CASES[name]
        seconds, result = run([binary, *case.command.split(), *flags], profile)
        own = seconds - loading
        holds = own <= case.most_seconds
        comparison = "|"
        if baseline and case.has_baseline:
            _, theirs, size = baseline.timed(result, runs=2)
            torch.cuda.empty_cache()
            holds &= theirs >= case.least_ratio * own
            comparison = f"{theirs:.2f} s, in batches of {size} | {theirs / own:.2f}"
        print(f"| `{name}` | {result['run']['dtype']} | {own:.2f} s | {comparison} |", flush=True)
        if not holds:
            missed.append(name)
    return missed


def main() -> None:
    def path(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--binary", type=path, default=ROOT / "target" / "release" / "chainprobe")
    parser.add_argument("--model", type=path, default=RANDOM_WEIGHTS)
    parser.add_argument("--tokenizer", type=path, help="a tokenizer.json for the random weights (default: SmolLM2's)")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--profile", type=path, help="kernel_times.cpp as a library; no baseline is run")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"there is no case {', '.join(unknown)}")
    binary, model = str(arguments.binary), str(arguments.model)
    write_random_weights(arguments.model, arguments.tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_inputs(binary, model)
        missed = misses(binary, model, arguments.device, arguments.cases or list(CASES), arguments.profile)
    sys.exit(f"Short of the target: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
