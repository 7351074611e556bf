"""int4 and int8 in the Marlin layout: the fused kernel for few rows, one decode and cuBLAS for many."""

import functools
import math
from dataclasses import dataclass

import torch

from ...kernels.marlin import packing
from ...kernels.marlin.launcher import Marlin
from ...kernels.marlin.packing import SPAN, STRIP, Format, padded
from ...kernels.marlin.quantizing import quantize_in_slices
from ...kernels.marlin.work_split import MOST_FUSED_ROWS
from ..files.file_map import require_sound
from .base import Parts, ReadRows, Shape
from .on_card import HALF_TYPES, is_nvidia, kernels_or_none


@dataclass(frozen=True)
class MarlinEncoding:
    """Its parts are `codes`, `scales` and, if the inputs are packed in another order, `order`."""

    bits: int
    group_size: int  # 0 is one group for each output.

    @property
    def name(self) -> str:
        return f"int{self.bits}"

    @property
    def cache_key(self) -> str:
        return f"marlin 1, {self.bits} bits, groups of {self.group_size}"

    @functools.cached_property
    def format(self) -> Format:
        return Format(self.bits, self.group_size)

    def encoded_bytes(self, shape: Shape) -> int:
        scale_bytes = math.prod(self.format.scales_shape(*shape)) * packing.SCALE_DTYPE.itemsize
        return math.prod(self.format.codes_shape(*shape)) + scale_bytes

    def encode(self, read_rows: ReadRows, shape: Shape) -> Parts:
        parts = self.zeros(shape, torch.device("cpu"))
        start = 0
        for codes, scales in quantize_in_slices(read_rows, *shape, self.format):
            parts["codes"][start : start + len(codes)], parts["scales"][start : start + len(codes)] = codes, scales
            start += len(codes)
        return parts

    def zeros(self, shape: Shape, device: torch.device) -> Parts:
        return {
            "codes": torch.zeros(self.format.codes_shape(*shape), dtype=torch.int8, device=device),
            "scales": torch.zeros(self.format.scales_shape(*shape), dtype=packing.SCALE_DTYPE, device=device),
        }

    def scratch_bytes(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> int:
        bytes_each = dtype.itemsize + (kernels_for(device, dtype) is None)
        return padded(shape[0], STRIP) * padded(shape[1], SPAN) * bytes_each

    def decode(self, parts: Parts, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        weights = self.decode_as_packed(parts, shape, dtype)
        return weights[:, parts["order"].argsort()] if "order" in parts else weights.contiguous()

    def decode_as_packed(self, parts: Parts, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        codes, scales = parts["codes"], parts["scales"]
        kernels = kernels_for(codes.device, dtype)
        if codes.is_cpu:  # A merge or a save decodes them where they lie in the cache.
            require_sound(parts.values())
        weights = (packing if kernels is None else kernels).decode(codes, scales, self.format, dtype)
        return weights if weights.shape == shape else weights[: shape[0], : shape[1]]


def marlin_product(
    encoding: MarlinEncoding,
    x: torch.Tensor,
    parts: Parts,
    shape: Shape,
    bias: torch.Tensor | None,
    max_multiprocessors: int | None = None,
    live_rows: torch.Tensor | None = None,
) -> torch.Tensor:
    if "order" in parts:
        x = x.index_select(1, parts["order"])
    kernels, rows = kernels_for(x.device, x.dtype), len(x)
    # cuBLAS cannot be capped.
    if kernels is not None and rows and (rows <= MOST_FUSED_ROWS or max_multiprocessors):
        codes, scales = parts["codes"], parts["scales"]
        return kernels.multiply(x, codes, scales, encoding.format, shape[0], bias, max_multiprocessors, live_rows)
    y = torch.nn.functional.linear(x, encoding.decode_as_packed(parts, shape, x.dtype), bias)
    return y if live_rows is None else zero_dead_rows(y, live_rows)


def marlin_product_in_bf16(
    encoding: MarlinEncoding, x: torch.Tensor, parts: Parts, shape: Shape, bias: torch.Tensor | None
) -> torch.Tensor:
    """For a model that computes in float32, which the kernels do not. bf16 has its range, and rounds less than int8."""
    if x.dtype in HALF_TYPES or kernels_for(x.device, torch.bfloat16) is None:
        return marlin_product(encoding, x, parts, shape, bias)
    y = marlin_product(encoding, x.bfloat16(), parts, shape, None)
    return y.to(x.dtype) if bias is None else y + bias


def zero_dead_rows(y: torch.Tensor, live_rows: torch.Tensor) -> torch.Tensor:
    return y.masked_fill_((torch.arange(len(y), device=y.device) >= live_rows.view(()))[:, None], 0)


@functools.cache
def kernels_for(device: torch.device, dtype: torch.dtype) -> Marlin | None:
    """None means the torch reference."""
    obstacle = None if dtype in HALF_TYPES else "the kernels compute in fp16 and bf16 only"
    obstacle = obstacle if is_nvidia(device, (8, 0)) else "the kernels need an RTX 30 card or newer"
    return kernels_or_none(Marlin, "int4 and int8 layers", device, obstacle)
