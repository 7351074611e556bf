"""GGUF files with the shapes of real models and seeded random blocks. ComfyUI must be started first."""

import functools
import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import comfy.model_management
import gguf
import torch

from spillway.kernels.gguf import reference
from spillway.kernels.gguf.blocks import FORMATS
from spillway.offload_core.files.gguf_file import PLAIN_KINDS, GgufTensor

from .checkpoints import Shapes, is_block_linear, random_weights

KindOf = Callable[[str, torch.Size], str]

_ROW = 256  # The most values in a block.
_SAMPLED_BLOCKS = 1024


def random_blocks(name: str, kind: str, count: int, deviation: float) -> torch.Tensor:
    """Every code and small scale is random. The fp16 factors are such that the values lie around 0."""
    block, device = FORMATS[kind], comfy.model_management.get_torch_device()
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    shape = count // block.values, block.nbytes
    blocks = torch.randint(256, shape, generator=generator, dtype=torch.uint8, device=device)
    spread = deviation * (torch.rand(len(blocks), 1, generator=generator, device=device) + 0.5)
    d, dmin = _unit_factors(kind)
    return _with_factors(blocks, kind, spread * d, spread * dmin).flatten()


def random_stored(shapes: Shapes, kind_of: KindOf) -> Iterable[tuple[str, GgufTensor]]:
    for name, shape in shapes.items():
        if (kind := kind_of(name, shape)) in FORMATS:
            data = random_blocks(name, kind, math.prod(shape), 0.5 / math.sqrt(math.prod(shape[1:])))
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


@functools.cache
def _unit_factors(kind: str) -> tuple[float, float]:
    """The `d` and `dmin` that give random blocks a mean of 0 and a deviation of 1."""
    block, generator = FORMATS[kind], torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (_SAMPLED_BLOCKS, block.nbytes), generator=generator, dtype=torch.uint8)

    def values(d: float, dmin: float) -> torch.Tensor:
        data = _with_factors(blocks, kind, *(torch.full((len(blocks), 1), each) for each in (d, dmin)))
        return reference.decode(data, block, (len(blocks) * block.values,), torch.float32)

    dmin = 0.0 if block.dmin_at is None else -float(values(1.0, 0.0).mean() / values(0.0, 1.0).mean())
    deviation = float(values(1.0, dmin).std())
    return 1 / deviation, dmin / deviation


def _with_factors(blocks: torch.Tensor, kind: str, d: torch.Tensor, dmin: torch.Tensor) -> torch.Tensor:
    block = FORMATS[kind]
    if block.dmin_at is None:  # llama.cpp gives these either sign, which also evens out the codes' own mean.
        d = d * (1 - 2 * (blocks[:, 4:5] & 1).float())
    for at, factor in ((block.d_at, d), (block.dmin_at, dmin)):
        if at is not None:
            blocks[:, at : at + 2] = factor.half().view(torch.uint8)
    return blocks
