"""Run every command on some models, and recompute each result with transformers.

    python tests/reference/audit_all.py                      random-weight checkpoints of every family
    python tests/reference/audit_all.py smollm2-135m gpt2    these models
    python tests/reference/audit_all.py --flags='--device cuda --dtype f32'

Prints a line for each audit, and exits 1 if any disagrees.
"""

from __future__ import annotations

import argparse
import json
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from transformers.utils import cached_file, logging

from audit import Json, audit
from checkpoint import FAMILIES, TOKENIZER, old_spelling, write_small

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
PAIR = "--clean 'K = bear; print(K)' --corrupt 'K = egg; print(K)' --answer 'bear cub' --foil egg"
UNEVEN = """clean,corrupt,answers,foils
K = bear; then print(K) now,K = egg; then print(K) now,bear|cat,egg|dog
T = big old cat; print(T) ,T = dog; print(T) ,cat,dog
"""
OWN = """{"prompt": "K = ", "answer": "bear", "candidates": ["bear", "big old cat"]}
{"prompt": "K =\\n", "answer": "egg", "candidates": ["bear", "egg"]}
"""
TEXT = "The tide went out before dawn.\nA short one.\nNobody had told the miller that the bridge was gone.\nRain.\n"


def checkpoints(folder: Path, plain: Path, families: list[str]) -> Iterator[str]:
    """Each family in both spellings of its config, and some with a tokenizer that merges `(b`, or that adds a BOS."""
    merging, with_bos = FIXTURES / "qwen3" / "tokenizer.json", FIXTURES / "llama" / "tokenizer.json"
    cases = [(family, family, plain) for family in FAMILIES]
    for family in ("qwen3", "olmo3", "gemma3_text", "gpt2"):
        cases += [(f"{family}-merging", family, merging), (f"{family}-bos", family, with_bos)]
    for name, family, tokenizer in cases:
        if family not in families:
            continue
        torch.manual_seed(0)
        write_small(family, folder / name, tokenizer)
        yield str(folder / name)
        if name == family:
            old = shutil.copytree(folder / name, folder / f"{name}-old")
            (old / "config.json").write_text(json.dumps(old_spelling(json.loads((old / "config.json").read_text()))))
            yield str(old)


def commands(folder: Path) -> list[str]:
    """The first makes the adapter, with a B that is not zero, that the others use."""
    adapter = folder / "0" / "adapter.safetensors"
    recipe = f"--init {adapter} --programs {folder}/programs.jsonl --steps 2 --batch 2 --no-eval"
    return [
        "train --layer 1 --max-depth 3 --steps 3 --batch 2 --lr 0.003 --kl 0 --no-eval",
        "reach --n 2 --depths 1,3,9",
        f"reach --n 2 --depths 2,14 --adapter {adapter}",
        "lens --prompt 'The capital of France is'",
        *(f"patch {PAIR} --site {site}" for site in ("resid", "attn", "mlp", "head")),
        *(f"patch --pairs {folder}/uneven.csv --uneven align --site {site}" for site in ("resid", "head")),
        f"ablate --programs {folder}/own.jsonl --heads 1.0 --controls 1",
        "trace --change value --depth 1 --chains 2 --n 1 --keep all",
        f"trace --change pointer --depth 2 --chains 2 --n 1 --keep all --adapter {adapter}",
        "cutoff --n 2 --keep all",
        "ablate --n 1 --depths 2,14 --edges parent,control,query --layers 1:3 --heads 1.0,2.3 --controls 1",
        f"ablate --n 1 --depths 3 --edges parent,query --layers 0:4 --scan 2 --no-renormalize --adapter {adapter}",
        f"relay --n 40 --depth 3 --adapter {adapter}",
        f"train {recipe} --kl 0",
        f"train {recipe} --text {folder}/text.txt --text-batch 2 --text-tokens 8",
    ]


def results(binary: str, model: str, flags: str, folder: Path) -> list[Json]:
    def run(command: str) -> str:
        done = subprocess.run([binary, *shlex.split(command), "--model", model], capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{command} on {model}: {done.stderr}")
        return done.stdout

    for name, text in (("text.txt", TEXT), ("uneven.csv", UNEVEN), ("own.jsonl", OWN)):
        (folder / name).write_text(text)
    (folder / "programs.jsonl").write_text(run("programs --max-depth 4 --n 4"))
    lines = [f"{command} {flags} --json --out {folder}/{number}" for number, command in enumerate(commands(folder))]
    return [json.loads(run(line)) for line in lines][1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES), help="with random weights")
    parser.add_argument("--binary", default=str(ROOT / "target" / "release" / "chainprobe"))
    parser.add_argument("--flags", default="", help="added to every command")
    parser.add_argument("--tokenizer", type=Path, help=f"a tokenizer.json (default: that of {TOKENIZER})")
    parser.add_argument("--jobs", type=int, default=1, help="how many models' commands run at once")
    arguments = parser.parse_args()
    logging.disable_progress_bar()
    failures = 0
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(arguments.jobs) as pool:
        models = arguments.models
        if not models:
            tokenizer = arguments.tokenizer or Path(cached_file(TOKENIZER, "tokenizer.json"))
            models = list(checkpoints(Path(scratch), tokenizer, arguments.families))

        def results_of(model: str) -> list[Json]:
            return results(arguments.binary, model, arguments.flags, Path(tempfile.mkdtemp(dir=scratch)))

        for model, own in zip(models, pool.map(results_of, models), strict=True):
            for holds, line in map(audit, own):
                print(f"{Path(model).name}: {line}", flush=True)
                failures += not holds
    sys.exit(f"{failures} audits disagree" if failures else 0)


if __name__ == "__main__":
    main()
