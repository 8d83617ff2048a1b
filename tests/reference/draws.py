"""chainprobe's random numbers, so that an audit can redraw its noise and its random directions.

A stream is ChaCha with 8 rounds, keyed by the SHA-256 of the seed, a purpose and some counters.
"""

from __future__ import annotations

import hashlib

import numpy as np
import torch
from torch import Tensor

QUARTERS = [
    (0, 4, 8, 12),
    (1, 5, 9, 13),
    (2, 6, 10, 14),
    (3, 7, 11, 15),
    (0, 5, 10, 15),
    (1, 6, 11, 12),
    (2, 7, 8, 13),
    (3, 4, 9, 14),
]


def chacha(key: bytes, blocks: int) -> np.ndarray:
    """The stream's first numbers of 64 bits, eight to a block."""
    start = np.tile(np.frombuffer(b"expand 32-byte k" + key + bytes(16), "<u4")[:, None], blocks)
    start[12] = np.arange(blocks)
    x = start.copy()
    for a, b, c, d in QUARTERS * 4:
        for total, term, mixed, turn in ((a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)):
            x[total] += x[term]
            x[mixed] ^= x[total]
            x[mixed] = x[mixed] << turn | x[mixed] >> 32 - turn
    return np.ascontiguousarray((x + start).T).view("<u8").ravel()


def normal(seed: int, purpose: str, counters: list[int], rows: int, width: int) -> Tensor:
    """Standard normal numbers [rows, width], by the Box-Muller transform."""
    key = hashlib.sha256(np.array([seed], "<u8").tobytes() + purpose.encode() + np.array(counters, "<u8").tobytes())
    units = (chacha(key.digest(), rows * width // 4 + 1)[: 2 * rows * width] >> 11) / 2.0**53
    return torch.tensor(np.sqrt(-2 * np.log(1 - units[::2])) * np.cos(2 * np.pi * units[1::2])).view(rows, width)
