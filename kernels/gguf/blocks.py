"""The block formats, as data that the kernel and the torch reference both follow.

A value is `(d * scale) * code - dmin * minimum`. `d` and `dmin` are a block's fp16 numbers, and `scale` and `minimum`
small integers that a group of values shares. Each operation rounds to fp16, as ComfyUI-GGUF's do.
"""

from typing import NamedTuple


class Bits(NamedTuple):
    """Where `width` bits of each of a block's integers lie, counted in bits from the block's start.

    The integer's index is taken apart into three digits, and each digit has its stride.
    """

    width: int = 0
    start: int = 0
    inner_count: int = 1
    inner_stride: int = 0
    middle_count: int = 1
    middle_stride: int = 0
    outer_stride: int = 0

    def position(self, index: int) -> int:
        rest, inner = divmod(index, self.inner_count)
        outer, middle = divmod(rest, self.middle_count)
        return self.start + inner * self.inner_stride + middle * self.middle_stride + outer * self.outer_stride


class Integers(NamedTuple):
    """Each is its `low` bits, with its `high` bits above them, less `zero`. Whole bytes are two's complement."""

    low: Bits = Bits()
    high: Bits = Bits()
    zero: int = 0


class BlockFormat(NamedTuple):
    values: int
    nbytes: int
    d_at: int  # In bytes.
    codes: Integers
    dmin_at: int | None = None
    group: int = 32  # The values that share a scale and a minimum.
    scales: Integers = Integers()  # Without these, `d` is the scale.
    minimums: Integers = Integers()  # Without these, `dmin` is added as it is.
    looks_up: bool = False  # A code is an index into `LEVELS`.


# Spaced more closely around zero, where most weights are.
LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _planes(width: int, byte: int, run: int) -> Bits:
    """`run` bytes hold `run` integers in their lowest bits, the next `run` in the bits above, and so on."""
    return Bits(width, 8 * byte, run, 8, 8 // width, width, 8 * run)


# Twelve bytes hold eight scales and eight minimums of 6 bits. The last four of each are split.
_K_SCALES = Integers(Bits(4, 32, 4, 8, outer_stride=64), Bits(2, 36, 4, 8, outer_stride=2))
_K_MINIMUMS = Integers(Bits(4, 64, 4, 8, outer_stride=36), Bits(2, 68, 4, 8, outer_stride=2))

FORMATS = {
    "Q8_0": BlockFormat(32, 34, 0, Integers(_planes(8, 2, 32))),
    "Q5_1": BlockFormat(32, 24, 0, Integers(_planes(4, 8, 16), _planes(1, 4, 1)), dmin_at=2),
    "Q5_0": BlockFormat(32, 22, 0, Integers(_planes(4, 6, 16), _planes(1, 2, 1), zero=16)),
    "Q4_1": BlockFormat(32, 20, 0, Integers(_planes(4, 4, 16)), dmin_at=2),
    "Q4_0": BlockFormat(32, 18, 0, Integers(_planes(4, 2, 16), zero=8)),
    "Q6_K": BlockFormat(
        *(256, 210, 208, Integers(_planes(4, 0, 64), _planes(2, 128, 32), zero=32)),
        group=16,
        scales=Integers(_planes(8, 192, 16)),
    ),
    "Q5_K": BlockFormat(256, 176, 0, Integers(_planes(4, 48, 32), _planes(1, 16, 32)), 2, 32, _K_SCALES, _K_MINIMUMS),
    "Q4_K": BlockFormat(256, 144, 0, Integers(_planes(4, 16, 32)), 2, 32, _K_SCALES, _K_MINIMUMS),
    "Q3_K": BlockFormat(
        *(256, 110, 108, Integers(_planes(2, 32, 32), _planes(1, 0, 32), zero=4)),
        group=16,
        scales=Integers(_planes(4, 96, 8), _planes(2, 104, 4), zero=32),
    ),
    "Q2_K": BlockFormat(
        *(256, 84, 80, Integers(_planes(2, 16, 32))),
        dmin_at=82,
        group=16,
        scales=Integers(Bits(4, 0, 16, 8)),
        minimums=Integers(Bits(4, 4, 16, 8)),
    ),
    "IQ4_NL": BlockFormat(32, 18, 0, Integers(_planes(4, 2, 16)), looks_up=True),
    "IQ4_XS": BlockFormat(
        *(256, 136, 0, Integers(_planes(4, 8, 16))),
        scales=Integers(_planes(4, 4, 1), _planes(2, 2, 1), zero=32),
        looks_up=True,
    ),
}
