"""Run every check that needs a GPU, and say which passed.

    python benches/card.py                                            builds the binary, and runs them all
    python benches/card.py bf16 speed --binary FILE --tokenizer FILE  some, with neither cargo nor the hub

  bf16, split, f32  every command on every family in that precision, against transformers
  tests             the Rust tests, on the card
  sanitizer         compute-sanitizer's search for bad accesses and races
  real              every command on SmolLM2-135M's weights in split, against transformers
  noise             how far split moves a change in margin, at the shape of Qwen3-8B
  speed             benches/gpu.py

A check that lacks its tool is skipped. Exits 1 if any fails.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CHECKS = ["bf16", "split", "f32", "tests", "sanitizer", "real", "noise", "speed"]
CARGO = ["--release", "--locked", "--features", "cuda"]
# Cut edges, attention weights, Gram matrices, and both losses with their backward pass.
SANITIZED = [
    "ablate --n 1 --depths 9 --edges parent,query --no-renormalize",
    "strides --n 1 --depth 9",
    "relay --n 24 --depth 3",
    "train --layer 1 --steps 2 --batch 2 --max-depth 9 --text-batch 1 --text-tokens 40 --no-eval",
]


def commands(
    check: str, binary: str, tokenizer: list[str], models: list[str], device: str, scratch: str
) -> list[list[str]]:
    def audit(dtype: str, *more: str) -> list[str]:
        flags = f"--flags=--device {device} --kernels cuda --dtype {dtype} --memory 2GB"
        return [sys.executable, "tests/reference/audit_all.py", "--binary", binary, flags, *more]

    if check == "tests":
        return [["cargo", "test", *CARGO]]
    if check == "sanitizer":
        return [
            ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", binary, *command.split()]
            + ["--model", f"tests/fixtures/{family}", "--device", device, "--dtype", dtype]
            + ["--out", scratch, "--force", "--quiet"]
            for tool in ("memcheck", "racecheck")
            for family, dtype in (("qwen3", "bf16"), ("qwen2", "split"), ("olmo", "f32"))
            for command in SANITIZED
        ]
    if check == "real":
        return [audit("split", "smollm2-135m")]
    if script := {"noise": "benches/split_noise.py", "speed": "benches/gpu.py"}.get(check):
        return [[sys.executable, script, "--binary", binary, "--device", device, *tokenizer]]
    return [audit(check, "--jobs", str(min(8, os.cpu_count() or 1)), *tokenizer, *models)]


def verdict(lines: list[list[str]]) -> str:
    if not shutil.which(lines[0][0]):
        return f"skipped, for lack of {lines[0][0]}"
    failures = [line for line in lines if subprocess.run(line, cwd=ROOT).returncode]
    return "FAILED" if failures else "passed"


def main() -> None:
    def path(text: str) -> str:
        return str(Path(text).resolve())

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checks", nargs="*", metavar="CHECK")
    parser.add_argument("--binary", type=path, help="one built with --features cuda")
    parser.add_argument("--tokenizer", type=path, help="a tokenizer.json for random weights (default: SmolLM2's)")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--slice", action="store_true", help="audit one checkpoint, and not every family")
    arguments = parser.parse_args()
    if unknown := set(arguments.checks) - set(CHECKS):
        parser.error(f"there is no check {', '.join(unknown)}")
    if not arguments.binary:
        subprocess.run(["cargo", "build", *CARGO], cwd=ROOT, check=True)
    target = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
    binary = arguments.binary or str(target / "release" / "chainprobe")
    tokenizer = ["--tokenizer", arguments.tokenizer] if arguments.tokenizer else []
    models = ["--slice"] if arguments.slice else []

    # What docs/cuda.md records beside a figure.
    for line in (
        ["git", "describe", "--always", "--dirty"],
        ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv"],
    ):
        verdict([line])
    verdicts = {}
    with tempfile.TemporaryDirectory() as scratch:
        for check in arguments.checks or CHECKS:
            print(f"\n== {check}", flush=True)
            verdicts[check] = verdict(commands(check, binary, tokenizer, models, arguments.device, scratch))
    print("", *(f"{check}: {found}" for check, found in verdicts.items()), sep="\n")
    sys.exit("FAILED" in verdicts.values())


if __name__ == "__main__":
    main()
