"""Launches the kernel that adds the product of two thin matrices to a weight, on one card."""

import functools
import struct
from collections.abc import Callable

import torch

from ..runtime.launch import Card, Geometry, Kernel

_ARGUMENTS = struct.Struct("5P3if")
_WARPS, _BLOCK_ROWS = 4, 256
_STRIP, _SPAN = 16, 64
_HIGHEST_RANK = 128  # A warp keeps its part of `down` in registers.
_EXPONENT_BITS = {torch.float8_e4m3fn: 4, torch.float8_e5m2: 5}
_SHAPES_REMEMBERED = 4096


def constants(source: torch.dtype, target: torch.dtype, rank: int) -> dict[str, int]:
    return {
        "IS_BF16": target == torch.bfloat16,
        "SOURCE_EXPONENT": _EXPONENT_BITS.get(source, 0),
        "STEPS": -(-rank // 16),
        "WARPS": _WARPS,
        "BLOCK_ROWS": _BLOCK_ROWS,
    }


class LowRank:
    """Every tensor must be on this card, contiguous, and aligned to 16 bytes. The target is bf16 or fp16.

    The source is fp8, perhaps with one float32 scale, or it has the target's type and may be the target.
    """

    def __init__(self, card: Card) -> None:
        self.device = torch.device("cuda", card.index)
        self._card = card
        self._kernel: Callable[..., Kernel] = functools.lru_cache(_SHAPES_REMEMBERED)(self._make_kernel)
        self._kernel(torch.float8_e4m3fn, torch.bfloat16, _STRIP, _SPAN, 0)  # So that a card that cannot says so now.

    @staticmethod
    def takes(rows: int, columns: int, rank: int) -> bool:
        return min(rows, columns, rank) > 0 and not (rows % _STRIP or columns % _SPAN) and rank <= _HIGHEST_RANK

    def add(
        self,
        source: torch.Tensor,
        scale: torch.Tensor | None,
        up: torch.Tensor,
        down: torch.Tensor,
        strength: float,
        target: torch.Tensor,
    ) -> None:
        self._launch(source, scale, up.data_ptr(), down.data_ptr(), len(down), strength, target)

    def widen(self, source: torch.Tensor, scale: torch.Tensor | None, target: torch.Tensor) -> None:
        self._launch(source, scale, 0, 0, 0, 0.0, target)

    def _launch(
        self,
        source: torch.Tensor,
        scale: torch.Tensor | None,
        up: int,
        down: int,
        rank: int,
        strength: float,
        target: torch.Tensor,
    ) -> None:
        (rows, columns), scale_at = target.shape, 0 if scale is None else scale.data_ptr()
        arguments = source.data_ptr(), target.data_ptr(), up, down, scale_at, rows, columns, rank, strength
        self._kernel(source.dtype, target.dtype, rows, columns, rank)(_ARGUMENTS.pack(*arguments))

    def _make_kernel(self, source: torch.dtype, target: torch.dtype, rows: int, columns: int, rank: int) -> Kernel:
        geometry = Geometry((-(-columns // (_SPAN * _WARPS)), -(-rows // _BLOCK_ROWS), 1), 32 * _WARPS)
        return self._card.kernel("low_rank.cu", "add_low_rank", constants(source, target, rank), geometry)
