"""Linears that multiply in 8 bits: rotated int8 or fp8, as the card has it."""

import functools
import math
import os
from dataclasses import dataclass
from typing import Any

import torch

from ...kernels.eight_bit import reference
from ...kernels.eight_bit.launcher import FLOAT_TYPES, MOST_FEW_ROWS, WIDEST, EightBitKernels
from ...kernels.eight_bit.reference import FP8, INT8, WIDTH_MULTIPLE, Operand
from ...kernels.gguf.blocks import FORMATS
from ...kernels.marlin.quantizing import NotFiniteError
from ..files.file_map import require_sound
from .base import Parts, Product, ReadRows, Shape, decoded_product
from .gguf import GgufBlocks
from .marlin import MarlinEncoding
from .on_card import is_nvidia, kernels_or_none

PRODUCT_VARIABLE = "SPILLWAY_8_BIT_PRODUCT"
# With fewer rows a product waits for the weight's bytes, and 8-bit arithmetic would only cost accuracy.
FEWEST_ROWS = 128
# fp8 only halves a product, on cards that are fast anyway. A smaller layer saves less than its calls cost the host.
FEWEST_FP8_WEIGHTS = 1 << 22

_OUTPUTS_MULTIPLE = 16
_MOST_SUMS = 1 << 26  # An int8 product's are int32, so a video's would take gigabytes at once.
_SINCE = {"int8": ((7, 5), "RTX 20"), "fp8": ((8, 9), "RTX 40")}
_DATA_CENTRE_MAJORS = (9, 10)  # Hopper and Blackwell, whose int8 is slow.
_SLICE_BYTES = 64 << 20


@dataclass(frozen=True)
class EightBit:
    """An encoding whose parts, `codes` and `scales`, are the product's operand."""

    product: str  # `int8` or `fp8`.

    @property
    def name(self) -> str:
        return "rotated int8" if self.product == "int8" else "fp8"

    @property
    def cache_key(self) -> str:
        return f"8-bit rows 1, {self.product}"

    @property
    def code_dtype(self) -> torch.dtype:
        return INT8 if self.product == "int8" else FP8

    def takes(self, shape: Shape) -> bool:
        fits = not (shape[0] % _OUTPUTS_MULTIPLE or shape[1] % WIDTH_MULTIPLE) and shape[1] <= WIDEST
        return fits and (self.product == "int8" or math.prod(shape) >= FEWEST_FP8_WEIGHTS)

    def encoded_bytes(self, shape: Shape) -> int:
        return shape[0] * (shape[1] + torch.float32.itemsize)

    def encode(self, read_rows: ReadRows, shape: Shape) -> Parts:
        codes, scales = torch.empty(shape, dtype=self.code_dtype), torch.empty(shape[0])
        for part in reference.slices(*shape):
            codes[part], scales[part] = self.quantized(read_rows(part.start, part.stop))
        if not scales.isfinite().all():
            raise NotFiniteError("has NaN or infinite weights")
        return {"codes": codes, "scales": scales}

    def scratch_bytes(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> int:
        return math.prod(shape) * dtype.itemsize + min(_SLICE_BYTES, 16 * math.prod(shape))

    def decode(self, parts: Parts, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        codes, scales = parts["codes"], parts["scales"]
        if codes.is_cpu:
            require_sound(parts.values())
        values = codes.new_empty(shape, dtype=dtype)
        for part in reference.slices(*shape):
            values[part] = self.rotated(codes[part]).mul_(scales[part, None])
        return values

    def rotated(self, rows: torch.Tensor) -> torch.Tensor:
        return reference.rotated(rows, reference.rotation_stages(self.code_dtype, rows.shape[1]))

    def quantized(self, rows: torch.Tensor) -> Operand:
        rows = rows if rows.dtype in FLOAT_TYPES else rows.float()
        return (kernels_for(rows.device) or reference).quantize(rows, self.code_dtype)


@dataclass(frozen=True)
class EightBitProduct:
    """A `Product` for any encoding. With few rows it leaves the layer to `otherwise`."""

    operands: EightBit
    otherwise: Product = decoded_product

    def __call__(
        self, encoding: Any, x: torch.Tensor, parts: Parts, shape: Shape, bias: torch.Tensor | None
    ) -> torch.Tensor:
        if x.shape[0] < FEWEST_ROWS or x.dtype not in FLOAT_TYPES:
            return self.otherwise(encoding, x, parts, shape, bias)
        multiply = _multiply_int8 if self.operands.code_dtype == INT8 else _multiply_fp8
        return multiply(self.operands.quantized(x), self._weight(encoding, parts, shape, x.device), bias, x.dtype)

    def _weight(self, encoding: Any, parts: Parts, shape: Shape, device: torch.device) -> Operand:
        if isinstance(encoding, EightBit) and encoding.product == self.operands.product:
            return Operand(parts["codes"], parts["scales"])
        kernels, code_dtype = kernels_for(device), self.operands.code_dtype
        if kernels and isinstance(encoding, MarlinEncoding) and "order" not in parts:
            return kernels.from_marlin(parts["codes"], parts["scales"], encoding.format, shape, code_dtype)
        if isinstance(encoding, GgufBlocks):
            block = FORMATS.get(encoding.kind)
            if kernels and block and not (shape[1] % block.values or encoding.interleaved_heads):
                return kernels.from_gguf(parts["blocks"], encoding.kind, shape, code_dtype)
            return self.operands.quantized(encoding.decode(parts, shape, torch.float16))
        return self.operands.quantized(encoding.decode(parts, shape, torch.float32))


def few_rows_product(
    encoding: EightBit, x: torch.Tensor, parts: Parts, shape: Shape, bias: torch.Tensor | None
) -> torch.Tensor:
    """In 16 bits or more. The rows are rotated, which is far less work than rotating the weight back."""
    if 0 < len(x) <= MOST_FEW_ROWS and x.dtype in FLOAT_TYPES and (kernels := kernels_for(x.device)):
        return kernels.multiply_few_rows(x, Operand(parts["codes"], parts["scales"]), bias)
    dtype = torch.bfloat16 if x.dtype == torch.float16 else x.dtype  # Sums of codes are beyond fp16's range.
    rows = x if encoding.code_dtype == FP8 else encoding.rotated(x)
    y = torch.nn.functional.linear(rows.to(dtype), parts["codes"].to(dtype))
    return (y * parts["scales"] if bias is None else torch.addcmul(bias, y, parts["scales"])).to(x.dtype)


def eight_bit_for(device: torch.device) -> EightBit:
    """By a fixed rule, so that results repeat. Raises if the device has no such product."""
    capability = torch.cuda.get_device_capability(device) if is_nvidia(device) else (0, 0)
    product = os.environ.get(PRODUCT_VARIABLE, "").strip().lower()
    product = product or ("fp8" if capability[0] in _DATA_CENTRE_MAJORS else "int8")
    if product not in _SINCE:
        raise ValueError(f"{PRODUCT_VARIABLE} is {product!r}, and must be int8 or fp8.")
    since, series = _SINCE[product]
    if device.type != "cpu" and capability < since:
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device
        raise ValueError(
            f"compute = 8-bit needs an NVIDIA {series} card or newer for its {product} product, and this is {name}. "
            "Choose 'as stock'."
        )
    return EightBit(product)


def faster_eight_bit_for(device: torch.device) -> EightBit | None:
    try:
        return None if device.type == "cpu" else eight_bit_for(device)
    except ValueError:
        return None


@functools.cache
def kernels_for(device: torch.device) -> EightBitKernels | None:
    """None means the torch reference."""
    return kernels_or_none(EightBitKernels, "8-bit layers", device)


def _multiply_int8(x: Operand, weight: Operand, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    rows, outputs = x.codes.shape[0], weight.codes.shape[0]
    y, kernels = x.scales.new_empty(rows, outputs, dtype=dtype), kernels_for(x.codes.device)
    if kernels and kernels.multiplies:
        kernels.multiply_int8(x, weight, bias, y)
        return y
    by_column, slices = weight.codes.t(), min(-(-rows * outputs // _MOST_SUMS), rows // FEWEST_ROWS)
    for codes, scales, target in zip(
        *(each.tensor_split(slices) if slices > 1 else [each] for each in (*x, y)), strict=True
    ):
        # float64 holds the sums exactly, and torch's int8 product is slow on most CPUs.
        sums = codes.double() @ by_column.double() if codes.is_cpu else torch._int_mm(codes, by_column)
        (kernels or reference).scale_sums(sums, scales, weight.scales, bias, target)
    return y


def _multiply_fp8(x: Operand, weight: Operand, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    written = dtype if _fp8_product_writes(dtype, x.codes.device) else torch.bfloat16
    bias = bias if bias is None or written == dtype else bias.to(written)
    if x.codes.is_cpu:
        y = x.scales.new_empty(len(x.codes), len(weight.codes), dtype=written)
        reference.scale_sums(x.codes.float() @ weight.codes.float().t(), x.scales, weight.scales, bias, y)
    else:
        y = _scaled_product(x, weight, bias, written)
    return y if written == dtype else y.to(dtype)


def _scaled_product(x: Operand, weight: Operand, bias: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    scales = x.scales.unsqueeze(1), weight.scales.unsqueeze(0)
    return torch._scaled_mm(x.codes, weight.codes.t(), *scales, bias, out_dtype=dtype, use_fast_accum=True)


@functools.cache
def _fp8_product_writes(dtype: torch.dtype, device: torch.device) -> bool:
    """With a scale for each row, torch writes fp16 only in newer versions, and no float32 with a bias."""
    if dtype != torch.float16 or device.type == "cpu":
        return dtype != torch.float32
    codes = torch.zeros(FEWEST_ROWS, WIDTH_MULTIPLE, dtype=FP8, device=device)
    operand = Operand(codes, torch.ones(FEWEST_ROWS, device=device))
    try:
        _scaled_product(operand, operand, operand.scales.to(dtype), dtype)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError):
        return False
    return True
