"""Launches the decode kernel on one card. It gives the same bits as the reference."""

import functools
import math
import struct
from collections.abc import Callable

import torch

from ..runtime.launch import Card, Geometry, Kernel
from .blocks import FORMATS, LEVELS, BlockFormat

TARGET_TYPES = (torch.float16, torch.bfloat16, torch.float32)

_ARGUMENTS = struct.Struct("2PQ")
_WARPS, _STEPS = 8, 4
_BYTES_FOR_A_THREAD = 16  # In each step.
_SHAPES_REMEMBERED = 4096


def constants(block: BlockFormat, dtype: torch.dtype) -> dict[str, int]:
    named = {"BLOCK_VALUES": block.values, "BLOCK_BYTES": block.nbytes, "GROUP": block.group, "D_AT": block.d_at}
    named |= {"DMIN_AT": block.dmin_at or 0, "HAS_DMIN": block.dmin_at is not None, "LOOKS_UP": block.looks_up}
    for name, integers in {"CODES": block.codes, "SCALES": block.scales, "MINIMUMS": block.minimums}.items():
        named[f"{name}_ZERO"] = integers.zero
        for half, bits in {"LOW": integers.low, "HIGH": integers.high}.items():
            named |= {f"{name}_{half}_{field.upper()}": value for field, value in bits._asdict().items()}
    words = struct.unpack("<4I", bytes(level + 128 for level in LEVELS))
    named |= {f"LEVELS_{index}": word for index, word in enumerate(words)}
    return named | {
        "IS_BF16": dtype == torch.bfloat16,
        "TARGET_BYTES": dtype.itemsize,
        "WARPS": _WARPS,
        "STEPS": _STEPS,
    }


class Gguf:
    def __init__(self, card: Card) -> None:
        self._card = card
        self._kernel: Callable[..., Kernel] = functools.lru_cache(_SHAPES_REMEMBERED)(self._make_kernel)
        self._kernel("Q8_0", torch.bfloat16, 1)  # So that a card that cannot run it says so now.

    def decode(self, data: torch.Tensor, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """`data` is whole blocks on this card, contiguous and aligned to 8 bytes."""
        values, count = torch.empty(shape, dtype=dtype, device=data.device), math.prod(shape)
        self._kernel(name, dtype, count)(_ARGUMENTS.pack(data.data_ptr(), values.data_ptr(), count))
        return values

    def _make_kernel(self, name: str, dtype: torch.dtype, count: int) -> Kernel:
        blocks = -(-count * dtype.itemsize // (32 * _WARPS * _STEPS * _BYTES_FOR_A_THREAD))
        geometry = Geometry((blocks, 1, 1), 32 * _WARPS)
        return self._card.kernel("gguf.cu", "decode_blocks", constants(FORMATS[name], dtype), geometry)
