"""A text encoder under the engine."""

import contextlib
import dataclasses
import weakref
from collections import Counter
from typing import Any

import comfy.sd
import torch
from comfy.quant_ops import QuantizedTensor

from ...offload_core import look_up_on_cpu
from ...offload_core.sizes import MIB
from ...offload_core.tables import gather_before_forward, plain_rows
from .patcher import SpillwayPatcher
from .recipes import LARGEST_PRELOADED_OP
from .runs import StepMethod, running

# Tables of positions are shorter, and are read whole.
_FEWEST_TOKENS = 16384
_USUAL_ACTIVATION_BYTES = 512 * MIB


def prepare_text_encoder(model: torch.nn.Module, dynamic: bool) -> None:
    uses = Counter(id(each) for module in model.modules() for each in module._parameters.values())
    for op in (op for op in model.modules() if isinstance(op, torch.nn.Embedding) and op.max_norm is None):
        if op.num_embeddings >= _FEWEST_TOKENS:
            if uses[id(op.weight)] == 1:  # A tied table is read whole by its other layer.
                gather_before_forward(look_up_on_cpu(op), _rows)
        elif dynamic and hasattr(op, "comfy_cast_weights") and op.weight.nbytes > LARGEST_PRELOADED_OP:
            _cast_only_when_called(op)
    StepMethod(model, "encode_token_weights")
    if hasattr(model, "generate"):
        StepMethod(model, "generate", traced=False)


class OffloadedCLIP(comfy.sd.CLIP):
    def __init__(self, like: Any, patcher: SpillwayPatcher) -> None:
        self.__dict__.update(vars(like), patcher=patcher, cond_stage_model=patcher.model)
        self.tokenizer_options = dict(like.tokenizer_options)

    def clone(self, *args: Any, **kwargs: Any) -> "OffloadedCLIP":
        plain = super().clone(*args, **kwargs)
        return OffloadedCLIP(plain, plain.patcher)

    def encode_from_tokens(self, tokens: Any, *args: Any, **kwargs: Any) -> Any:
        with self._running(tokens):
            return super().encode_from_tokens(tokens, *args, **kwargs)

    def encode_from_tokens_scheduled(self, tokens: Any, *args: Any, **kwargs: Any) -> Any:
        with self._running(tokens):
            return super().encode_from_tokens_scheduled(tokens, *args, **kwargs)

    def generate(self, tokens: Any, *args: Any, **kwargs: Any) -> Any:
        with self._running(tokens):
            return super().generate(tokens, *args, **kwargs)

    def get_sd(self) -> dict[str, torch.Tensor]:
        return {**self.patcher.model_state_dict_for_saving(), **self.tokenizer.state_dict()}

    def _running(self, tokens: Any) -> contextlib.AbstractContextManager[None]:
        if hasattr(self.cond_stage_model, "spillway"):  # Select CLIP Device swaps the patcher's model, and not this.
            self.cond_stage_model: Any = self.patcher.model
        groups = list(tokens.values()) if isinstance(tokens, dict) else [tokens]
        lengths = tuple(len(row) for rows in groups if isinstance(rows, list) for row in rows if isinstance(row, list))
        # A picture is one token here, and thousands in the model.
        pictures = tuple(each["data"].shape for each in _embedded(groups) if torch.is_tensor(each.get("data")))
        estimate = getattr(self.cond_stage_model, "memory_estimation_function", None)
        guess = 0 if estimate is None else int(estimate(tokens, device=self.patcher.load_device))
        return running(self.patcher, (lengths, pictures), max(guess, _USUAL_ACTIVATION_BYTES))


def _cast_only_when_called(op: Any) -> None:
    """With dynamic VRAM, code that reads a table directly, as CLIP does its positions, gets the file's type."""
    model_dtype, layer = getattr(op, "weight_comfy_model_dtype", None), weakref.proxy(op)
    look_up = type(op).forward_comfy_cast_weights

    def look_up_and_cast(indices: torch.Tensor, out_dtype: torch.dtype | None = None) -> Any:
        return look_up(layer, indices).to(model_dtype).to(dtype=out_dtype)

    if type(op.weight) is torch.nn.Parameter and model_dtype not in (None, op.weight.dtype):
        op.__dict__.update(weight_comfy_model_dtype=op.weight.dtype, forward_comfy_cast_weights=look_up_and_cast)


def _embedded(tokens: Any) -> list[dict[str, Any]]:
    if isinstance(tokens, dict):
        return [tokens]
    return [found for each in tokens for found in _embedded(each)] if isinstance(tokens, list | tuple) else []


def _rows(table: Any, indices: torch.Tensor) -> torch.Tensor:
    if not isinstance(table, QuantizedTensor):
        return plain_rows(table, indices)
    # ComfyUI quantizes a table only with one scale, or one for each row.
    scale = table.params.scale
    scale = scale.clone() if scale.numel() == 1 else scale[indices]
    params = dataclasses.replace(table.params, scale=scale, orig_shape=(len(indices), table.shape[1]))
    rows: torch.Tensor = QuantizedTensor(plain_rows(table._qdata, indices), table._layout_cls, params)
    return rows
