"""A node that stands in for a text encoder, so that a workflow runs with a diffusion model alone."""

from typing import Any, ClassVar

import torch

_TEXT_WIDTH_KEYS = ("context_in_dim", "context_dim", "text_dim", "cap_feat_dim", "joint_attention_dim")
_USUAL_TEXT_WIDTH = 4096
_LAYERS_THAT_READ_TEXT = ("txt_in", "context_embedder")
_TEXT_WIDTHS = {"LTXAV": 2 * 3840}  # For the video and for the sound.
_POOLED_WIDTHS = {"SDXL": 1280}  # ComfyUI appends the picture's size to it.


def random_conditioning(model: Any, seed: int, tokens: int) -> list[Any]:
    config, network = model.model.model_config.unet_config, model.model.diffusion_model
    widths = [config.get(key) for key in _TEXT_WIDTH_KEYS]
    widths += [getattr(getattr(network, name, None), "in_features", None) for name in _LAYERS_THAT_READ_TEXT]
    width = next((each for each in widths if each), _USUAL_TEXT_WIDTH)
    width = _TEXT_WIDTHS.get(type(model.model).__name__, width)
    pooled_width = config.get("vec_in_dim") or config.get("adm_in_channels") or 768
    pooled_width = _POOLED_WIDTHS.get(type(model.model).__name__, pooled_width)
    generator = torch.Generator().manual_seed(seed)
    text = torch.randn(1, tokens, width, generator=generator)
    return [[text, {"pooled_output": torch.randn(1, pooled_width, generator=generator)}]]


class RandomConditioning:
    RETURN_TYPES = ("CONDITIONING",)
    FUNCTION = "make"
    CATEGORY = "testing"
    INPUTS: ClassVar = {"model": ("MODEL",), "seed": ("INT", {"default": 0}), "tokens": ("INT", {"default": 32})}

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": cls.INPUTS}

    def make(self, model: Any, seed: int, tokens: int) -> tuple[Any]:
        return (random_conditioning(model, seed, tokens),)


NODE_CLASS_MAPPINGS = {"RandomConditioning": RandomConditioning}
