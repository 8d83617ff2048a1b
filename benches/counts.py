"""Count what some commands ask of a GPU: launches, uploads, waits and bytes. It needs no GPU.

    cargo build --release --features emulate-cuda && python benches/counts.py

The model has four blocks at a quarter of Qwen3-8B's width. Uploads include its weights' 21. A wait is a copy to the
host after any launch. Bytes are the sizes of each launch's tensors, so they leave out the card's caches, and in
decoding they count the whole KV cache. candle's own operations, such as the adapter's, are not counted.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from calls import Call, emulated

HERE = Path(__file__).resolve().parent
CASES = [
    "reach --n 4 --dtype bf16",
    "trace --change pointer --depth 3 --level 2 --keep all --n 1 --dtype split",
    "relay --depth 3 --n 24 --dtype bf16",
    "train --layer 1 --steps 2 --batch 4 --max-depth 6 --kl 0 --no-eval --dtype bf16",
    "generate --prompt river --tokens 16 --dtype bf16",
]


def row(calls: list[Call]) -> list[str]:
    launches = [call for call in calls if call.is_launch()]
    products = [call for call in launches if call.name == "cuBLAS"]
    uploads = [call for call in calls if call.name == "upload"]
    on_card = [call for call in calls if call.name != "upload"]
    waits = [after for before, after in pairwise(on_card) if before.is_launch() and after.name == "download"]
    others = [call for call in launches if call.name != "cuBLAS"]
    sums = [call for call in others if call.name in ("add_bf16", "add_f32")]
    counts = [f"{len(own):,}" for own in (launches, products, uploads, waits)]
    return counts + [f"{sum(call.size for call in own) / 1e6:,.0f}" for own in (products, others, sums)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--binary", type=Path, default=HERE.parent / "target" / "release" / "chainprobe")
    binary = parser.parse_args().binary.resolve()
    print(
        "| Command | Launches | Of which products | Uploads | Waits | MB in products | MB in the rest | Of which sums |"
    )
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, HERE.parent / "tests/reference/checkpoint.py", "quarter", folder], check=True)
        for case in CASES:
            calls, _ = emulated(binary, case, Path(folder))
            print(f"| `{case}` | {' | '.join(row(calls))} |", flush=True)


if __name__ == "__main__":
    main()
