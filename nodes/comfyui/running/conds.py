"""Keeps a run's conditioning on the device.

ComfyUI sends it there again at every step. That copy queues behind the weights being fetched ahead and blocks the
host until they have all arrived, after which the link idles while the step starts.
"""

from collections.abc import Callable
from typing import Any

import comfy.conds
import torch

from ....offload_core.facade import MIB

# Prompt schedules can have hundreds of conds, which would take the weights' room.
_MOST_BYTES = 256 * MIB
# Exact types: a constant, or another pack's subclass, may need its tensors on the host.
_MOVABLE = (comfy.conds.CONDRegular, comfy.conds.CONDCrossAttn, comfy.conds.CONDNoiseShape, comfy.conds.CONDList)

Conds = dict[str, list[dict[str, Any]]]


def conds_on_device(conds: Conds, device: torch.device) -> Conds:
    """All of them move or none does, since ComfyUI batches only conds that share a device."""
    on_host: dict[int, torch.Tensor] = {}
    _map_tensors(conds, lambda tensor: tensor if tensor.device == device else on_host.setdefault(id(tensor), tensor))
    if sum(tensor.nbytes for tensor in on_host.values()) > _MOST_BYTES:
        return conds
    moved = {key: tensor.to(device) for key, tensor in on_host.items()}
    return _map_tensors(conds, lambda tensor: moved.get(id(tensor), tensor))


def _map_tensors(conds: Conds, change: Callable[[torch.Tensor], torch.Tensor]) -> Conds:
    def changed(value: Any) -> Any:
        if type(value) in _MOVABLE:
            return type(value)(changed(value.cond))
        if type(value) is list:
            return [changed(item) for item in value]
        return change(value) if isinstance(value, torch.Tensor) else value

    return {
        name: [
            {**cond, "model_conds": {key: changed(value) for key, value in cond["model_conds"].items()}}
            for cond in group
        ]
        for name, group in conds.items()
    }
