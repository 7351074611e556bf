"""Launches the kernel that adds the float32 product of two thin matrices to a weight, on one card."""

import functools
import struct
from collections.abc import Callable

import torch

from ..runtime.launch import Card, Geometry, Kernel

TARGET_TYPES = (torch.float16, torch.bfloat16, torch.float32)

_ARGUMENTS = struct.Struct("3P3if")
_TILE, _THREADS = 128, 256
_MOST_IN_A_FACTOR = 1 << 30  # The kernel indexes those with ints.
_SHAPES_REMEMBERED = 4096


def constants(dtype: torch.dtype) -> dict[str, int]:
    return {"IS_BF16": dtype == torch.bfloat16, "TARGET_BYTES": dtype.itemsize}


class Float32LowRank:
    """Every tensor must be on this card and contiguous, and `down` and the target aligned to 16 bytes."""

    def __init__(self, card: Card) -> None:
        self.device = torch.device("cuda", card.index)
        self._card = card
        self._kernel: Callable[..., Kernel] = functools.lru_cache(_SHAPES_REMEMBERED)(self._make_kernel)
        self._kernel(torch.bfloat16, _TILE, _TILE)  # So that a card that cannot run it says so now.

    @staticmethod
    def takes(rows: int, columns: int, rank: int) -> bool:
        return min(rows, columns, rank) > 0 and not columns % 8 and max(rows, columns) * rank < _MOST_IN_A_FACTOR

    def add(self, target: torch.Tensor, up: torch.Tensor, down: torch.Tensor, strength: float) -> None:
        """`up` and `down` are float32."""
        arguments = target.data_ptr(), up.data_ptr(), down.data_ptr(), *target.shape, len(down), strength
        self._kernel(target.dtype, *target.shape)(_ARGUMENTS.pack(*arguments))

    def _make_kernel(self, dtype: torch.dtype, rows: int, columns: int) -> Kernel:
        geometry = Geometry((-(-columns // _TILE), -(-rows // _TILE), 1), _THREADS)
        return self._card.kernel("float32.cu", "add_in_float32", constants(dtype), geometry)
