"""What a patcher must know of its model to put it under the engine, at any time and on any copy."""

from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

import torch

from ...offload_core.facade import Choice, Override, encoding_named, marlin_product, marlin_product_in_bf16


class Kind(Enum):
    MODEL = "model"
    CLIP = "clip"
    VAE = "vae"

    def network_of(self, model: torch.nn.Module) -> torch.nn.Module:
        return model.get_submodule("diffusion_model" if self is Kind.MODEL else "")

    def choice_named(self, weights: str) -> Choice:
        choice = encoding_named(weights)
        is_in_float32 = self is Kind.CLIP and choice.product is marlin_product
        return choice._replace(product=marlin_product_in_bf16) if is_in_float32 else choice

    def patcher_of(self, owner: Any) -> Any:
        return owner if self is Kind.MODEL else owner.patcher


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
    is_gguf: bool = False  # It is cast and patched as by ComfyUI-GGUF, whose own it is if it is adopted.
