"""What a patcher must know of its model to put it under the engine, at any time and on any copy."""

from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

import comfy.sd
import torch
from comfy.model_patcher import ModelPatcher

from ...offload_core.facade import Choice, Override, encoding_named, marlin_product, marlin_product_in_bf16


def patchers_in(owner: Any) -> dict[str, Any]:
    """By attribute. ComfyUI manages a model's memory through its patcher, wherever that is kept."""
    return {name: each for name, each in getattr(owner, "__dict__", {}).items() if isinstance(each, ModelPatcher)}


class Kind(Enum):
    MODEL = "model"
    CLIP = "clip"
    VAE = "vae"
    SIDE = "side"

    @classmethod
    def of(cls, owner: Any) -> "Kind | None":
        """None for what is no model that ComfyUI manages."""
        if isinstance(owner, ModelPatcher):
            return cls.MODEL if hasattr(owner.model, "diffusion_model") else cls.SIDE
        if isinstance(owner, comfy.sd.CLIP | comfy.sd.VAE):
            return cls.CLIP if isinstance(owner, comfy.sd.CLIP) else cls.VAE
        return cls.SIDE if len(patchers_in(owner)) == 1 else None

    def network_of(self, model: torch.nn.Module) -> torch.nn.Module:
        return model.get_submodule("diffusion_model" if self is Kind.MODEL else "")

    def choice_named(self, weights: str) -> Choice:
        choice = encoding_named(weights)
        is_in_float32 = self is Kind.CLIP and choice.product is marlin_product
        return choice._replace(product=marlin_product_in_bf16) if is_in_float32 else choice

    def patcher_of(self, owner: Any) -> Any:
        if isinstance(owner, ModelPatcher):
            return owner
        return next(iter(patchers_in(owner).values())) if self is Kind.SIDE else owner.patcher


class Origin(NamedTuple):
    kind: Kind
    name: str
    stock_class: Any  # Of the patcher that the loader made. It says how stock would cast and patch.
    dynamic: bool
    compute_dtype: torch.dtype | None  # A diffusion model has none of its own, since a patch may change it.
    override_methods: Callable[[torch.nn.Module, bool], list[Override]]
    is_adopted: bool = False  # Stock patchers share its module.
    paths: tuple[str, ...] = ()  # Files in which an adopted model's weights may be found.
    quantized_to: str | None = None  # The `weights` with which our loader has replaced the module's own.
    enclose_forward: Callable[[torch.nn.Module], Override] | None = None  # Goes around the engine's own.
    is_gguf: bool = False  # It is cast and patched as by ComfyUI-GGUF, whose own it is if it is adopted.
