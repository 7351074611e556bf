"""Quantizes a ComfyUI model's weights."""

import dataclasses
from typing import Any

import comfy.model_management
import torch
from comfy.quant_ops import QuantizedTensor

from ....offload_core.facade import Encoding, Product, ReadRows, Recipe, Scope, encoded_layers, gguf_kind
from ..running.model import WORKING_BYTES


def quantize_model(
    network: Any,
    encoding: Encoding,
    product: Product,
    dtype: torch.dtype,
    device: torch.device,
    name: str,
    scope: Scope,
) -> None:
    comfy.model_management.free_memory(WORKING_BYTES, device)
    for op, weight in encoded_layers(network, encoding, product, device, name, scope, _rows_of_quantized).items():
        with torch.inference_mode(False):  # Merges and saving read it decoded, which the file's fp8 would round again.
            op._parameters["weight"] = weight.following(Recipe(dtype)).as_parameter()  # type: ignore[assignment]
        if hasattr(op, "layout_type"):  # Or the op would quantize its input for the file's own kernel.
            op.__dict__.update(layout_type=None, quant_format=None)


def _rows_of_quantized(weight: Any, device: torch.device) -> ReadRows:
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
