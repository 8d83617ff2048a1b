"""Run a command on an emulated GPU, and read the calls that a card would have had."""

from __future__ import annotations

import json
import math
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

BYTES = {"bf16": 2, "f16": 2, "f32": 4, "u32": 4, "f64": 8}


class Operand(NamedTuple):
    """A tensor that a call reads or writes."""

    number_bytes: int
    shape: tuple[int, ...]

    @classmethod
    def parse(cls, text: str) -> Operand:
        dtype, *shape = text.split(":")
        return cls(BYTES[dtype], tuple(map(int, shape)))

    @property
    def size(self) -> int:
        return self.number_bytes * math.prod(self.shape)


class Call(NamedTuple):
    name: str
    operands: list[Operand]

    @property
    def size(self) -> int:
        return sum(operand.size for operand in self.operands)

    def is_launch(self) -> bool:
        return self.name not in ("upload", "download")


def emulated(binary: Path, command: str, model: Path) -> tuple[list[Call], dict[str, Any]]:
    """A command's calls, and its result. The binary must have the feature `emulate-cuda`."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "calls.txt")
        flags = f"--device cpu --kernels cuda --json --quiet --out {folder}/out".split()
        environment = os.environ | {"CHAINPROBE_CALLS": str(log)}
        result = subprocess.check_output([binary, *command.split(), "--model", model, *flags], env=environment)
        lines = map(str.split, log.read_text().splitlines())
        return [Call(name, list(map(Operand.parse, operands))) for name, *operands in lines], json.loads(result)
