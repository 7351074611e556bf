"""Refuses a quantized file that does not say which format its layers are in.

ComfyUI would drop such a layer's scales, and then fail on its shape or make a wrong picture. The format cannot be told
from the tensors: one type and shape may have its scales interleaved or not, and its values rotated or not.
"""

import json
from collections.abc import Mapping
from typing import Any

import torch

from ....offload_core.facade import Checkpoint, CheckpointError

_OLD_SCALE, _OLD_MARK = "scale_weight", "scaled_fp8"
_SCALES = ("weight_scale", "weight_scale_2", "weight_scale_inv", _OLD_SCALE)


def refuse_unmarked_scales(path: str, checkpoint: Checkpoint) -> None:
    tensors, listed = checkpoint.tensors, _listed_layers(path, checkpoint.metadata or {})
    old_prefixes = tuple(key.removesuffix(_OLD_MARK) for key in tensors if key.endswith(_OLD_MARK))
    for key, scale in tensors.items():
        layer, _, part = key.rpartition(".")
        if part not in _SCALES or f"{layer}.comfy_quant" in tensors:
            continue
        if part == _OLD_SCALE and key.startswith(old_prefixes):
            continue
        # The metadata may name a layer without the prefix that its tensors have.
        names = layer.split(".")
        if any(".".join(names[first:]) in listed for first in range(len(names))):
            continue
        if _needs(tensors.get(f"{layer}.weight"), scale):
            raise CheckpointError(
                f"{path} is quantized, but does not say how: {layer:.200} has a {part} and no comfy_quant mark. "
                "Use a file that was quantized for ComfyUI."
            )


def _listed_layers(path: str, metadata: Mapping[str, str]) -> set[str]:
    if "_quantization_metadata" not in metadata:
        return set()
    try:
        return set(json.loads(metadata["_quantization_metadata"])["layers"])
    except (ValueError, TypeError, LookupError, RecursionError):
        raise CheckpointError(f"{path} is damaged: its _quantization_metadata lists no layers.") from None


def _needs(weight: Any, scale: Any) -> bool:
    """Whether the weight is wrong without this scale. One may be left over from a conversion, or be all ones."""
    if not (isinstance(weight, torch.Tensor) and isinstance(scale, torch.Tensor)):
        return False
    if weight.is_floating_point():
        return weight.itemsize == 1 and not bool((scale.float() == 1).all())
    return True
