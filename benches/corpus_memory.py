"""The peak memory of `score`, `scan` and `record`, on some passages of a corpus and on ten times as many.

python benches/corpus_memory.py CORPUS --n 200
"""

from __future__ import annotations

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

COMMANDS = ["score --heads 1.0", "scan --neurons 2.0,2.1,2.2,2.3", "record --site resid,neuron"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("--n", type=int, default=200)
    parser.add_argument("--model", default="pythia-70m")
    parser.add_argument("--binary", default=str(Path(__file__).resolve().parents[1] / "target/release/chainprobe"))
    arguments = parser.parse_args()
    print("| Command | Passages | Peak memory | Written | Time |\n|---|---|---|---|---|")
    for command in COMMANDS:
        for count in (arguments.n, 10 * arguments.n):
            with tempfile.TemporaryDirectory() as folder:
                given = ["--model", arguments.model, "--text", arguments.corpus, "--n", str(count), "--out", folder]
                start = time.perf_counter()
                child = subprocess.Popen(
                    [arguments.binary, *command.split(), *given, "--quiet"], stdout=subprocess.DEVNULL
                )
                _, status, usage = os.wait4(child.pid, 0)
                if status:
                    raise SystemExit(f"{command} failed")
                written = sum(path.stat().st_size for path in Path(folder).iterdir())
                cells = f"{usage.ru_maxrss / 1e3:.0f} MB | {written / 1e6:.0f} MB | {time.perf_counter() - start:.0f} s"
                print(f"| `{command}` | {count} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
