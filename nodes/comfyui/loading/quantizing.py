"""Quantizes a ComfyUI model's weights."""

from typing import Any

import comfy.model_management
import torch

from ....offload_core.facade import Encoding, Product, Recipe, Scope, encoded_layers
from ..patches.quantized import rows_of_quantized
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
    for op, weight in encoded_layers(network, encoding, product, device, name, scope, rows_of_quantized).items():
        with torch.inference_mode(False):  # Merges and saving read it decoded, which the file's fp8 would round again.
            op._parameters["weight"] = weight.following(Recipe(dtype)).as_parameter()  # type: ignore[assignment]
        if hasattr(op, "layout_type"):  # Or the op would quantize its input for the file's own kernel.
            op.__dict__.update(layout_type=None, quant_format=None)
