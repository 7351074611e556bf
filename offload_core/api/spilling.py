"""Moves tensors and modules into file-backed memory, which the system can page out without swap."""

from typing import Any

import torch

from ..backends import backend_for
from ..base.errors import AnyModule, require_module
from ..base.scope import UNWATCHED, Scope
from ..files.spill import spill_in_place, spilled
from ..model.sites import require_values


def to_mmap(tensor: torch.Tensor, *, scope: Scope = UNWATCHED) -> torch.Tensor:
    """Return a CPU tensor with the same values, type and strides, in a file that goes when its last view does."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"to_mmap() takes a torch.Tensor, not {type(tensor).__name__}.")
    require_values("The tensor", tensor)
    return spilled([tensor], scope)[0]


def model_to_mmap(module: AnyModule, *, scope: Scope = UNWATCHED) -> AnyModule:
    """Move a module's parameters, gradients and buffers into one file, in place. If that fails, nothing has moved."""
    require_module(module, "model_to_mmap")
    for device in _spill_module(module, scope):
        backend_for(device).empty_cache()
    return module


def _spill_module(module: torch.nn.Module, scope: Scope) -> set[torch.device]:
    """Returns the devices that the tensors have left."""
    named = [*module.named_parameters(), *module.named_buffers()]
    named += [(f"{name}.grad", each.grad) for name, each in module.named_parameters() if each.grad is not None]
    for name, tensor in named:
        require_values(name, tensor)
    tensors = {id(tensor): tensor for _, tensor in named}
    devices = {tensor.device for tensor in tensors.values()}
    moved = dict(zip(tensors, spill_in_place(list(tensors.values()), scope), strict=True))
    dicts: list[dict[str, Any]] = [own for each in module.modules() for own in (each._parameters, each._buffers)]
    for own in dicts:
        own.update({name: moved[id(tensor)] for name, tensor in own.items() if id(tensor) in moved})
    return devices
