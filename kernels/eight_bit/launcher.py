"""Launches the kernels of 8-bit operands on one card."""

import functools
import struct
from collections.abc import Callable, Hashable, Sequence

import torch

from ..gguf import launcher as gguf
from ..gguf.blocks import FORMATS
from ..marlin.packing import Format
from ..runtime.launch import Card, Geometry, Kernel
from .reference import FP8, INT8, LARGEST_CODE, WIDTH_MULTIPLE, Operand, rotation_stages

FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32)
_RUN, _THREADS, _MOST_CHUNKS = 16, 256, 8
WIDEST = _RUN * _THREADS * _MOST_CHUNKS  # A row must fit in a block's registers.

MOST_FEW_ROWS = 4  # `multiply_few_rows` reads the weight once for each.

# What rows are read from: floats of a type, a GGUF type's blocks, or Marlin's codes of so many bits.
SourceKind = torch.dtype | str | int

_ROWS_ARGUMENTS, _SUMS_ARGUMENTS, _PRODUCT_ARGUMENTS = map(struct.Struct, ("4PQ3If", "5P2I", "6P3I0P"))
_FEW_ROWS_ARGUMENTS = struct.Struct("5PQ3I0P")
_FEW_ROWS_OUTPUTS, _FEW_ROWS_THREADS = 8, 64
_PRODUCT_BLOCK = {"ROWS": 128, "OUTPUTS": 128, "STAGES": 4}
_ROWS_FOR_A_THREAD, _SUMS_THREADS = 8, 128
_SHAPES_REMEMBERED = 4096


def constants(source: SourceKind, code_dtype: torch.dtype, width: int) -> dict[str, int]:
    own = {"IS_FP8": code_dtype == FP8, "STAGES": rotation_stages(code_dtype, width), "CHUNKS": _chunks(width)}
    if isinstance(source, str):
        return own | gguf.constants(FORMATS[source], torch.float16) | {"FROM_GGUF": True}
    if isinstance(source, int):
        return own | {"MARLIN_BITS": source}
    return own | {"IS_BF16": source == torch.bfloat16, "SOURCE_BYTES": source.itemsize}


def sums_constants(dtype: torch.dtype) -> dict[str, int]:
    return {"IS_BF16": dtype == torch.bfloat16, "TARGET_BYTES": dtype.itemsize, "ROWS": _ROWS_FOR_A_THREAD}


def few_rows_constants(dtype: torch.dtype, code_dtype: torch.dtype, width: int) -> dict[str, int]:
    return constants(dtype, code_dtype, width) | {"OUTPUTS": _FEW_ROWS_OUTPUTS}


def product_constants(dtype: torch.dtype) -> dict[str, int]:
    return sums_constants(dtype) | _PRODUCT_BLOCK


class EightBitKernels:
    """Widths are multiples of 64, up to `WIDEST`, and there is at least one row. Tensors are on this card."""

    def __init__(self, card: Card) -> None:
        self._card = card
        remembered = functools.lru_cache(_SHAPES_REMEMBERED)
        self._rows_kernel: Callable[[Hashable, torch.dtype, int, int], Kernel] = remembered(self._make_rows_kernel)
        self._sums_kernel: Callable[[torch.dtype, int, int], Kernel] = remembered(self._make_sums_kernel)
        self._product_kernel: Callable[[torch.dtype, int, int], Kernel] = remembered(self._make_product_kernel)
        self._few_rows_kernel: Callable[..., Kernel] = remembered(self._make_few_rows_kernel)
        self.multiplies = card.capability >= 80  # RTX 20 cards cannot copy beside the product.
        self._rows_kernel(torch.bfloat16, INT8, 1, 256)  # So that a card that cannot run it says so now.

    def quantize(self, rows: torch.Tensor, code_dtype: torch.dtype) -> Operand:
        rows, row_bytes = _readable(rows)
        return self._launch(rows.dtype, rows, row_bytes, rows.shape, code_dtype)

    def from_gguf(self, blocks: torch.Tensor, kind: str, shape: tuple[int, int], code_dtype: torch.dtype) -> Operand:
        """A row must be whole blocks."""
        return self._launch(kind, blocks, blocks.numel() // shape[0], shape, code_dtype)

    def from_marlin(
        self,
        codes: torch.Tensor,
        scales: torch.Tensor,
        packed_as: Format,
        shape: tuple[int, int],
        code_dtype: torch.dtype,
    ) -> Operand:
        groups = scales.data_ptr(), packed_as.group_size or shape[1], scales.shape[1]
        return self._launch(packed_as.bits, codes, codes.stride(0), shape, code_dtype, groups)

    def multiply_int8(self, x: Operand, weight: Operand, bias: torch.Tensor | None, target: torch.Tensor) -> None:
        """All are contiguous. The bias has the target's type."""
        addresses = _addresses(x.codes, weight.codes, x.scales, weight.scales, bias := _aligned(bias), target)
        arguments = _PRODUCT_ARGUMENTS.pack(*addresses, *target.shape, x.codes.shape[1])
        self._product_kernel(target.dtype, *target.shape)(arguments)

    def multiply_few_rows(self, x: torch.Tensor, weight: Operand, bias: torch.Tensor | None) -> torch.Tensor:
        """`x` is floats, which are not rounded. The bias has their type."""
        (x, row_bytes), (outputs, width) = _readable(x), weight.codes.shape
        y = x.new_empty(len(x), outputs)
        addresses = _addresses(x, *weight, bias := _aligned(bias), y)
        kernel = self._few_rows_kernel(x.dtype, weight.codes.dtype, len(x), outputs, width)
        kernel(_FEW_ROWS_ARGUMENTS.pack(*addresses, row_bytes, width, outputs, len(x)))
        return y

    def scale_sums(
        self,
        sums: torch.Tensor,
        row_scales: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None,
        target: torch.Tensor,
    ) -> None:
        """All are contiguous. The bias has the target's type."""
        addresses = _addresses(sums, row_scales, scales, bias := _aligned(bias), target)
        rows, fours = len(sums), sums.shape[1] // 4
        self._sums_kernel(target.dtype, rows, fours)(_SUMS_ARGUMENTS.pack(*addresses, rows, fours))

    def _launch(
        self,
        kind: SourceKind,
        source: torch.Tensor,
        row_bytes: int,
        shape: Sequence[int],
        code_dtype: torch.dtype,
        groups: tuple[int, int, int] = (0, 0, 0),
    ) -> Operand:
        rows, width = shape
        codes, scales = source.new_empty(rows, width, dtype=code_dtype), source.new_empty(rows, dtype=torch.float32)
        addresses = source.data_ptr(), groups[0], codes.data_ptr(), scales.data_ptr()
        arguments = _ROWS_ARGUMENTS.pack(*addresses, row_bytes, width, *groups[1:], _gain(code_dtype, width))
        self._rows_kernel(kind, code_dtype, rows, width)(arguments)
        return Operand(codes, scales)

    def _make_rows_kernel(self, kind: SourceKind, code_dtype: torch.dtype, rows: int, width: int) -> Kernel:
        geometry = Geometry((rows, 1, 1), 32 * -(-width // (32 * _RUN * _chunks(width))))
        return self._card.kernel("operands.cu", "quantize_rows", constants(kind, code_dtype, width), geometry)

    def _make_sums_kernel(self, dtype: torch.dtype, rows: int, fours: int) -> Kernel:
        geometry = Geometry((-(-rows // _ROWS_FOR_A_THREAD), -(-fours // _SUMS_THREADS), 1), _SUMS_THREADS)
        return self._card.kernel("sums.cu", "scale_sums", sums_constants(dtype), geometry)

    def _make_product_kernel(self, dtype: torch.dtype, rows: int, outputs: int) -> Kernel:
        height, width, stages = _PRODUCT_BLOCK.values()
        blocks = -(-rows // height) * -(-outputs // width)
        geometry = Geometry((blocks, 1, 1), height * width // 128, stages * (height + width) * WIDTH_MULTIPLE)
        return self._card.kernel("product.cu", "int8_product", product_constants(dtype), geometry)

    def _make_few_rows_kernel(
        self, dtype: torch.dtype, code_dtype: torch.dtype, rows: int, outputs: int, width: int
    ) -> Kernel:
        geometry = Geometry((rows * outputs // _FEW_ROWS_OUTPUTS, 1, 1), _FEW_ROWS_THREADS)
        return self._card.kernel("few_rows.cu", "few_rows", few_rows_constants(dtype, code_dtype, width), geometry)


def _readable(rows: torch.Tensor) -> tuple[torch.Tensor, int]:
    """With the bytes from each to the next. The kernels read 16 at once."""
    (down, across), size = rows.stride(), rows.element_size()
    if across != 1 or (rows.data_ptr() | down * size) % 16:
        return rows.clone(memory_format=torch.contiguous_format), rows.shape[1] * size
    return rows, down * size


@functools.cache
def _gain(code_dtype: torch.dtype, width: int) -> float:
    return 2.0 ** rotation_stages(code_dtype, width) / LARGEST_CODE[code_dtype]


def _aligned(bias: torch.Tensor | None) -> torch.Tensor | None:
    is_ready = bias is None or (bias.is_contiguous() and not bias.data_ptr() % 16)
    return bias if bias is None or is_ready else bias.clone(memory_format=torch.contiguous_format)


def _addresses(*tensors: torch.Tensor | None) -> list[int]:
    return [0 if each is None else each.data_ptr() for each in tensors]


def _chunks(width: int) -> int:
    return -(-width // (_RUN * _THREADS))
