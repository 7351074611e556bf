"""Keeps a model that is being saved within its RAM budget. ComfyUI's savers want every tensor at once."""

import ctypes
import platform
from collections.abc import Iterable

import torch

from ....offload_core.facade import MIB, Size, fits_in_ram, spilled, system_ram
from ..progress import watched_by_comfyui
from .model import OffloadedModel

_SMALLEST_BATCH, _LARGEST_BATCH = MIB, 256 * MIB
_BATCH_SHARE = 4  # Merging the next weight needs room too.


def within_ram(
    tensors: Iterable[tuple[str, torch.Tensor]], nbytes: int, offloaded: OffloadedModel, budget: Size
) -> dict[str, torch.Tensor]:
    """Collect about `nbytes` of tensors that are made one by one. If they do not all fit, they go to spill files."""
    if not fits_in_ram(2 * nbytes, budget):  # The model may lock as much again for streaming.
        offloaded.handle.free_ram()
    private_bytes = offloaded.handle.report().private_ram_bytes
    if fits_in_ram(private_bytes + nbytes, budget):
        return dict(tensors)
    ram = system_ram()
    cap = budget.resolve(ram.total)
    room = ram.available if cap is None else min(ram.available, cap - private_bytes)
    batch_bytes = max(_SMALLEST_BATCH, min(_LARGEST_BATCH, room // _BATCH_SHARE))
    on_disk: dict[str, torch.Tensor] = {}
    batch: dict[str, torch.Tensor] = {}
    for key, tensor in tensors:
        batch[key] = tensor
        if sum(each.nbytes for each in batch.values()) >= batch_bytes:
            on_disk.update(zip(batch, spilled([*batch.values()], watched_by_comfyui()), strict=True))
            batch = {}
            _return_freed_memory()
    return on_disk | batch


def _return_freed_memory() -> None:
    """glibc keeps freed tensors of up to 32 MiB, in gaps that the next ones miss. Those add up to the whole model."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
