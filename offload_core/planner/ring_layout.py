"""Fixed places in the ring for a sequence of weights that repeats every step."""

import itertools
from collections.abc import Sequence


def ring_offsets(sizes: Sequence[int], ring_bytes: int) -> list[int]:
    """Lay the sequence out in laps of the ring, each starting at offset 0.

    The laps are evened out. After a short last lap, the next step's first weights would land on the weights
    that ran just before them, and could not be fetched ahead.
    """
    if max(sizes, default=0) > ring_bytes:
        raise ValueError(f"A ring of {ring_bytes} bytes cannot hold a weight of {max(sizes)}.")
    before = [0, *itertools.accumulate(sizes)]
    latest_starts = [0]
    for index in range(len(sizes)):
        if before[index + 1] - before[latest_starts[-1]] > ring_bytes:
            latest_starts.append(index)
    offsets, end = [0] * len(sizes), len(sizes)
    for lap, start in reversed(list(enumerate(latest_starts))):
        even_fill = before[end] / (lap + 1)
        while start and (fill := before[end] - before[start - 1]) <= ring_bytes:
            if fill - sizes[start - 1] / 2 > even_fill:
                break
            start -= 1
        offsets[start:end] = (before[index] - before[start] for index in range(start, end))
        end = start
    return offsets


def reuse_distances(sizes: Sequence[int], offsets: Sequence[int]) -> list[int]:
    """For each weight, how many places back in the cycle its part of the ring was last used."""
    return [
        next(
            distance
            for distance in range(1, len(sizes) + 1)
            if offsets[index - distance] < offset + size
            and offset < offsets[index - distance] + sizes[index - distance]
        )
        for index, (size, offset) in enumerate(zip(sizes, offsets, strict=True))
    ]
