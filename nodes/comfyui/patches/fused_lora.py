"""Stock's sum of a weight and plain LoRAs, to the bit, in one pass over the weight where stock makes four.

The last bits of stock's product are cuBLAS's. So the kernel is used for a shape only once it has matched stock there.
"""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any

import torch
from comfy.quant_ops import QuantizedTensor
from comfy.weight_adapter import LoRAAdapter

from ....offload_core.facade import Float32LowRank, LowRank, float32_low_rank_kernels, is_plain, low_rank_kernels
from .calculation import Calculation
from .low_rank import WHOLE, Term
from .quantized import FP8_TYPES, one_scale

logger = logging.getLogger(__name__)

_PROBE_STRENGTH, _PROBE_SCALE = 0.7, 0.0123

_scales_alike: dict[tuple[Any, ...], bool] = {}


def dense(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    values = weight.to(dtype)
    return values.dequantize() if isinstance(values, QuantizedTensor) else values


def fused_sum(
    weight: torch.Tensor, terms: Sequence[Term], operands: Sequence[torch.Tensor], dtype: torch.dtype
) -> torch.Tensor | None:
    """The weight plus the LoRAs, in `dtype`. A weight of that type is overwritten. None means that stock must do it."""
    kernels = low_rank_kernels(weight.device, dtype)
    if kernels is None or any(term.inputs is not WHOLE for term in terms):
        return None
    ups, downs = operands[::2], operands[1::2]
    accumulates_in_fp16 = getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False)
    for up, down in zip(ups, downs, strict=True):
        is_dense = (
            up.is_contiguous() and down.is_contiguous() and kernels.takes(weight.shape[0], weight.shape[1], len(down))
        )
        if not (is_dense and _matches_stock(kernels, dtype, len(up), *down.shape, accumulates_in_fp16)):
            return None
    source, scale = _source(kernels, weight, dtype)
    if not source.is_contiguous():
        return None
    target = source if source.dtype == dtype else torch.empty_like(source, dtype=dtype)
    if target is not source and terms[0].outputs is not WHOLE:
        kernels.widen(source, scale, target)
        source = target
    for (strength, rows, _), up, down in zip(terms, ups, downs, strict=True):
        pair = (source, target) if rows is WHOLE else (source[rows], target[rows])
        kernels.add(pair[0], scale, up.to(dtype), down.to(dtype), strength, pair[1])
        source = target
    return target


def fused_float32_sum(
    weight: torch.Tensor, terms: Sequence[Term], operands: Sequence[torch.Tensor], dtype: torch.dtype
) -> torch.Tensor | None:
    """As `fused_sum`, but each product is made in float32 and then rounded to `dtype`."""
    kernels, ups, downs = float32_low_rank_kernels(weight.device, dtype), operands[::2], operands[1::2]
    if kernels is None or any(term.inputs is not WHOLE for term in terms) or not _rounds_as_stock(kernels, dtype):
        return None
    precision = torch.backends.cuda.matmul.allow_tf32
    for up, down in zip(ups, downs, strict=True):
        is_dense = up.is_contiguous() and down.is_contiguous()
        if not (is_dense and _multiplies_as_stock(kernels, len(up), *down.shape, precision)):
            return None
    target = dense(weight, dtype).contiguous()
    for (strength, rows, _), up, down in zip(terms, ups, downs, strict=True):
        kernels.add(target if rows is WHOLE else target[rows], up.float(), down.float(), strength)
    return target


@functools.cache
def _multiplies_as_stock(kernels: Float32LowRank, rows: int, rank: int, columns: int, *_: object) -> bool:
    if not kernels.takes(rows, columns, rank):
        return False
    up, down = _random(kernels.device, torch.float32, (rows, rank), (rank, columns))
    kernels.add(difference := torch.mm(up, down), up, down, -1.0)
    if differs := bool(difference.abs_().max()):
        logger.debug("Spillway: LoRAs of rank %d on %d x %d take stock's slower path.", rank, rows, columns)
    return not differs


@functools.cache
def _rounds_as_stock(kernels: Float32LowRank, dtype: torch.dtype) -> bool:
    """A product of rank 1 has no order of summing."""
    up, down, weight = _random(kernels.device, torch.float32, (512, 1), (1, 512), (512, 512))
    expected = _stocks_sum(up, down, weight.to(dtype, copy=True), torch.float32)
    kernels.add(ours := weight.to(dtype), up, down, _PROBE_STRENGTH)
    return torch.equal(ours, expected)


def _random(device: torch.device, dtype: torch.dtype, *shapes: tuple[int, int]) -> list[torch.Tensor]:
    generator = torch.Generator(device).manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=dtype, device=device) for shape in shapes]


def _stocks_sum(up: torch.Tensor, down: torch.Tensor, weight: torch.Tensor, product_dtype: torch.dtype) -> torch.Tensor:
    patch = _PROBE_STRENGTH, LoRAAdapter(set(), (up, down, None, None, None, None)), 1.0, None, None
    return Calculation("a probe", product_dtype, is_plain=False).run([patch], weight)


def _source(kernels: LowRank, weight: Any, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor | None]:
    """What the kernel reads: fp8 values and perhaps their one scale, or else the weight in the sum's type."""
    if is_plain(weight) and weight.dtype in FP8_TYPES:
        return weight, None
    if one_scale(weight) is not None and _scales_as_stock(kernels, weight, dtype):
        return weight._qdata, weight.params.scale
    return dense(weight, dtype), None


def _scales_as_stock(kernels: LowRank, weight: Any, dtype: torch.dtype) -> bool:
    """Whether the kernel scales fp8 as stock does here. comfy-kitchen's backends round the scale differently."""
    key = kernels, weight._layout_cls, weight._qdata.dtype, dtype
    if key not in _scales_alike:
        finite = torch.arange(16 * 256, device=weight.device).remainder(0x7C)
        values = finite.to(torch.uint8).view(weight._qdata.dtype).view(16, 256)
        scale = torch.full_like(weight.params.scale, _PROBE_SCALE)
        params = dataclasses.replace(weight.params, scale=scale, orig_shape=tuple(values.shape))
        expected = dense(QuantizedTensor(values, weight._layout_cls, params), dtype)
        kernels.widen(values, scale, ours := torch.empty_like(expected))
        _scales_alike[key] = torch.equal(ours, expected)
    return _scales_alike[key]


@functools.cache
def _matches_stock(kernels: LowRank, dtype: torch.dtype, rows: int, rank: int, columns: int, *_: object) -> bool:
    if not kernels.takes(rows, columns, rank):
        return False
    up, down, ours = _random(kernels.device, dtype, (rows, rank), (rank, columns), (rows, columns))
    expected = _stocks_sum(up, down, ours.clone(), dtype)
    kernels.add(ours, None, up, down, _PROBE_STRENGTH, ours)
    if not (matches := torch.equal(ours, expected)):
        logger.debug("Spillway: LoRAs of rank %d on %d x %d take stock's slower path.", rank, rows, columns)
    return matches
