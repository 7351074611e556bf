"""Loads a set of CUDA kernels on a device and checks them, or logs why their torch reference must serve."""

import functools
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from ...kernels.low_rank.float32 import TARGET_TYPES, Float32LowRank
from ...kernels.low_rank.launcher import LowRank
from ...kernels.runtime.launch import Card
from ..base.cache_folder import cache_folder
from .kernel_checks import KERNEL_CHECKS

logger = logging.getLogger(__name__)

Kernels = TypeVar("Kernels")

HALF_TYPES = (torch.float16, torch.bfloat16)

_loading = threading.Lock()  # Several encoders ask for their kernels at once.


def is_nvidia(device: torch.device, since: tuple[int, int] = (0, 0)) -> bool:
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= since


def kernels_or_none(
    launcher: Callable[[Card], Kernels], users: str, device: torch.device, obstacle: str | None = None
) -> Kernels | None:
    """`obstacle` is what keeps an NVIDIA card from these kernels. The cause of a None is logged once."""
    obstacle = obstacle if is_nvidia(device) else "the kernels need an NVIDIA GPU"
    with _loading:
        kernels: Kernels | None = _loaded(launcher, users, device, obstacle)
    return kernels


def checked_kernels(launcher: Callable[[Card], Kernels], device: torch.device) -> Kernels:
    """Raises if they do not compile, or disagree with their reference."""
    kernels = launcher(Card(device.index, cache_folder() / "kernels"))
    # A check waits for the card, which would break a CUDA graph's capture.
    if not (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        # A new thread has none of the caller's torch modes, such as autocast or a default device.
        with ThreadPoolExecutor(1, "spillway-check") as worker:
            worker.submit(KERNEL_CHECKS[launcher].run, kernels, device).result()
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
            return checked_kernels(launcher, device)
        except torch.OutOfMemoryError:
            raise  # That says nothing of the kernels, so the next use tries again.
        except (ArithmeticError, ImportError, OSError, RuntimeError) as error:
            obstacle = str(error)
    logger.warning("Spillway: %s on %s use the slower torch reference: %s.", users, device, obstacle)
    return None
