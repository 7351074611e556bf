"""Each weight's way from file to model, as the stock patcher of this ComfyUI takes it."""

import dataclasses
import functools
import typing
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import comfy.lora
import comfy.model_management
import comfy.ops
import torch
from comfy.quant_ops import QuantizedTensor

from ....offload_core.facade import (
    EncodedWeight,
    Layout,
    Override,
    Patch,
    Recipe,
    Stored,
    gguf_kind,
    is_plain,
    named_modules,
)
from ..gguf.layers import DECODES_AT_USE
from ..origin import Kind, Origin
from .hooks import with_hooks
from .lora import Arithmetic, PatchList, needs_float32
from .low_rank import low_rank_branch, low_rank_terms

# Dynamic VRAM loads an op up to this size once, with its patches merged and in the file's own type.
LARGEST_PRELOADED_OP = 16 * 1024
# Full-size temporaries alive at once. Adapters make a product and scale it; requantizing adds noise and a float32 pass.
_FLOAT_PATCH_TEMPORARIES = 2
_REQUANTIZING_TEMPORARIES = 5
# A text encoder's largest layers, and the only ones that never see float32 on a card with bf16: the output layer of
# generating, which may be the token table, and LTX-2's projection.
_ENCODERS_ENDS = {"embed_tokens", "lm_head", "text_embedding_projection"}


class CastsItself(Override):
    """An op's method that is given the weight in its file's type."""


class _Owner(NamedTuple):
    """What a parameter's recipe needs to know of its module."""

    model_dtype: torch.dtype | None
    is_op: bool
    is_large_op: bool
    multiplies_quantized: bool  # If so, a patched weight must be rounded to its own format again.
    casts_to_its_input: bool
    decodes_at_use: bool
    is_table: bool
    compute_dtype: torch.dtype  # Of the copy that its layer makes, if the weight is in another type.


class RecipeBook:
    def __init__(
        self, model: Any, device: torch.device, origin: Origin, compute_dtype: torch.dtype, has_hooks: bool
    ) -> None:
        """A run that `has_hooks` is without dynamic VRAM in stock, and merges its patches."""
        self._has_hooks = has_hooks
        self.compute_dtype = compute_dtype
        self._device = device
        self._dynamic, self._is_gguf = origin.dynamic, origin.is_gguf
        self._owners: dict[str, _Owner] = {}
        has_bf16_ends = origin.kind is Kind.CLIP and comfy.model_management.should_use_bf16(device)
        for prefix, module in named_modules(model):
            parameters = dict(module.named_parameters(recurse=False))
            is_op = hasattr(module, "comfy_cast_weights") and next(module.children(), None) is None
            is_large = is_op and Layout(list(parameters.values())).data_bytes > LARGEST_PRELOADED_OP
            casts_itself = isinstance(vars(module).get("forward_comfy_cast_weights"), CastsItself)
            for name in parameters:
                self._owners[f"{prefix}.{name}" if prefix else name] = _Owner(
                    None if casts_itself else getattr(module, f"{name}_comfy_model_dtype", None),
                    is_op,
                    is_large and name in ("weight", "bias"),
                    name == "weight" and _multiplies_quantized(module),
                    is_op and _casts_to_its_input(module),
                    name == "weight" and DECODES_AT_USE in vars(module),
                    isinstance(module, torch.nn.Embedding),
                    torch.bfloat16 if has_bf16_ends and _ENCODERS_ENDS & {*prefix.split(".")} else compute_dtype,
                )

    def for_patches(
        self, stored: Mapping[str, Stored], patches: Mapping[str, Sequence[Any]], wrappers: Mapping[str, Any]
    ) -> dict[str, Recipe]:
        resized = {
            key: tuple(shape)
            for key in patches.keys() & stored.keys()
            if (shape := comfy.lora.calculate_shape(patches[key], stored[key].tensor, key)) != stored[key].tensor.shape
        }
        resized_ops = {key.rpartition(".")[0] for key in resized}
        recipes = {}
        for key, each in stored.items():
            own, new_shape, wrapped = patches.get(key, ()), resized.get(key), key in wrappers
            if gguf_kind(each.tensor) and typing.cast(EncodedWeight, each.tensor).spec.product is None:
                recipes[key] = self._for_gguf(key, each.tensor, self._owners[key], own, new_shape, wrapped)
            elif isinstance(each.tensor, EncodedWeight):
                recipes[key] = self._for_encoded(key, each.tensor, own, new_shape, wrapped)
            else:
                owner = self._owners[key]
                owner = owner._replace(is_large_op=False) if key.rpartition(".")[0] in resized_ops else owner
                recipes[key] = self._for_stored(key, each, owner, own, new_shape, wrapped)
        return recipes

    def for_hooks(
        self,
        stored: Mapping[str, Stored],
        patches: Mapping[str, Sequence[Any]],
        wrappers: Mapping[str, Any],
        hook_patches: Mapping[str, Sequence[Any]],
    ) -> dict[str, Recipe]:
        """For the weights that the hooks change. On a quantized one, which stock cannot hook, they join its patches."""
        hooked = {key: stored[key] for key in hook_patches if key in stored}
        plain = [key for key, each in hooked.items() if is_plain(each.tensor) and not self._is_gguf]
        joined = {key: [*patches.get(key, ()), *hook_patches[key]] for key in hooked.keys() - plain}
        recipes = self.for_patches(hooked, {**patches, **joined}, wrappers)
        return recipes | {key: with_hooks(key, hooked[key].tensor, recipes[key], hook_patches[key]) for key in plain}

    def _for_stored(
        self,
        key: str,
        stored: Stored,
        owner: _Owner,
        patches: Sequence[Any],
        new_shape: tuple[int, ...] | None,
        wrapped: bool,
        input_dtype: torch.dtype | None = None,
    ) -> Recipe:
        tensor = stored.tensor
        keeps_files_type = owner.is_op and not (owner.is_large_op or self._has_hooks)
        is_cast_on_arrival = self._dynamic and not keeps_files_type and is_plain(tensor)
        model_dtype = (is_cast_on_arrival and owner.model_dtype) or stored.plain_dtype
        cast = None if model_dtype == tensor.dtype else model_dtype
        if not patches:
            return Recipe(cast, None, self._scratch_bytes(tensor, cast, None, wrapped, owner.compute_dtype), wrapped)
        input_dtype = input_dtype or (model_dtype if model_dtype == torch.float32 else self.compute_dtype)
        arithmetic = self._arithmetic(key, tensor, model_dtype, patches, owner, input_dtype)
        terms = low_rank_terms(patches, tensor.shape) if tensor.dim() == 2 else None
        patch = _patch(key, tensor, PatchList(key, patches, arithmetic, terms), new_shape)
        recipe = Recipe(cast, patch, self._scratch_bytes(tensor, cast, arithmetic, wrapped), wrapped, input_dtype)
        if not (arithmetic.is_in_type_of_input and owner.casts_to_its_input):
            return recipe
        for_input = functools.partial(self._for_stored, key, stored, owner, patches, new_shape, wrapped)
        return dataclasses.replace(recipe, for_input=for_input)

    def _for_encoded(
        self, key: str, tensor: torch.Tensor, patches: Sequence[Any], new_shape: tuple[int, ...] | None, wrapped: bool
    ) -> Recipe:
        dtype, patch, arithmetic = self.compute_dtype, None, None
        if patches:
            arithmetic = Arithmetic.float32(key) if needs_float32(patches) else Arithmetic.on_the_fly(key, dtype)
            terms = low_rank_terms(patches, tensor.shape)
            branch, patch_list = terms and low_rank_branch(terms), PatchList(key, patches, arithmetic, terms)
            patch = Patch(patch_list.apply, patch_list.operands, branch=branch or None, shape=new_shape)
            arithmetic = arithmetic if wrapped or not branch else None
        decoded = torch.empty(new_shape or tensor.shape, dtype=dtype, device="meta")
        return Recipe(dtype, patch, self._scratch_bytes(decoded, None, arithmetic, wrapped))

    def _for_gguf(
        self,
        key: str,
        tensor: torch.Tensor,
        owner: _Owner,
        patches: Sequence[Any],
        new_shape: tuple[int, ...] | None,
        wrapped: bool,
        input_dtype: torch.dtype | None = None,
    ) -> Recipe:
        """It is decoded straight to the type of its layer's input, and patched in that."""
        dtype, patch, arithmetic = tensor.dtype if owner.is_table else input_dtype or self.compute_dtype, None, None
        if patches:
            arithmetic = Arithmetic.as_gguf(None if owner.is_table else dtype)
            terms = low_rank_terms(patches, tensor.shape) if tensor.dim() == 2 else None
            patch_list = PatchList(key, patches, arithmetic, terms)
            patch = Patch(patch_list.apply, patch_list.operands, shape=new_shape)
        decoded = torch.empty(new_shape or tensor.shape, dtype=self.compute_dtype, device="meta")
        for_input = functools.partial(self._for_gguf, key, tensor, owner, patches, new_shape, wrapped)
        scratch_bytes = self._scratch_bytes(decoded, None, arithmetic, wrapped)
        return Recipe(dtype, patch, scratch_bytes, wrapped, dtype, for_input if owner.casts_to_its_input else None)

    def _arithmetic(
        self,
        key: str,
        tensor: torch.Tensor,
        dtype: torch.dtype,
        patches: Sequence[Any],
        owner: _Owner,
        input_dtype: torch.dtype,
    ) -> Arithmetic:
        """Where stock's depends on whether the weight is resident, this is what it does to one that streams."""
        if self._is_gguf and is_plain(tensor):
            at_use = owner.decodes_at_use and owner.casts_to_its_input
            return Arithmetic.as_gguf(input_dtype if at_use else None)._replace(
                rounds_back=not at_use or dtype == input_dtype
            )
        if needs_float32(patches):
            return Arithmetic.float32(key)
        if self._has_hooks or not owner.is_large_op or streams_nothing_on(self._device):
            return Arithmetic.merged(key, self._device)
        arithmetic = Arithmetic.on_the_fly(key, input_dtype)
        if not (owner.multiplies_quantized and _is_quantized(tensor, dtype)):
            # Not rounding the sum to the weight's own type is quicker, and more exact.
            is_in_type = is_plain(tensor) and dtype == input_dtype
            return arithmetic._replace(rounds_back=is_in_type or not owner.casts_to_its_input)
        if not self._dynamic:  # Stock then requantizes only when it merges.
            return Arithmetic.merged(key, self._device)
        if is_plain(tensor):
            fixed = comfy.model_management.lora_compute_dtype(self._device)
            return Arithmetic.on_the_fly(key, fixed)._replace(is_in_type_of_input=False)
        return arithmetic

    def _scratch_bytes(
        self,
        tensor: torch.Tensor,
        cast: torch.dtype | None,
        arithmetic: Arithmetic | None,
        wrapped: bool,
        compute_dtype: torch.dtype | None = None,
    ) -> int:
        model_dtype, compute_dtype = cast or tensor.dtype, compute_dtype or self.compute_dtype
        quantized = _is_quantized(tensor, model_dtype)
        copies_in_layer = (quantized or model_dtype != compute_dtype) + wrapped
        bytes_each = (0 if cast is None else cast.itemsize) + copies_in_layer * compute_dtype.itemsize
        if arithmetic is not None:
            temporaries = (
                _REQUANTIZING_TEMPORARIES if quantized and arithmetic.rounds_back else _FLOAT_PATCH_TEMPORARIES
            )
            temporaries += arithmetic.rounds_back and arithmetic.weight_dtype != model_dtype
            bytes_each += temporaries * arithmetic.product_dtype.itemsize
        return tensor.numel() * bytes_each


def _patch(key: str, tensor: torch.Tensor, patch_list: PatchList, new_shape: tuple[int, ...] | None) -> Patch:
    if not patch_list.arithmetic.rounds_back:
        return Patch(patch_list.apply, patch_list.operands, widens_to=patch_list.arithmetic.weight_dtype)
    layout_key = None
    if new_shape is not None:
        layout_key = repr((key, new_shape))
    elif isinstance(tensor, QuantizedTensor):
        # Requantizing may give scales another shape or type than the file's.
        layout_key = repr(
            (
                Layout([tensor]).parts,
                tensor.__tensor_flatten__()[1],
                patch_list.arithmetic.weight_dtype,
                patch_list.arithmetic.is_in_type_of_input,
            )
        )
    return Patch(patch_list.apply, patch_list.operands, layout_key)


def streams_nothing_on(device: torch.device) -> bool:
    """Whether stock loads every model whole on this device, and so always merges patches."""
    return device.type == "cpu"


def _casts_to_its_input(op: Any) -> bool:
    """A table's input has no float type. A layer that can be quantized casts whatever its switch says."""
    return not isinstance(op, torch.nn.Embedding) and bool(op.comfy_cast_weights or hasattr(op, "_full_precision_mm"))


def _multiplies_quantized(op: Any) -> bool:
    if isinstance(op, comfy.ops.fp8_ops.Linear):
        return not (op.weight_function or op.bias_function)
    is_decoded = getattr(op, "_full_precision_mm", False) or getattr(op, "comfy_force_cast_weights", False)
    return getattr(op, "layout_type", None) is not None and not (is_decoded or op.weight_function or op.bias_function)


def _is_quantized(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    return isinstance(tensor, QuantizedTensor) or dtype.itemsize == 1
