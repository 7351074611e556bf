"""Loads a set of CUDA kernels on a device, or logs why their torch reference must serve."""

import functools
import logging
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ...kernels.low_rank.float32 import TARGET_TYPES, Float32LowRank
from ...kernels.low_rank.launcher import LowRank
from ...kernels.runtime.launch import Card
from ...kernels.runtime.nvrtc import CompileError
from ..base.cache_folder import cache_folder

logger = logging.getLogger(__name__)

Kernels = TypeVar("Kernels")

HALF_TYPES = (torch.float16, torch.bfloat16)


def is_nvidia(device: torch.device, since: tuple[int, int] = (0, 0)) -> bool:
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= since


def kernels_or_none(
    launcher: Callable[[Card], Kernels], users: str, device: torch.device, obstacle: str | None = None
) -> Kernels | None:
    """`obstacle` is what keeps an NVIDIA card from these kernels. The cause of a None is logged once."""
    kernels: Kernels | None = _loaded(
        launcher, users, device, obstacle if is_nvidia(device) else "the kernels need an NVIDIA GPU"
    )
    return kernels


@functools.cache
def low_rank_kernels(device: torch.device, dtype: torch.dtype) -> LowRank | None:
    """They add plain LoRAs to a weight. Without them ComfyUI's own code does, so an old card needs no warning."""
    return kernels_or_none(LowRank, "LoRAs", device) if dtype in HALF_TYPES and is_nvidia(device, (8, 0)) else None


@functools.cache
def float32_low_rank_kernels(device: torch.device, dtype: torch.dtype) -> Float32LowRank | None:
    """The same, for LoRAs whose product is float32."""
    return (
        kernels_or_none(Float32LowRank, "LoRAs", device)
        if dtype in TARGET_TYPES and is_nvidia(device, (7, 5))
        else None
    )


@functools.cache
def _loaded(launcher: Callable[[Card], Any], users: str, device: torch.device, obstacle: str | None) -> Any:
    if obstacle is None:
        try:
            return launcher(Card(device.index, cache_folder() / "kernels"))
        except (CompileError, ImportError, OSError) as error:
            obstacle = str(error)
    logger.warning("Spillway: %s on %s use the slower torch reference: %s.", users, device, obstacle)
    return None
