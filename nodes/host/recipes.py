"""Each weight's way from file to model, as the stock patcher of this ComfyUI takes it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import comfy.lora
import torch
from comfy.quant_ops import QuantizedTensor

from ...offload_core.layout import Layout
from ...offload_core.weight import Patch, Recipe
from .lora import Arithmetic, PatchList, needs_float32_products

# Dynamic VRAM loads an op up to this size once, with its patches merged and in the file's own type.
_LARGEST_PRELOADED_OP = 16 * 1024
# Full-size temporaries alive at once. Adapters make a product and scale it; requantizing adds noise and a float32 pass.
_FLOAT_PATCH_TEMPORARIES = 2
_REQUANTIZING_TEMPORARIES = 5


class _Owner(NamedTuple):
    """What a parameter's recipe needs to know of its module."""

    model_dtype: torch.dtype | None
    is_op: bool
    is_large_op: bool


class RecipeBook:
    def __init__(self, model: Any, device: torch.device, dynamic: bool) -> None:
        self.compute_dtype: torch.dtype = model.get_dtype_inference()
        self._device = device
        self._dynamic = dynamic
        self._owners: dict[str, _Owner] = {}
        for prefix, module in model.named_modules():
            parameters = dict(module.named_parameters(recurse=False))
            is_op = hasattr(module, "comfy_cast_weights") and next(module.children(), None) is None
            is_large = is_op and Layout(list(parameters.values())).data_bytes > _LARGEST_PRELOADED_OP
            for name in parameters:
                model_dtype = getattr(module, f"{name}_comfy_model_dtype", None)
                owner = _Owner(model_dtype, is_op, is_large and name in ("weight", "bias"))
                self._owners[f"{prefix}.{name}" if prefix else name] = owner

    def for_patches(
        self, stored: Mapping[str, torch.Tensor], patches: Mapping[str, Sequence[Any]], wrappers: Mapping[str, Any]
    ) -> dict[str, Recipe]:
        resized = {
            key: tuple(shape)
            for key in patches.keys() & stored.keys()
            if (shape := comfy.lora.calculate_shape(patches[key], stored[key], key)) != stored[key].shape
        }
        resized_ops = {key.rpartition(".")[0] for key in resized}
        recipes = {}
        for key, tensor in stored.items():
            owner = self._owners[key]
            on_the_fly = owner.is_large_op and key.rpartition(".")[0] not in resized_ops
            keeps_type = isinstance(tensor, QuantizedTensor) or (self._dynamic and owner.is_op and not on_the_fly)
            dtype = None if keeps_type or owner.model_dtype == tensor.dtype else owner.model_dtype
            patch = None
            if patches.get(key):
                patch = self._patch(key, tensor, dtype or tensor.dtype, patches[key], on_the_fly, resized.get(key))
            recipes[key] = Recipe(dtype, patch, self._scratch_bytes(tensor, dtype, patch, key in wrappers))
        return recipes

    def _patch(
        self,
        key: str,
        tensor: torch.Tensor,
        dtype: torch.dtype,
        patches: Sequence[Any],
        on_the_fly: bool,
        new_shape: tuple[int, ...] | None,
    ) -> Patch:
        # With dynamic VRAM off, stock requantizes only when it merges.
        merges = needs_float32_products(patches) or (_is_quantized(tensor, dtype) and not self._dynamic)
        if on_the_fly and not merges:
            arithmetic = Arithmetic.on_the_fly(key, dtype if dtype == torch.float32 else self.compute_dtype)
        else:
            arithmetic = Arithmetic.merged(key, self._device)
        patch_list = PatchList(key, patches, arithmetic)
        layout_key = None
        if new_shape is not None:
            layout_key = repr((key, new_shape))
        elif isinstance(tensor, QuantizedTensor):
            # Requantizing may give scales another shape or type than the file's.
            layout_key = repr((Layout([tensor]).parts, tensor.__tensor_flatten__()[1]))
        return Patch(patch_list.apply, patch_list.operands, layout_key)

    def _scratch_bytes(
        self, tensor: torch.Tensor, dtype: torch.dtype | None, patch: Patch | None, wrapped: bool
    ) -> int:
        model_dtype = dtype or tensor.dtype
        quantized = _is_quantized(tensor, model_dtype)
        cast_for_compute = quantized or model_dtype != self.compute_dtype
        temporaries = cast_for_compute + wrapped
        if patch is not None:
            temporaries += _REQUANTIZING_TEMPORARIES if quantized else _FLOAT_PATCH_TEMPORARIES
        cast_bytes = 0 if dtype is None else dtype.itemsize
        return tensor.numel() * (cast_bytes + temporaries * self.compute_dtype.itemsize)


def _is_quantized(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    return isinstance(tensor, QuantizedTensor) or dtype.itemsize == 1
