"""How the fused kernel's work is cut up. The choice depends only on the shapes and the card, so results repeat."""

from typing import NamedTuple

from .packing import STRIP, Format

LARGEST_SHARED_BYTES = 96 * 1024  # RTX cards allow no more.
MOST_SPLITS = 8  # The largest cluster that every card with clusters allows.


class Block(NamedTuple):
    """The constants of fused.cu, which says what they mean."""

    rows: int
    strips: int
    warps: int
    teams: int
    depth: int
    stages: int

    @property
    def outputs(self) -> int:
        return self.warps * self.strips * STRIP

    @property
    def threads(self) -> int:
        return 32 * self.warps * self.teams

    def shared_bytes(self, packed_as: Format) -> int:
        groups = max(1, self.depth // packed_as.group_size) if packed_as.group_size else 1
        stage = 2 * self.rows * self.depth + self.outputs * (self.depth * packed_as.bits // 8 + 2 * groups)
        return self.teams * max(self.stages * stage, 4 * self.rows * (self.outputs + 4))


class WorkSplit(NamedTuple):
    block: Block
    splits: int


MOST_FUSED_ROWS = 256
BLOCKS = (
    Block(1, 1, 1, 8, 128, 4),
    Block(8, 2, 1, 4, 128, 4),
    Block(16, 2, 1, 4, 64, 4),
    Block(32, 2, 2, 2, 64, 4),
    Block(64, 2, 4, 1, 64, 4),
)


def fitted(block: Block, packed_as: Format) -> Block:
    """int8 and small groups take more shared memory a stage."""
    while block.shared_bytes(packed_as) > LARGEST_SHARED_BYTES:
        block = block._replace(stages=block.stages - 1)
    return block


def split_work(rows: int, outputs: int, inputs: int, packed_as: Format, multiprocessors: int) -> WorkSplit:
    block = fitted(next((block for block in BLOCKS if block.rows >= rows), BLOCKS[-1]), packed_as)
    parts = -(-rows // block.rows) * -(-outputs // block.outputs)
    return WorkSplit(block, max(1, min(MOST_SPLITS, multiprocessors // parts, inputs // block.depth // block.teams)))
