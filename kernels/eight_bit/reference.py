"""8-bit operands in plain torch: the reference for the kernels, which give the same bits.

Each row has one float32 scale. Before it is rounded to int8, a row is rotated in groups, which spreads an outlier over
its group. Both operands get the same rotation, so their product is unchanged. fp8 has the range to go without.
"""

from typing import NamedTuple

import torch

INT8, FP8 = torch.int8, torch.float8_e4m3fn
LARGEST_CODE = {INT8: 127.0, FP8: 448.0}
SMALLEST_PEAK = 2.0**-100  # So that a row of zeros has a finite inverse.
WIDTH_MULTIPLE = 64
_VALUES_AT_ONCE = 1 << 22


class Operand(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor


def rotation_stages(code_dtype: torch.dtype, width: int) -> int:
    """A group has 4 to this power values."""
    return 0 if code_dtype == FP8 else 3 if width % 256 else 4


def rotated(rows: torch.Tensor, stages: int) -> torch.Tensor:
    """In float32. The rotation is its own inverse."""
    return _shrunk_rotation(rows, stages) * 2.0**stages


def quantize(rows: torch.Tensor, code_dtype: torch.dtype) -> Operand:
    stages, largest = rotation_stages(code_dtype, rows.shape[1]), LARGEST_CODE[code_dtype]
    codes, scales = rows.new_empty(rows.shape, dtype=code_dtype), rows.new_empty(len(rows), dtype=torch.float32)
    for part in slices(*rows.shape):
        values = _shrunk_rotation(rows[part], stages)
        peaks = values.abs().amax(1, keepdim=True).clamp_min_(SMALLEST_PEAK)
        values = (values * torch.full_like(peaks, largest).div_(peaks)).nan_to_num_(0.0)
        codes[part], scales[part] = (
            values.round_() if code_dtype == INT8 else values,
            peaks[:, 0] * (2.0**stages / largest),
        )
    return Operand(codes, scales)


def scale_sums(
    sums: torch.Tensor, row_scales: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, target: torch.Tensor
) -> None:
    values = sums.float().mul_(scales).mul_(row_scales[:, None])
    target.copy_(values if bias is None else values.add_(bias))


def slices(rows: int, width: int) -> list[slice]:
    step = max(1, _VALUES_AT_ONCE // width)
    return [slice(start, min(rows, start + step)) for start in range(0, rows, step)]


def _shrunk_rotation(rows: torch.Tensor, stages: int) -> torch.Tensor:
    """The rotation over 2 to the `stages`, so that no sum can overflow.

    A stage gives each of four values their sum less twice itself. Unlike the usual Hadamard matrix it has no row of
    ones, which would gather the mean of a group, as after a GELU, into one outlier.
    """
    values = rows.float() * 4.0**-stages
    for stage in range(stages):
        fours = values.reshape(-1, 4, 4**stage)
        first, second, third, fourth = fours.split(1, dim=1)
        values = ((first + second) + (third + fourth)).sub(fours, alpha=2)
    return values.view(rows.shape)
