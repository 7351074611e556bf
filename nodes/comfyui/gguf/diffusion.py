"""A GGUF file as the state dict of a diffusion model. ComfyUI then detects it, whatever the file calls itself."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import torch

from ....offload_core.facade import Checkpoint, GgufTensor
from .tensors import TOKEN_TABLE, UnusableError, as_tensor, is_vision_tower, opened_gguf

_PREFIX = "model.diffusion_model."
_SD1_TEXT_WIDTH = 768


def diffusion_model_in(path: Path) -> Checkpoint:
    with opened_gguf(path) as file:
        if TOKEN_TABLE in file.tensors or is_vision_tower(file):
            raise UnusableError(
                "is a language model or a part of one, and not a diffusion model. "
                "Move it to models/text_encoders, and use Load CLIP With Offload"
            )
        stored = {name.removeprefix(_PREFIX): each for name, each in file.tensors.items() if name.startswith(_PREFIX)}
        stored = stored or file.tensors
        dtype, linear = _nominal_type(stored), _has_linear_projections(stored)
        tensors = {
            name: as_tensor(each._replace(shape=_true_shape(name, stored, linear)), dtype)
            for name, each in stored.items()
        }
        # Some models, such as LTX-2, are told apart by this.
        config = file.field("config")
        return Checkpoint(tensors, {"config": config} if isinstance(config, str) else None)


def _nominal_type(stored: Mapping[str, GgufTensor]) -> torch.dtype:
    """ComfyUI prefers fp16 for a file that is mostly that. ComfyUI-GGUF shows it all but F16 and F32 as bytes."""
    counts: Counter[str] = Counter()
    for kind, _, data in stored.values():
        counts[kind if kind in ("F16", "F32") else "bytes"] += len(data) // {"F16": 2, "F32": 4}.get(kind, 1)
    return torch.float16 if counts and counts.most_common(1)[0][0] == "F16" else torch.bfloat16


def _has_linear_projections(stored: Mapping[str, GgufTensor]) -> bool:
    """Of Stable Diffusion's UNets, only those of version 1 lead into their transformers by convolutions."""
    widths = {each.shape[-1] for name, each in stored.items() if name.endswith(".attn2.to_k.weight")}
    return "input_blocks.0.0.weight" in stored and bool(widths) and _SD1_TEXT_WIDTH not in widths


def _true_shape(name: str, stored: Mapping[str, GgufTensor], has_linear_projections: bool) -> tuple[int, ...]:
    """Undo what stable-diffusion.cpp does to the shapes by which ComfyUI detects a model."""
    shape, bias = stored[name].shape, stored.get(name.removesuffix("weight") + "bias")
    if len(shape) != 4 or not name.endswith(".weight"):
        return shape
    if has_linear_projections and name.endswith((".proj_in.weight", ".proj_out.weight")) and shape[2:] == (1, 1):
        return shape[:2]
    # It knows four dimensions at most, so it merges a 3-D convolution's outputs and inputs.
    outputs = shape[0] if bias is None else bias.shape[-1]
    is_merged = outputs not in shape[:2] and shape[0] % outputs == 0
    return (outputs, shape[0] // outputs, *shape[1:]) if is_merged else shape
