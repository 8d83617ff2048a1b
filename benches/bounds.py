"""Count the work in four cases of gpu.py, for chainprobe and for the baseline. It needs no GPU, and measures no time.

    cargo build --release --features emulate-cuda && python benches/bounds.py

The model has Qwen3-8B's 36 blocks at 1/32 of its width, and the counts are scaled up to the whole width. They are the
operations in products with the blocks' weights, and the bytes that every other step reads and writes. The embedding
and the output head are left out. So are, on our side, the adapter, the patches and the relay's probes.
The emulator runs smaller passes than a card does, which share a little less. It takes half an hour on two cores.
"""

from __future__ import annotations

import argparse
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import PretrainedConfig
from transformers.utils import logging

from baseline import Baseline
from calls import Call, Operand, emulated
from gpu import CASES, ROOT, write_inputs

SCALE = 32
# The baseline's batch sizes. They pad little, and yet have enough tokens to repay reading the weights.
SIZES = {"reach": 16, "relay": 16, "train": 4, "trace": 1}
# These read only the rows that they copy, and the last writes only those that it is given.
GATHERS = ("gather_bf16", "gather_f32", "index", "index_select")
SCATTER = "index_put_"


class Work(NamedTuple):
    operations: float
    bytes: float


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    """Records PyTorch's operations as the emulator records ours."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = function(*args, **kwargs or {})
        name = function.overloadpacket.__name__
        tensors = [x for x in tree_leaves((args, kwargs, out)) if isinstance(x, torch.Tensor)]
        if name == "mm":
            name, tensors = "cuBLAS", [args[0], out]
        elif name == SCATTER:
            tensors = [args[2], args[2]]
        if not function.is_view and name != "_unsafe_view":
            self.calls.append(Call(name, [Operand(x.element_size(), tuple(x.shape)) for x in tensors]))
        return out


def work_in(calls: Iterable[Call], config: PretrainedConfig) -> Work:
    # Masks, tables of rows and norms' sums do not grow with the width, and at the whole width are next to nothing.
    widths = {config.head_dim // 2, config.head_dim, config.hidden_size, config.intermediate_size}
    operations = moved = 0
    for call in calls:
        if not call.is_launch() or any(config.vocab_size in operand.shape for operand in call.operands):
            continue
        if call.name == "cuBLAS":
            operations += operations_in(call)
            continue
        operands = [call.operands[-1]] * 2 if call.name in GATHERS else call.operands
        moved += sum(operand.size for operand in operands if len(operand.shape) > 1 and operand.shape[-1] in widths)
    return Work(operations * SCALE**2, moved * SCALE)


def operations_in(product: Call) -> int:
    """The last operands of a product are its input and its output. Only products with frozen weights are in bf16."""
    *_, x, out = product.operands
    return 2 * math.prod(out.shape) * x.shape[-1] if x.number_bytes == torch.bfloat16.itemsize else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(SIZES)}")
    parser.add_argument("--binary", type=Path, default=ROOT / "target" / "release" / "chainprobe")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - SIZES.keys():
        parser.error(f"there is no case {', '.join(unknown)}")
    binary = arguments.binary.resolve()
    logging.disable_progress_bar()
    print("| Case | TFLOP in products | The baseline's | Ratio | GB in the rest | The baseline's | Ratio |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        model = Path(folder, "model")
        subprocess.run([sys.executable, ROOT / "tests/reference/checkpoint.py", "miniature", model], check=True)
        write_inputs(str(binary), str(model))
        baseline = Baseline(str(model), "cpu", in_bf16=True)
        for name in arguments.cases or SIZES:
            dtype = "split" if name == "trace" else "bf16"
            calls, result = emulated(binary, f"{CASES[name].command} --dtype {dtype}", model)
            with Recorder() as recorder:
                baseline.seconds(result, SIZES[name])
            own, theirs = (work_in(side, baseline.model.config) for side in (calls, recorder.calls))
            print(
                f"| `{name}` | {own.operations / 1e12:,.0f} | {theirs.operations / 1e12:,.0f}",
                f"| {theirs.operations / own.operations:.1f}",
                f"| {own.bytes / 1e9:,.0f} | {theirs.bytes / 1e9:,.0f} | {theirs.bytes / own.bytes:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
