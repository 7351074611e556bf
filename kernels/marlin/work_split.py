"""How the fused kernel's work is cut up. The choice depends only on the shapes and the card, so results repeat."""

import math
from typing import NamedTuple

from .packing import STRIP, Format, padded

LARGEST_SHARED_BYTES = 96 * 1024  # RTX cards allow no more.
LARGEST_HOPPER_SHARED_BYTES = 227 * 1024
MOST_SPLITS = 8  # The largest cluster that every card with clusters allows.


class Block(NamedTuple):
    """The constants of fused.cu, which says what they mean."""

    rows: int
    strips: int
    warps: int
    teams: int
    depth: int
    stages: int
    in_groups: bool = False

    @property
    def outputs(self) -> int:
        return self.warps * self.strips * STRIP

    @property
    def threads(self) -> int:
        return 32 * self.warps * self.teams

    def parts(self, rows: int, outputs: int) -> tuple[int, int]:
        return math.ceil(rows / self.rows), math.ceil(outputs / self.outputs)

    def shared_bytes(self, packed_as: Format) -> int:
        groups = max(1, self.depth // packed_as.group_size) if packed_as.group_size else 1
        stage = 2 * self.rows * self.depth + self.outputs * (self.depth * packed_as.bits // 8 + 2 * groups)
        stage = padded(stage, 1024 if self.in_groups else 16)
        # Were there room for two, a cluster's blocks would share multiprocessors and leave others idle.
        alone = (LARGEST_HOPPER_SHARED_BYTES // 2 + 1024) * self.in_groups
        return self.teams * max(self.stages * stage, 4 * self.rows * (self.outputs + 4), alone)


class WorkSplit(NamedTuple):
    block: Block
    splits: int


# Above this, one decode and cuBLAS are faster than decoding again for every block of rows.
MOST_FUSED_ROWS = 1024
# These and the estimate's constants are fitted to timings of 223 blocks; see docs/quantization.md.
BLOCKS = (
    Block(1, 1, 1, 16, 64, 5),
    Block(1, 1, 2, 4, 128, 5),
    Block(1, 2, 1, 8, 128, 5),
    Block(4, 1, 1, 8, 128, 5),
    Block(4, 1, 1, 16, 64, 5),
    Block(4, 2, 1, 4, 128, 3),
    Block(8, 1, 2, 4, 128, 5),
    Block(16, 2, 1, 4, 128, 3),
    Block(16, 2, 4, 4, 64, 3),
    Block(32, 1, 4, 4, 64, 3),
    Block(32, 4, 1, 4, 64, 3),
    Block(64, 2, 2, 2, 64, 3),
    Block(64, 2, 4, 2, 64, 3),
    Block(64, 4, 4, 1, 64, 3),
    Block(80, 2, 2, 2, 64, 3),
    Block(80, 2, 4, 2, 64, 3),
    *(Block(rows, 2, 4, 1, 64, 4) for rows in (96, 112, 128)),
)
# For Hopper: warps, and the most rows whose sums then fit in the registers.
_GROUPED_WARPS = {8: 256, 12: 208}
_FEWEST_GROUPED_ROWS, _GROUPED_ROWS_APART, _GROUPED_STAGES = 49, 16, 6
_SPLITS = (2, 3, 4, 6, MOST_SPLITS)
_MOST_WAVES_OF_SPLITS = 3
# The unit of cost is one warp's decoding of one input of a strip. A row tile is eight rows.
_MULTIPLY_TILE, _LOAD_TILE, _COPY_ROW = 0.146, 0.292, 0.007
_STEP, _SUM_TILE, _SUM_SPLITS = 8.3, 111, 4460
_WARPS_TO_HIDE_LATENCY = 12
_GROUP_STEP, _GROUP_DECODE, _GROUP_MULTIPLY = 110, 18, 0.23
_GROUP_START, _GROUP_STORE, _GROUP_SUM_SPLITS = 1300, 1.6, 1.2
_REACHED_BY_LARGE_CLUSTERS = 7 / 8  # A cluster lies within one group of multiprocessors, so some are left over.


def fitted(block: Block, packed_as: Format) -> Block:
    """int8 and small groups take more shared memory a stage."""
    while block.shared_bytes(packed_as) > (LARGEST_HOPPER_SHARED_BYTES if block.in_groups else LARGEST_SHARED_BYTES):
        block = block._replace(stages=block.stages - 1)
    return block


def grouped_blocks(rows: int) -> list[Block]:
    """Those that cut the rows into equal parts, with little left over."""
    parts = range(1, math.ceil(rows / _FEWEST_GROUPED_ROWS) + 1)
    heights = sorted({padded(math.ceil(rows / each), _GROUPED_ROWS_APART) for each in parts[:64]} | {128})
    return [
        Block(height, 1, warps, 1, 64, _GROUPED_STAGES, in_groups=True)
        for warps, most in _GROUPED_WARPS.items()
        for height in heights
        if height <= most
    ]


def split_work(
    rows: int, outputs: int, inputs: int, packed_as: Format, multiprocessors: int, has_warp_groups: bool = False
) -> WorkSplit:
    if has_warp_groups and rows >= _FEWEST_GROUPED_ROWS:
        blocks, cost = grouped_blocks(rows), _grouped_cost
    else:
        tallest = next((block.rows for block in BLOCKS if block.rows >= rows), BLOCKS[-1].rows)
        shortest = tallest if tallest <= 8 else tallest // 3  # Shorter blocks decode more often, but fill the card.
        blocks, cost = [block for block in BLOCKS if shortest <= block.rows <= tallest], _cost
    blocks = [fitted(block, packed_as) for block in blocks]
    choices = [WorkSplit(block, 1) for block in blocks] + [
        WorkSplit(block, splits)
        for block in blocks
        for splits in _SPLITS
        if splits <= min(multiprocessors, inputs // block.depth // block.teams)
        and splits * math.prod(block.parts(rows, outputs)) <= _MOST_WAVES_OF_SPLITS * multiprocessors
    ]
    return min(choices, key=lambda choice: cost(choice, rows, outputs, inputs, multiprocessors))


def _cost(choice: WorkSplit, rows: int, outputs: int, inputs: int, multiprocessors: int) -> float:
    """Of the busiest multiprocessor, which is bound either by all its warps' work or by one warp's latency."""
    block, splits = choice
    reached = multiprocessors * (_REACHED_BY_LARGE_CLUSTERS if splits > 2 else 1)
    warps = math.ceil(splits * math.prod(block.parts(rows, outputs)) / reached) * block.warps * block.teams
    steps, row_tiles = math.ceil(inputs / (block.depth * splits * block.teams)), math.ceil(block.rows / 8)
    arithmetic = steps * block.depth * block.strips * (1 + _MULTIPLY_TILE * row_tiles)
    moving = steps * (_STEP + block.depth * (_LOAD_TILE * row_tiles + _COPY_ROW * block.rows / block.warps))
    work = arithmetic + moving + _SUM_TILE * row_tiles * block.strips
    return math.hypot(warps * work, _WARPS_TO_HIDE_LATENCY * arithmetic) + (_SUM_SPLITS if splits > 1 else 0)


def _grouped_cost(choice: WorkSplit, rows: int, outputs: int, inputs: int, multiprocessors: int) -> float:
    """In nanoseconds."""
    block, splits = choice
    reached = multiprocessors * (_REACHED_BY_LARGE_CLUSTERS if splits > 2 else 1)
    waves, area = math.ceil(splits * math.prod(block.parts(rows, outputs)) / reached), block.rows * block.warps
    step = _GROUP_STEP + _GROUP_DECODE * block.warps + _GROUP_MULTIPLY * area
    ends = _GROUP_START + area * (_GROUP_STORE + _GROUP_SUM_SPLITS * (splits > 1))
    return waves * (math.ceil(inputs / block.depth / splits) * step + ends)
