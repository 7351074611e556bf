"""Puts a GGUF file's tensors into a model's layers in the types, and with the marks, that ComfyUI-GGUF's would have."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from ....offload_core.facade import gguf_kind, is_plain, with_gguf_spec

LONG_TABLE = 64 * 1024  # In rows.
# On a layer whose weight ComfyUI-GGUF decodes at every use, which includes BF16. Its patches are added then too.
DECODES_AT_USE = "_spillway_decodes_at_use"


def addresses_of_bf16(states: Iterable[Mapping[str, torch.Tensor]]) -> set[int]:
    tensors = (each for state in states for each in state.values())
    return {each.data_ptr() for each in tensors if is_plain(each) and each.dtype == torch.bfloat16}


def fit_shapes(module: Any, state: dict[str, torch.Tensor], prefix: str) -> None:
    """Call before a module loads its tensors. llama.cpp drops leading sizes of 1, and pads or trims vocabularies."""
    for name, own in (module._parameters | module._buffers).items():
        given = state.get(prefix + name)
        is_matrix = name == "weight" and isinstance(module, torch.nn.Linear)
        wanted = (module.out_features, module.in_features) if is_matrix else None if own is None else own.shape
        if given is None or wanted is None or given.shape == wanted:
            continue
        if _is_long_table(module) and given.shape[1:] == wanted[1:]:
            module._parameters[name] = torch.nn.Parameter(own.new_empty(given.shape, device="meta"), False)
        elif _without_ones(given.shape) == _without_ones(wanted) or _is_merged(given.shape, wanted):
            state[prefix + name] = with_gguf_spec(given, shape=wanted) if gguf_kind(given) else given.reshape(wanted)


def settle_types(model: torch.nn.Module, bf16: Collection[int], dynamic: bool, dtype: torch.dtype | None) -> None:
    """Call once the model is loaded. `dtype` is what its quantized weights are to read as, if not what they do now."""
    for module in model.modules():
        weight = module._parameters.get("weight")
        is_op = hasattr(module, "comfy_cast_weights")
        decodes = is_op and weight is not None and bool(gguf_kind(weight) or _lies_at(weight, bf16))
        if decodes:
            vars(module)[DECODES_AT_USE] = True
        is_assigned = decodes or (is_op and isinstance(module, torch.nn.Linear)) or _is_long_table(module)
        # torch's own layers cast nothing, so they get the model's type even where ComfyUI-GGUF would fail.
        keeps_files_type = is_assigned or (dynamic and (is_op or weight is None or not _is_torchs(module)))
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is None:
                continue
            if keeps_files_type:
                setattr(module, f"{name}_comfy_model_dtype", tensor.dtype)
            if gguf_kind(tensor):
                _replace_blocks(module, name, tensor, dtype)
            elif is_assigned:
                tensor.requires_grad_(False)


def _replace_blocks(module: Any, name: str, tensor: torch.Tensor, dtype: torch.dtype | None) -> None:
    with torch.inference_mode(False):
        blocks = with_gguf_spec(tensor, dtype=dtype)
        if name in module._parameters:
            module._parameters[name] = blocks.as_parameter()
        else:
            module._buffers[name] = blocks.decoded()


def _is_long_table(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Embedding) and module.num_embeddings >= LONG_TABLE


def _is_torchs(module: torch.nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.")


def _lies_at(weight: torch.Tensor, addresses: Collection[int]) -> bool:
    return is_plain(weight) and not weight.is_meta and weight.data_ptr() in addresses


def _without_ones(shape: Iterable[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _is_merged(given: torch.Size, wanted: tuple[int, ...]) -> bool:
    """Whether its leading sizes were merged, to make four."""
    return len(wanted) > 4 and given == (math.prod(wanted[:-3]), *wanted[-3:])
