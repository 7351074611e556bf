"""A text encoder under the engine."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import Any

import comfy.sd
import torch
from comfy.quant_ops import QuantizedTensor

from ....offload_core.facade import (
    MIB,
    Override,
    gather_before_forward,
    gguf_kind,
    gguf_rows,
    look_up_on_cpu,
    plain_rows,
)
from ..mixins import recast
from ..patches.recipes import LARGEST_PRELOADED_OP, CastsItself
from ..settings import HasSettings
from .generation import encoding_generates, is_left_to_stock, stock_clone_like
from .job import MANY_PASSES
from .model import held_model
from .patcher import SpillwayPatcher
from .runs import StepMethod, running

# Tables of positions are shorter, and are read whole.
_FEWEST_TOKENS = 16384
_USUAL_ACTIVATION_BYTES = 512 * MIB


def override_encoder_methods(model: torch.nn.Module, dynamic: bool) -> list[Override]:
    overrides: list[Override] = [StepMethod(model, "encode_token_weights")]
    if hasattr(model, "generate"):
        overrides.append(StepMethod(model, "generate", traced=False))
    uses = Counter(id(each) for module in model.modules() for each in module._parameters.values())
    for op in _tables(model):
        # A tied table is read whole by its other layer.
        if op.num_embeddings >= _FEWEST_TOKENS and uses[id(op.weight)] == 1:
            gather_before_forward(look_up_on_cpu(op), _rows)
    return overrides + override_small_tables(model, dynamic)


def override_small_tables(model: torch.nn.Module, dynamic: bool) -> list[Override]:
    overrides: list[Override] = []
    for op in (op for op in _tables(model) if op.num_embeddings < _FEWEST_TOKENS):
        if dynamic and hasattr(op, "comfy_cast_weights") and op.weight.nbytes > LARGEST_PRELOADED_OP:
            model_dtype = getattr(op, "weight_comfy_model_dtype", None)
            if type(op.weight) is torch.nn.Parameter and model_dtype not in (None, op.weight.dtype):
                overrides.append(_LookUpAndCast(op, "forward_comfy_cast_weights"))
    return overrides


def offloaded_clip(like: Any, patcher: Any) -> "OffloadedCLIP":
    clip: OffloadedCLIP = recast(like, OffloadedCLIP, patcher)
    if not isinstance(like.patcher, HasSettings):
        clip.stock_patcher = like.patcher
    clip.tokenizer_options = dict(like.tokenizer_options)
    return clip


class OffloadedCLIP(comfy.sd.CLIP):
    stock_patcher: Any = None  # That of a stock loader, which shares the module.

    def clone(self, *args: Any, **kwargs: Any) -> "OffloadedCLIP":
        plain = super().clone(*args, **kwargs)
        plain.stock_patcher = self.stock_patcher
        return offloaded_clip(plain, plain.patcher)

    def encode_from_tokens(self, tokens: Any, *args: Any, **kwargs: Any) -> Any:
        with self._running(tokens):
            return super().encode_from_tokens(tokens, *args, **kwargs)

    def encode_from_tokens_scheduled(self, tokens: Any, *args: Any, **kwargs: Any) -> Any:
        with self._running(tokens):
            return super().encode_from_tokens_scheduled(tokens, *args, **kwargs)

    def generate(self, tokens: Any, *args: Any, **kwargs: Any) -> Any:
        with self._running(tokens, generates=True):
            return super().generate(tokens, *args, **kwargs)

    def get_sd(self) -> dict[str, torch.Tensor]:
        if not isinstance(self.patcher, SpillwayPatcher):
            return super().get_sd()  # type: ignore[no-any-return]
        return {**self.patcher.model_state_dict_for_saving(), **self.tokenizer.state_dict()}

    def _running(self, tokens: Any, generates: bool = False) -> contextlib.AbstractContextManager[None]:
        if held_model(self.cond_stage_model):  # Select CLIP Device swaps the patcher's model, and not this.
            self.cond_stage_model: Any = self.patcher.model
        generates = generates or encoding_generates(tokens)
        if is_left_to_stock(self.patcher, self.stock_patcher, generates):
            return self._as_stock()
        groups = list(tokens.values()) if isinstance(tokens, dict) else [tokens]
        lengths = tuple(len(row) for rows in groups if isinstance(rows, list) for row in rows if isinstance(row, list))
        # A picture is one token here, and thousands in the model.
        pictures = tuple(each["data"].shape for each in _embedded(groups) if torch.is_tensor(each.get("data")))
        estimate = getattr(self.cond_stage_model, "memory_estimation_function", None)
        guess = 0 if estimate is None else int(estimate(tokens, device=self.patcher.load_device))
        passes = MANY_PASSES if generates else 1
        return running(self.patcher, (lengths, pictures), max(guess, _USUAL_ACTIVATION_BYTES), passes=passes)

    @contextlib.contextmanager
    def _as_stock(self) -> Iterator[None]:
        ours: SpillwayPatcher = self.patcher
        self.patcher: Any = stock_clone_like(ours, self.stock_patcher)
        try:
            yield
        finally:
            self.patcher = ours


class _LookUpAndCast(CastsItself):
    """With dynamic VRAM, code that reads a table directly, as CLIP does its positions, gets the file's type."""

    def __call__(self, indices: torch.Tensor, out_dtype: torch.dtype | None = None) -> Any:
        return self.call_original((indices,), {}).to(self.module.weight_comfy_model_dtype).to(dtype=out_dtype)


def _tables(model: torch.nn.Module) -> list[torch.nn.Embedding]:
    return [op for op in model.modules() if isinstance(op, torch.nn.Embedding) and op.max_norm is None]


def _embedded(tokens: Any) -> list[dict[str, Any]]:
    if isinstance(tokens, dict):
        return [tokens]
    return [found for each in tokens for found in _embedded(each)] if isinstance(tokens, list | tuple) else []


def _rows(table: Any, indices: torch.Tensor) -> torch.Tensor:
    if gguf_kind(table):
        return gguf_rows(table, indices)
    if not isinstance(table, QuantizedTensor):
        return plain_rows(table, indices)
    # ComfyUI quantizes a table only with one scale, or one for each row.
    scale = table.params.scale
    scale = scale.clone() if scale.numel() == 1 else scale[indices]
    params = dataclasses.replace(table.params, scale=scale, orig_shape=(len(indices), table.shape[1]))
    rows: torch.Tensor = QuantizedTensor(plain_rows(table._qdata, indices), table._layout_cls, params)
    return rows
