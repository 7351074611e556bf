"""Spares a linear ComfyUI's casting where that would change nothing. It takes the host half as long as the product."""

import functools
from typing import Any

import comfy.ops
import torch

from ....offload_core.facade import SHORTCUTS

_OPS = vars(comfy.ops)


def skip_needless_casts() -> None:
    for ops in (comfy.ops.disable_weight_init, comfy.ops.manual_cast):
        SHORTCUTS[ops.Linear] = functools.partial(_stop_casting_if_alike, ops.Linear)


def _stop_casting_if_alike(layer_class: Any, attributes: dict[str, Any], x: Any) -> None:
    """The layer's own forward still casts if it has functions for its weight or bias."""
    casting = attributes.get("forward_comfy_cast_weights", layer_class.forward_comfy_cast_weights)
    if type(x) is torch.Tensor and _is_stocks(casting) and _is_stocks(_OPS.get("cast_bias_weight")):
        weight, bias, kind = attributes["weight"], attributes.get("bias"), (x.dtype, x.device)
        if (weight.dtype, weight.device) == kind and (bias is None or (bias.dtype, bias.device) == kind):
            attributes["comfy_cast_weights"] = False


def _is_stocks(function: object) -> bool:
    """A pack that replaces it may do more than cast. Its wrapper can copy the name, but not the globals."""
    return getattr(function, "__globals__", None) is _OPS
