"""Time chainprobe beside the same work in transformers, and print the table of docs/performance.md.

    python benches/compare.py                 every case in f32, once
    python benches/compare.py reach-bf16      both sides in bf16, which is for a processor with AVX512-BF16
    python benches/compare.py reach --runs 3  the median of three
    python benches/compare.py --beside OTHER  in turns with another build of chainprobe, in place of transformers

chainprobe's time is its whole process. The baseline's leaves out Python's start and the model's loading. The two take
turns, so run this on a machine that is doing nothing else.
"""

from __future__ import annotations

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from random import Random
from statistics import median

HERE = Path(__file__).resolve().parent
CHECKPOINT = HERE.parent / "tests" / "reference" / "checkpoint.py"
RANDOM_WEIGHTS = ("experts", "hybrid")
CASES = {
    "reach": "reach --model smollm2-360m --n 16",
    "reach-bf16": "reach --model smollm2-360m --n 16 --dtype bf16",
    "pythia": "reach --model pythia-160m --n 50",
    "experts": "reach --model experts --n 50",
    "trace": "trace --model smollm2-135m --change pointer --depth 3 --level 2 --keep all --n 2",
    "cutoff": "cutoff --model smollm2-135m --keep all --n 6",
    "scan": "ablate --model smollm2-135m --edges parent --scan 4 --depths 3 --n 16",
    "relay": "relay --model smollm2-135m --n 200",
    "train": "train --model smollm2-135m --layer 10 --steps 4 --kl 0 --no-eval --programs programs.jsonl --in-order",
    "train-bf16": "train --model smollm2-135m --layer 10 --steps 4 --kl 0 --no-eval --programs programs.jsonl"
    " --in-order --dtype bf16",
    "lora": "train --model smollm2-135m --kind lora --layer 10 --steps 4 --kl 0 --no-eval --programs programs.jsonl"
    " --in-order",
    "generate": "generate --model smollm2-135m --data prompts.csv --tokens 64",
    "tracing": "patch --model smollm2-135m --programs facts.jsonl --noise 3",
    "subspace": "subspace --model smollm2-135m --pairs pairs.jsonl --layers 8,16,24",
    "contexts": "scan --model smollm2-135m --text passages.txt --neurons 15.0,15.1,15.2,15.3",
    "hybrid-reach": "reach --model hybrid --n 16",
    "hybrid-trace": "trace --model hybrid --change pointer --depth 3 --level 2 --keep all --n 1",
    "hybrid-train": "train --model hybrid --layer 8 --steps 2 --kl 0 --no-eval --programs programs.jsonl --in-order",
}
OPENINGS = [
    "The history of",
    "Nobody in the village had ever asked about",
    "A short guide to",
    "What I remember best is",
]
TOPICS = ["the sea", "bread", "old maps", "the winter of the great flood", "chess", "bees", "the night train", "glass"]
FACTS = [
    {"prompt": "The Eiffel Tower is located in the city of", "subject": "The Eiffel Tower", "answer": "Paris"},
    {"prompt": "Michael Jordan plays the sport of", "subject": "Michael Jordan", "answer": "basketball"},
]
PAIRS = [
    {"clean": f"The {noun}s beside {topic}", "corrupt": f"The {noun} beside {topic}", "answer": "are", "foil": "is"}
    for noun in ("key", "farmer", "letter", "horse")
    for topic in TOPICS
]


def output(command: list[str], folder: str, given: str = "") -> str:
    done = subprocess.run(command, cwd=folder, input=given, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{shlex.join(command)}\n{done.stderr}")
    return done.stdout


def timed(command: list[str], folder: str) -> tuple[float, str]:
    start = time.perf_counter()
    result = output([*command, "--json", "--force"], folder)
    return time.perf_counter() - start, result


def time_both(command: list[str], folder: str, beside: Path | None) -> tuple[float, float, float, int]:
    """Our time, the baseline's at its usual batch size and at its best, and that size."""
    own, result = timed(command, folder)
    if beside:
        other = timed([str(beside), *command[1:]], folder)[0]
        return own, other, other, 0
    baseline = json.loads(output([sys.executable, str(HERE / "baseline.py"), "-"], folder, result))
    return own, baseline["usual"], baseline["best"], baseline["best_size"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--binary", type=Path, default=HERE.parent / "target" / "release" / "chainprobe")
    parser.add_argument("--beside", type=lambda path: Path(path).resolve(), metavar="OTHER")
    parser.add_argument("--model", help="in place of each case's own")
    arguments = parser.parse_args()
    binary = str(arguments.binary.resolve())
    print("| Command | chainprobe | Usual batches | Ratio | Best batches | Size | Ratio |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        prompts = [f"{opening} {topic}" for opening in OPENINGS for topic in TOPICS]
        Path(folder, "prompts.csv").write_text("\n".join(["prompt", *prompts]))
        passages = (". ".join(Random(index).sample(prompts, 6 + index % 12)) for index in range(256))
        Path(folder, "passages.txt").write_text("\n".join(passages))
        for name, rows in (("facts", FACTS), ("pairs", PAIRS)):
            Path(folder, f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        for name in arguments.cases or [name for name in CASES if not name.endswith("-bf16")]:
            words = shlex.split(CASES[name])
            words[2] = arguments.model or words[2]
            if words[2] in RANDOM_WEIGHTS and not Path(folder, words[2]).exists():
                output([sys.executable, str(CHECKPOINT), words[2], words[2]], folder)
            # Downloads the model if need be, and draws programs of depths 1 to 20 for `train`.
            output([binary, "lens", *words[1:3], "--prompt", "warm"], folder)
            programs = output([binary, "programs", *words[1:3], "--max-depth", "20", "--n", "64"], folder)
            Path(folder, "programs.jsonl").write_text(programs)
            times = [time_both([binary, *words], folder, arguments.beside) for _ in range(arguments.runs)]
            own, usual, best, size = (median(side) for side in zip(*times, strict=True))
            baselines = f"{usual:.1f} s | {usual / own:.2f} | {best:.1f} s | {size:.0f} | {best / own:.2f}"
            print(f"| `{shlex.join(words)}` | {own:.1f} s | {baselines} |", flush=True)


if __name__ == "__main__":
    main()
