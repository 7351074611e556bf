"""What the nodes' inputs offer. It imports on any version of ComfyUI, so that the nodes can always show themselves."""

from collections.abc import Iterable, Mapping
from typing import Any

import comfy.sd
import folder_paths
import torch

from ...offload_core.facade import is_gguf

ALL_MODELS_NODE = "SpillwayAllModels"
NOT_A_CHECKPOINT = "is a GGUF file. Those are for Load With Offload and Load CLIP With Offload."

# The types of link that carry a side model: any but a diffusion model, a text encoder or a VAE.
SIDE_TYPES = (
    *("CONTROL_NET", "MODEL_PATCH", "CLIP_VISION", "UPSCALE_MODEL", "LATENT_UPSCALE_MODEL", "AUDIO_ENCODER"),
    *("STYLE_MODEL", "GLIGEN", "BACKGROUND_REMOVAL", "INTERP_MODEL", "OPTICAL_FLOW", "MOGE_MODEL", "DA3_MODEL"),
    "PHOTOMAKER",
)
MODEL_TYPES = ("MODEL", "CLIP", "VAE", *SIDE_TYPES)

WEIGHT_DTYPES: dict[str, Mapping[str, Any]] = {
    "default": {},
    "fp8_e4m3fn": {"dtype": torch.float8_e4m3fn},
    "fp8_e4m3fn_fast": {"dtype": torch.float8_e4m3fn, "fp8_optimizations": True},
    "fp8_e5m2": {"dtype": torch.float8_e5m2},
}


def clip_types() -> list[str]:
    """Stock's `sdxl` is another name for its default."""
    names = [each.name.lower() for each in getattr(comfy.sd, "CLIPType", ())]
    return [*names[:1], "sdxl", *names[1:]]


def gguf_files_in(folder: str) -> list[str]:
    """By their names within one of ComfyUI's folders, whose own list leaves them out."""
    searched = (folder_paths.recursive_search(root, [".git"])[0] for root in folder_paths.get_folder_paths(folder))
    return sorted({name for names in searched for name in names if is_gguf(name)})


def joined(names: Iterable[str]) -> str:
    return " + ".join(names)
