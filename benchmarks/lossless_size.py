"""What lossless packing makes of pretrained models in each stored type, on the GPU if there is one."""

import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from testbed.in_process import import_checkout

import_checkout()

import torch
import transformers
from tables import table

from spillway.offload_core import offload
from spillway.offload_core.backends import resolve_device
from spillway.offload_core.base.cache_folder import CACHE_VARIABLE

MODELS: dict[str, Callable[[], torch.nn.Module]] = {
    "ViT-base": lambda: transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224"),
    "Flan-T5-base": lambda: transformers.T5ForConditionalGeneration.from_pretrained("google/flan-t5-base"),
}
_LARGEST_E4M3 = 448
TYPES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "bf16": lambda values: values.bfloat16(),
    "fp16, of bf16 values": lambda values: values.bfloat16().half(),
    "fp16": lambda values: values.half(),
    "fp32, of bf16 values": lambda values: values.bfloat16().float(),
    "fp32": lambda values: values,
    "fp8 e4m3": lambda values: values.to(torch.float8_e4m3fn),
    "fp8 e4m3, scaled": lambda values: (values * (_LARGEST_E4M3 / values.abs().max())).to(torch.float8_e4m3fn),
    "fp8 e5m2": lambda values: values.to(torch.float8_e5m2),
}


def packed_share(model: torch.nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> float:
    """Of all the model's parameters, those that are not packed included."""
    for parameter in model.requires_grad_(False).parameters():
        parameter.data = convert(parameter.data)
    stored = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ[CACHE_VARIABLE] = cache
        with offload(model, weights="lossless") as handle:
            return handle.report().weight_bytes / stored


def rows() -> Iterator[list[str]]:
    for name, convert in TYPES.items():
        yield [name, *(f"{packed_share(load(), convert):.1%}" for load in MODELS.values())]


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    print(f"On {resolve_device(None)}.\n")
    print(table(["Stored as", *MODELS], rows()))
