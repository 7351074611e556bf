"""One backend a device: all that the engine knows of hardware."""

import functools
import logging

import torch

from .base import Backend
from .cpu import CpuBackend
from .torch_cuda import TorchCudaBackend

__all__ = ["Backend", "DeviceLike", "backend_for", "resolve_device"]

logger = logging.getLogger(__name__)

DeviceLike = torch.device | str | int | None


def resolve_device(device: DeviceLike) -> torch.device:
    """Name a device in full, as tensors report it. None is the GPU if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.empty(0, device=device).device


@functools.cache
def backend_for(device: torch.device) -> Backend:
    if device.type == "cpu":
        return CpuBackend()
    if device.type != "cuda":
        return Backend(device)
    if torch.version.hip is None:
        try:
            from .cuda import CudaBackend

            return CudaBackend(device)
        except (ImportError, OSError, RuntimeError) as error:
            logger.warning(
                "Spillway: cuda-bindings does not work (%s), so weights use plain buffers. "
                "Install the pack's requirements.txt, or update the driver.",
                error,
            )
    return TorchCudaBackend(device)
