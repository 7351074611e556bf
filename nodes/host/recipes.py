"""Each weight's way from file to model, as the stock patcher of this ComfyUI takes it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import comfy.lora
import torch
from comfy.quant_ops import QuantizedTensor

from ...offload_core.encodings.tensor import EncodedWeight
from ...offload_core.layout import Layout
from ...offload_core.recipe import Patch, Recipe
from .lora import Arithmetic, PatchList, needs_float32
from .low_rank import low_rank_branch

# Dynamic VRAM loads an op up to this size once, with its patches merged and in the file's own type.
LARGEST_PRELOADED_OP = 16 * 1024
# Full-size temporaries alive at once. Adapters make a product and scale it; requantizing adds noise and a float32 pass.
_FLOAT_PATCH_TEMPORARIES = 2
_REQUANTIZING_TEMPORARIES = 5


class _Owner(NamedTuple):
    """What a parameter's recipe needs to know of its module."""

    model_dtype: torch.dtype | None
    is_op: bool
    is_large_op: bool


class RecipeBook:
    def __init__(self, model: Any, device: torch.device, dynamic: bool, compute_dtype: torch.dtype) -> None:
        self.compute_dtype = compute_dtype
        self._device = device
        self._dynamic = dynamic
        self._owners: dict[str, _Owner] = {}
        for prefix, module in model.named_modules():
            parameters = dict(module.named_parameters(recurse=False))
            is_op = hasattr(module, "comfy_cast_weights") and next(module.children(), None) is None
            is_large = is_op and Layout(list(parameters.values())).data_bytes > LARGEST_PRELOADED_OP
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
            if isinstance(tensor, EncodedWeight):
                recipes[key] = self._for_encoded(key, tensor, patches.get(key, ()), resized.get(key), key in wrappers)
                continue
            owner = self._owners[key]
            on_the_fly = owner.is_large_op and key.rpartition(".")[0] not in resized_ops
            keeps_type = isinstance(tensor, QuantizedTensor) or (self._dynamic and owner.is_op and not on_the_fly)
            dtype = None if keeps_type or owner.model_dtype == tensor.dtype else owner.model_dtype
            patch = arithmetic = None
            if patches.get(key):
                arithmetic = self._arithmetic(key, tensor, dtype or tensor.dtype, patches[key], on_the_fly)
                is_plain = tensor.dim() == 2 and low_rank_branch(patches[key], tensor.shape) is not None
                patch = _patch(key, tensor, PatchList(key, patches[key], arithmetic, is_plain), resized.get(key))
            wrapped = key in wrappers
            recipes[key] = Recipe(dtype, patch, self._scratch_bytes(tensor, dtype, arithmetic, wrapped), wrapped)
        return recipes

    def _for_encoded(
        self, key: str, tensor: torch.Tensor, patches: Sequence[Any], new_shape: tuple[int, ...] | None, wrapped: bool
    ) -> Recipe:
        dtype, patch, arithmetic = self.compute_dtype, None, None
        if patches:
            arithmetic = self._arithmetic(key, tensor, dtype, patches, on_the_fly=True)
            branch = low_rank_branch(patches, tensor.shape)
            patch_list = PatchList(key, patches, arithmetic, is_plain=branch is not None)
            patch = Patch(patch_list.apply, patch_list.operands, branch=branch, shape=new_shape)
            arithmetic = arithmetic if wrapped or branch is None else None
        decoded = torch.empty(new_shape or tensor.shape, dtype=dtype, device="meta")
        return Recipe(dtype, patch, self._scratch_bytes(decoded, None, arithmetic, wrapped))

    def _arithmetic(
        self, key: str, tensor: torch.Tensor, dtype: torch.dtype, patches: Sequence[Any], on_the_fly: bool
    ) -> Arithmetic:
        if needs_float32(patches):
            return Arithmetic.float32(key)
        # With dynamic VRAM off, stock requantizes only when it merges.
        if on_the_fly and (self._dynamic or not _is_quantized(tensor, dtype)):
            return Arithmetic.on_the_fly(key, dtype if dtype == torch.float32 else self.compute_dtype)
        return Arithmetic.merged(key, self._device)

    def _scratch_bytes(
        self, tensor: torch.Tensor, cast: torch.dtype | None, arithmetic: Arithmetic | None, wrapped: bool
    ) -> int:
        model_dtype = cast or tensor.dtype
        quantized = _is_quantized(tensor, model_dtype)
        copies_in_layer = (quantized or model_dtype != self.compute_dtype) + wrapped
        bytes_each = (0 if cast is None else cast.itemsize) + copies_in_layer * self.compute_dtype.itemsize
        if arithmetic is not None:
            temporaries = _REQUANTIZING_TEMPORARIES if quantized else _FLOAT_PATCH_TEMPORARIES
            temporaries += arithmetic.weight_dtype != model_dtype
            bytes_each += temporaries * arithmetic.product_dtype.itemsize
        return tensor.numel() * bytes_each


def _patch(key: str, tensor: torch.Tensor, patch_list: PatchList, new_shape: tuple[int, ...] | None) -> Patch:
    layout_key = None
    if new_shape is not None:
        layout_key = repr((key, new_shape))
    elif isinstance(tensor, QuantizedTensor):
        # Requantizing may give scales another shape or type than the file's.
        layout_key = repr((Layout([tensor]).parts, tensor.__tensor_flatten__()[1]))
    return Patch(patch_list.apply, patch_list.operands, layout_key)


def _is_quantized(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    return isinstance(tensor, QuantizedTensor) or dtype.itemsize == 1
