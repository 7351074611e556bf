"""GGUF files with the shapes of real models and seeded random blocks. ComfyUI must be started first."""

import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import comfy.model_management
import gguf
import torch

from spillway.kernels.gguf.blocks import FORMATS
from spillway.offload_core.files.gguf_file import PLAIN_KINDS, GgufTensor

from .checkpoints import Shapes, is_block_linear, random_weights
from .gguf_blocks import random_blocks

KindOf = Callable[[str, torch.Size], str]

_ROW = 256  # The most values in a block.


def random_stored(shapes: Shapes, kind_of: KindOf) -> Iterable[tuple[str, GgufTensor]]:
    device = comfy.model_management.get_torch_device()
    for name, shape in shapes.items():
        if (kind := kind_of(name, shape)) in FORMATS:
            data = random_blocks(name, kind, math.prod(shape), 0.5 / math.sqrt(math.prod(shape[1:])), device)
        else:
            ((_, values),) = random_weights({name: shape}, PLAIN_KINDS[kind])
            data = values.flatten().view(torch.uint8)
        yield name, GgufTensor(kind, tuple(shape), data.cpu())


def as_published(kind: str, others: str = "F32") -> KindOf:
    """The blocks' linears are quantized, and vectors never."""
    return lambda name, shape: kind if is_block_linear(name, shape) else others if len(shape) > 1 else "F32"


def write(
    path: Path, tensors: Iterable[tuple[str, GgufTensor]], architecture: str | None, fields: Mapping[str, Any] = {}
) -> Path:
    """As ComfyUI-GGUF's converter does, it reshapes a tensor whose rows would not fill whole blocks."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path.with_suffix(".partial"), architecture or "")
    if architecture is None:
        writer.kv_data[0].clear()
    for key, value in fields.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (kind, shape, data) in tensors:
        raw_kind = gguf.GGMLQuantizationType[kind]
        if shape[-1] % gguf.GGML_QUANT_SIZES[raw_kind][0]:
            writer.add_array(f"comfy.gguf.orig_shape.{name}", list(shape))
            shape = math.prod(shape) // _ROW, _ROW
        writer.add_tensor(name, data.view(*shape[:-1], -1).numpy(), raw_dtype=raw_kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.with_suffix(".partial").replace(path)


def llama_cpp_names(names: Iterable[str], architecture: str) -> dict[str, str]:
    """By llama.cpp's own table. A tensor that it has no name for is left out."""
    known = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
    table = gguf.get_tensor_name_map(known[architecture], 64)
    return {name: renamed for name in names if (renamed := table.get_name(name, (".weight", ".bias")))}
