"""The kernel that adds plain LoRAs to a weight, where a card has it."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from .encodings.on_card import kernels_or_none

if TYPE_CHECKING:
    from ..kernels.low_rank import LowRank

__all__ = ["LowRank", "low_rank_kernels"]


@functools.cache
def low_rank_kernels(device: torch.device, dtype: torch.dtype) -> "LowRank | None":
    is_suited = device.type == "cuda" and dtype in (torch.float16, torch.bfloat16) and torch.version.hip is None
    if not is_suited or torch.cuda.get_device_capability(device) < (8, 0):
        return None
    return kernels_or_none("LoRAs", device, _load_kernels, obstacle=lambda: None)


def _load_kernels(index: int, cache: Path) -> "LowRank":
    from ..kernels.low_rank import low_rank_on

    return low_rank_on(index, cache)
