"""Qwen2.5-VL's vision tower, which llama.cpp keeps in a second file, the `mmproj`."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from ....offload_core.facade import CheckpointError, GgufTensor, is_gguf
from .tensors import UnusableError, as_tensor, opened_gguf

logger = logging.getLogger(__name__)

_PATCHES, _OUTPUT = "v.patch_embd.weight", "mm.2.weight"
_OUTER = {"mm.0": "merger.mlp.0", "mm.2": "merger.mlp.2", "v.post_ln": "merger.ln_q"}
_INNER = {
    **{f"ffn_{each}": f"mlp.{each}_proj" for each in ("gate", "up", "down")},
    **{"attn_qkv": "attn.qkv", "attn_out": "attn.proj", "ln1": "norm1", "ln2": "norm2"},
}
# The words of a file's name that say how it is stored, or nothing at all.
_NOT_THE_MODELS_NAME = re.compile(r"(?<![a-z0-9])(mmproj|model|ud|i1|b?fp?(16|32)|i?q\d(_[a-z0-9]{1,3})*)(?![a-z0-9])")


def vision_tower_for(encoder: Path, width: int, chosen: Sequence[Path]) -> dict[str, torch.Tensor]:
    path = chosen[0] if chosen else _tower_beside(encoder)
    logger.info("Spillway: the vision tower of %s is %s.", encoder.name, path.name)
    with opened_gguf(path) as file:
        stored = file.tensors
        if _OUTPUT not in stored or stored[_OUTPUT].shape[0] != width or f"{_PATCHES}.1" not in stored:
            raise UnusableError(f"is not the vision tower of {encoder.name}. Use the mmproj of Qwen2.5-VL 7B")
        # The file has a 2-D convolution for each of two frames.
        frames = [as_tensor(stored[name], torch.float32).float() for name in (_PATCHES, f"{_PATCHES}.1")]
        state = {"patch_embed.proj.weight": torch.stack(frames, dim=2)}
        for name, each in stored.items():
            layer, _, role = name.rpartition(".")
            block, inner = match.groups() if (match := re.fullmatch(r"v\.blk\.(\d+)\.(\w+)", layer)) else (None, None)
            if layer in _OUTER:
                state[f"{_OUTER[layer]}.{role}"] = as_tensor(each, torch.float16)
            elif inner in _INNER:
                state[f"blocks.{block}.{_INNER[inner]}.{role}"] = as_tensor(each, torch.float16)
            elif inner == "attn_q":
                thirds = [stored.get(f"v.blk.{block}.attn_{third}.{role}") for third in "qkv"]
                state[f"blocks.{block}.attn.qkv.{role}"] = _joined(thirds)
        return {f"visual.{name}": tensor for name, tensor in state.items()}


def _joined(thirds: Sequence[GgufTensor | None]) -> torch.Tensor:
    """In RAM, and in the types that ComfyUI-GGUF gives them."""
    values = []
    for each in thirds:
        if each is None:
            raise UnusableError("is damaged: it lacks a part of a block's attention")
        is_float = each.kind in ("F16", "F32") or len(each.shape) < 2
        dtype = torch.float16 if is_float else torch.bfloat16
        values.append(as_tensor(each, dtype).to(dtype))
    return torch.cat(values)


def _tower_beside(encoder: Path) -> Path:
    """One that is named after the encoder or, as some publishers have it, after nothing."""
    towers = sorted(each for each in encoder.parent.iterdir() if is_gguf(each) and "mmproj" in each.name.lower())
    own = _models_name(encoder)
    named = [each for each in towers if _models_name(each) == own] or [
        each for each in towers if own and own in _models_name(each)
    ]
    if found := named or [each for each in towers if not _models_name(each)]:
        return found[0]
    raise CheckpointError(
        f"{encoder} needs its vision tower, and no mmproj file of that name is in its folder. "
        f"Save it there as {encoder.stem}-mmproj.gguf, or choose it as a further file of the loader."
    )


def _models_name(path: Path) -> str:
    return re.sub(r"[\W_]", "", _NOT_THE_MODELS_NAME.sub("", path.stem.lower()))
