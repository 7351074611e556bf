"""Chooses where each streamed weight waits between steps: in locked RAM, in the page cache or on disk."""

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple


class Tier(Enum):
    LOCKED = auto()  # The device copies it without the CPU.
    CACHED = auto()  # Staged from the page cache or, if it has no file, from ordinary RAM.
    DISK = auto()  # Staged by reads that pass the cache by, and so evict nothing.


class Streamed(NamedTuple):
    locked_bytes: int | None  # What it takes when locked. A resident has None: it is sent too seldom for that.
    file_bytes: int  # What it takes in the page cache.


def choose_tiers(weights: Sequence[Streamed], lockable_bytes: int, ram_bytes: int) -> list[Tier]:
    """Fill the faster tiers first. `ram_bytes` is for the locked and the cached together.

    The weights come in the reverse of the VBAR's order, of which any range takes about the same from each block. So
    disk reads are spread over the step, and a change of VRAM or RAM moves only the weights at a tier's edge.
    """
    tiers = []
    for locked_bytes, file_bytes in weights:
        if locked_bytes is not None and locked_bytes <= min(lockable_bytes, ram_bytes):
            tiers.append(Tier.LOCKED)
            lockable_bytes -= locked_bytes
            ram_bytes -= locked_bytes
        elif file_bytes <= max(0, ram_bytes):
            tiers.append(Tier.CACHED)
            ram_bytes -= file_bytes
        else:
            tiers.append(Tier.DISK)
    return tiers


def ram_taken(weights: Iterable[Streamed], tiers: Iterable[Tier]) -> int:
    return sum(
        (weight.locked_bytes or 0) if tier is Tier.LOCKED else weight.file_bytes
        for weight, tier in zip(weights, tiers, strict=True)
        if tier is not Tier.DISK
    )
