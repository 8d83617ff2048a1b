"""Count the instructions that nvcc emits for the attention kernels. It needs nvcc and nvdisasm, and no GPU.

    python benches/instructions.py --capability 90

An instruction counts once for each place where it stands in the code, however often it runs. So this shows which
units a kernel uses and how it loads its operands, and not how long it takes.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

KERNELS = Path(__file__).resolve().parents[1] / "crates/engine/src/backend/cuda/kernels/kernels.cu"
NAMES = ("one_pass_128", "attend", "query_gradients_128", "key_gradients_128", "attend_back")
SHOWN = [f"{name}_{dtype}" for name in NAMES for dtype in ("bf16", "f32")]
INSTRUCTIONS = {
    "HMMA": "Tensor-core products",
    "LDSM": "Loads of squares",
    "LDGSTS": "Copies in the background",
    "LD": "Generic loads",
    "BAR": "Barriers",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--capability", default="90", help="the card's compute capability, from 80")
    parser.add_argument("--source", type=Path, default=KERNELS, help="another commit's kernels.cu")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compiled = Path(folder, "kernels.cubin")
        target = f"arch=compute_80,code=sm_{arguments.capability}"
        subprocess.run(
            ["nvcc", "-std=c++17", "-O3", "-cubin", "-gencode", target, "-o", compiled, arguments.source], check=True
        )
        listing = subprocess.check_output(["nvdisasm", "--print-code", compiled], text=True)
    _, *parts = re.split(r"^\.text\.(\w+):$", listing, flags=re.MULTILINE)
    code_of = dict(zip(parts[::2], parts[1::2], strict=True))
    print("| Kernel | " + " | ".join(f"{meaning} (`{name}`)" for name, meaning in INSTRUCTIONS.items()) + " |")
    print("|---" * (1 + len(INSTRUCTIONS)) + "|")
    for kernel in (kernel for kernel in SHOWN if kernel in code_of):
        counts = Counter(re.findall(r"\*/\s+(?:@!?\w+\s+)?([A-Z0-9]+)", code_of[kernel]))
        print(f"| `{kernel}` | " + " | ".join(str(counts[name]) for name in INSTRUCTIONS) + " |")


if __name__ == "__main__":
    main()
