"""Orders a model's weights in its VBAR. Under any budget, the residents are a prefix of that order."""

import heapq
import re
from collections import defaultdict
from collections.abc import Sequence

_UP_TO_FIRST_INDEX = re.compile(r"(?:[^.]+\.)*?\d+(?=\.)")


def block_of(name: str) -> str:
    """`blocks.3.attn.qkv.weight` is in `blocks.3`. A weight outside any list of modules is a block of its own."""
    match = _UP_TO_FIRST_INDEX.match(name)
    return match[0] if match else name


def address_order(names: Sequence[str], sizes: Sequence[int]) -> list[int]:
    """Order weights so that every prefix leaves each block about the same bytes to stream.

    Blocks take similar time but differ in size, so the next address always goes to the block with most left.
    """
    members: dict[str, list[int]] = defaultdict(list)
    for index, name in enumerate(names):
        members[block_of(name)].append(index)
    queue = []
    for position, block in enumerate(members.values()):
        # Each block gives up its largest weight first: what is left to stream then needs a smaller ring.
        block.sort(key=lambda index: (sizes[index], -index))
        queue.append((-sum(sizes[index] for index in block), _scattered(position), block))
    heapq.heapify(queue)
    order = []
    while queue:
        negated_left, turn, block = heapq.heappop(queue)
        order.append(block.pop())
        if block:
            heapq.heappush(queue, (negated_left + sizes[order[-1]], turn, block))
    return order


def _scattered(position: int) -> int:
    """Reverse the bits, so that a half-finished round over equal blocks is spread along the step."""
    return int(f"{position:032b}"[::-1], 2)
