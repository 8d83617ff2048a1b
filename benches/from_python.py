"""Time the Python package beside the binary, and measure the memory that reading activations takes. For Linux.

    pip install . && cargo build --release
    python benches/from_python.py [--runs 3]

Each side is timed as a whole process, with its start and the model's loading. The two take turns.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import chainprobe
from compare import HERE, output, timed

MODEL = "smollm2-135m"
CASES: dict[str, dict[str, Any]] = {
    "reach": {"n": 16},
    "trace": {"change": "pointer", "depth": 3, "level": 2, "keep": "all", "n": 2},
}
SITES = ["resid", "attn", "mid", "mlp"]
# With those sites at 30 layers, 40 prompts of 91 tokens make 1 GB.
PROMPTS = [f"{chr(0x41 + index)}{' and so on' * 30}" for index in range(40)]


def time_python(command: str, folder: str) -> tuple[float, str]:
    call = f"chainprobe.load({MODEL!r}).{command}(**{CASES[command]})"
    start = time.perf_counter()
    result = output([sys.executable, "-c", f"import chainprobe, json; print(json.dumps(dict({call})))"], folder)
    return time.perf_counter() - start, result


def time_both(binary: Path, command: str, folder: str) -> tuple[float, float]:
    flags = [f"--{name}={value}" for name, value in CASES[command].items()]
    of_binary, expected = timed([str(binary), command, "--model", MODEL, *flags], folder)
    of_python, found = time_python(command, folder)
    evidence = "items" if command == "reach" else "pairs"
    if json.loads(found)[evidence] != json.loads(expected)[evidence]:
        sys.exit(f"the two sides' results of {command} differ")
    return of_python, of_binary


def resident(field: str) -> int:
    found = re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(found[0])


def read_activations(way: str) -> None:
    """Prints the bytes that were read, and how far this process's peak rose above what it held before."""
    model = chainprobe.load(MODEL, quiet=True)
    # Brings the mapped weights into memory.
    model.lens(prompt="warm")
    before = resident("VmRSS")
    if way == "record":
        arrays = list(model.record(data=PROMPTS, site=SITES, layers=range(30), positions="all").tensors.values())
    else:
        batch = model.batch()
        for run in map(batch.prompt, PROMPTS):
            for site in (f"{kind}.{layer}" for kind in SITES for layer in range(30)):
                batch.record(run, site)
        arrays = list(model.run(batch).values())
    print(sum(array.nbytes for array in arrays), resident("VmHWM") - before)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--binary", type=Path, default=HERE.parent / "target" / "release" / "chainprobe")
    parser.add_argument("--read", choices=["batch", "record"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.read:
        return read_activations(arguments.read)

    chainprobe.load(MODEL).lens(prompt="warm")
    with tempfile.TemporaryDirectory() as folder:
        print("| Command | From Python | Binary | Ratio |\n|---|---|---|---|")
        for command in CASES if arguments.runs else ():
            times = [time_both(arguments.binary.resolve(), command, folder) for _ in range(arguments.runs)]
            of_python, of_binary = (median(side) for side in zip(*times, strict=True))
            print(f"| `{command}` | {of_python:.1f} s | {of_binary:.1f} s | {of_python / of_binary:.2f} |", flush=True)
        print("\n| Read by | Arrays | Rise in peak memory |\n|---|---|---|")
        for way in ("batch", "record"):
            size, rise = map(int, output([sys.executable, str(HERE / "from_python.py"), "--read", way], folder).split())
            print(f"| `{way}` | {size / 1e9:.2f} GB | {rise / 1e9:.2f} GB |", flush=True)


if __name__ == "__main__":
    main()
