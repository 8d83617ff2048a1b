"""Measure how far `split` moves a pair's change in margin from its value in f32, on the CUDA kernels.

    python benches/split_noise.py                         on the random weights of gpu.py, at the shape of Qwen3-8B
    python benches/split_noise.py --model M --device cpu  under emulation

`patch` takes a pair whose margins differ by under 0.0001 to have no effect. Exits 1 if the noise is over that.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from gpu import RANDOM_WEIGHTS, ROOT, run, write_random_weights

# As in src/experiments/restore.rs.
EQUAL_MARGINS = 1e-4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--binary", default=str(ROOT / "target" / "release" / "chainprobe"))
    parser.add_argument("--model", default=str(RANDOM_WEIGHTS))
    parser.add_argument("--tokenizer", type=Path, help="a tokenizer.json for the random weights (default: SmolLM2's)")
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    if arguments.model == str(RANDOM_WEIGHTS):
        write_random_weights(RANDOM_WEIGHTS, arguments.tokenizer)
    model = ["--model", arguments.model]
    with tempfile.TemporaryDirectory() as folder:
        pairs = subprocess.check_output(
            [arguments.binary, "programs", *model, "--depths", "3", "--n", "24", "--corrupt-level", "2"]
        )
        Path(folder, "pairs.jsonl").write_bytes(pairs)
        command = [
            arguments.binary,
            "patch",
            *model,
            "--pairs",
            f"{folder}/pairs.jsonl",
            "--positions",
            "last",
            "--layers",
            "0",
        ]
        command += ["--device", arguments.device, "--kernels", "cuda", "--out", f"{folder}/result"]
        results = (run([*command, "--dtype", dtype])[1] for dtype in ("f32", "split"))
        exact, split = (np.array([item["clean"] - item["corrupt"] for item in result["items"]]) for result in results)
    noise, size = (float(np.sqrt(np.mean(own**2))) for own in (split - exact, exact))
    print(f"In root mean square, the change in margin is {size:.2g}, and `split` moves it by {noise:.2g}.")
    sys.exit(f"That is over the {EQUAL_MARGINS} that counts as equal." if noise > EQUAL_MARGINS else 0)


if __name__ == "__main__":
    main()
