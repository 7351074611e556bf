"""Spares a linear ComfyUI's casting where that would change nothing. It takes the host half as long as the product."""

from typing import Any

import comfy.ops
import torch

from ....offload_core.facade import SHORTCUTS


def skip_needless_casts() -> None:
    for ops in (comfy.ops.disable_weight_init, comfy.ops.manual_cast):
        SHORTCUTS[ops.Linear] = _stop_casting_if_alike


def _stop_casting_if_alike(attributes: dict[str, Any], x: Any) -> None:
    """The layer's own forward still casts if it has functions for its weight or bias."""
    if type(x) is torch.Tensor and "forward_comfy_cast_weights" not in attributes:
        weight, bias, kind = attributes["weight"], attributes.get("bias"), (x.dtype, x.device)
        if (weight.dtype, weight.device) == kind and (bias is None or (bias.dtype, bias.device) == kind):
            attributes["comfy_cast_weights"] = False
