"""What a patcher must know of its model to put it under the engine, at any time and on any copy."""

from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

import torch

from ...offload_core.facade import Override, Packing


class Kind(Enum):
    MODEL = "model"
    CLIP = "clip"
    VAE = "vae"

    def network_of(self, model: torch.nn.Module) -> torch.nn.Module:
        return model.get_submodule("diffusion_model" if self is Kind.MODEL else "")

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
    packing: Packing | None = None
    is_gguf: bool = False  # It is cast and patched as by ComfyUI-GGUF, whose own it is if it is adopted.
