"""Reads ComfyUI's own quantized weights, and GGUF's, for an encoding."""

import dataclasses
from typing import Any

import torch
from comfy.quant_ops import QuantizedTensor

from ....offload_core.facade import ReadRows, gguf_kind

FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


def one_scale(weight: Any) -> torch.Tensor | None:
    """That of a scaled fp8 weight, if it has no other."""
    if not isinstance(weight, QuantizedTensor):
        return None
    values, scale = weight._qdata, weight.params.scale
    is_fp8 = (
        weight._layout_cls.startswith("TensorCoreFP8") and values.dtype in FP8_TYPES and values.shape == weight.shape
    )
    return scale if is_fp8 and scale.numel() == 1 and scale.dtype == torch.float32 else None


def rows_of_quantized(weight: Any, device: torch.device) -> ReadRows:
    if gguf_kind(weight):
        whole = weight.to(device, copy=True)
        return lambda start, stop: whole[start:stop]
    values, params = weight._qdata, weight.params
    outputs, inputs = weight.shape
    if values.shape != weight.shape or params.scale.numel() not in (1, outputs):
        whole = weight.to(device).dequantize()  # Block scales are interleaved across rows.
        return lambda start, stop: whole[start:stop]

    def read_rows(start: int, stop: int) -> Any:
        scale = params.scale if params.scale.numel() == 1 else params.scale[start:stop]
        rows = dataclasses.replace(params, scale=scale.to(device), orig_shape=(stop - start, inputs))
        return QuantizedTensor(values[start:stop].to(device), weight._layout_cls, rows).dequantize()

    return read_rows
