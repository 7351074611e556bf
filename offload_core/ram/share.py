"""How much of the host's RAM one model may use right now."""

import sys
from collections.abc import Callable
from typing import NamedTuple

from ..sizes import AUTO, GIB, MIB, Size
from ..system_ram import Ram, system_ram
from .locked_pages import Tally, locked_by_all_models
from .stager import SMALLEST_RING

# Windows refuses to lock more than about half of the RAM, and everything on the GPU counts against that too.
LOCKABLE_SHARE = 0.4 if sys.platform == "win32" else 0.9
_LARGEST_STAGING = 512 * MIB
# However short the system is, a ring of this size costs it little, and streaming without one is many times slower.
_STAGING_UNDER_PRESSURE = 64 * MIB


class HostRam(NamedTuple):
    """What the application around the engine claims."""

    pinned_bytes: int = 0  # These count against the system's one limit.
    wanted_free_bytes: int = 0  # With less available, it starts to drop its own caches.


class Room(NamedTuple):
    staging_bytes: int
    lockable_bytes: int  # For streamed weights, beside the staging ring and the private weights.
    budgeted_bytes: int  # The same, were the budget the only limit.
    ram_bytes: int  # The same, with the page cache, which the budget does not count.
    holds_private: bool  # Whether the weights that have no file may stay in RAM.


def headroom(total_bytes: int) -> int:
    """What is left to the system and to the rest of this process."""
    return min(max(2 * GIB, total_bytes // 10), total_bytes // 4)


def unlocked_available(ram: Ram) -> int:
    """Linux goes on counting a file's locked pages as cache that it could reclaim."""
    return ram.available - (locked_by_all_models(in_files_only=True) if sys.platform == "linux" else 0)


class RamShare:
    def __init__(self, tally: Tally) -> None:
        self.budget: Size = AUTO
        self.host_ram: Callable[[], HostRam] = HostRam
        self.allowed_bytes = 0
        self._tally = tally
        self._usable: int | None = None

    def room(self, model_bytes: int, private_bytes: int) -> Room:
        ram, locked, host = system_ram(), self._tally.nbytes(), self.host_ram()
        margin = max(headroom(ram.total), host.wanted_free_bytes + headroom(ram.total) // 2)
        usable = unlocked_available(ram) + locked + private_bytes - margin
        # Available memory wanders, and following it would lock and unlock weights for nothing.
        if self._usable is None or abs(usable - self._usable) > headroom(ram.total) // 4:
            self._usable = usable
        cap = self.budget.resolve(ram.total)
        cap = ram.total if cap is None else cap
        allowed = min(cap, self._usable)
        staging = _staging_bytes(min(model_bytes, cap, max(allowed, 4 * _STAGING_UNDER_PRESSURE)))
        self.allowed_bytes = max(allowed, staging)
        unpinned = int(ram.total * LOCKABLE_SHARE) - (locked_by_all_models() - locked) - host.pinned_bytes
        return Room(
            staging_bytes=staging,
            lockable_bytes=min(allowed - private_bytes, unpinned) - staging,
            budgeted_bytes=cap - private_bytes - staging,
            ram_bytes=self._usable - private_bytes - staging,
            holds_private=private_bytes + staging <= allowed,
        )


def fits_in_ram(nbytes: int, budget: Size = AUTO) -> bool:
    """Whether a model's weights may be brought into RAM, where they are not yet."""
    ram = system_ram()
    cap = budget.resolve(ram.total)
    return nbytes <= ram.available - headroom(ram.total) and (cap is None or nbytes <= cap)


def _staging_bytes(whole: int) -> int:
    """Up to a quarter of the whole. Powers of two keep the ring from being remade whenever that drifts."""
    quarter = min(_LARGEST_STAGING, whole // 4)
    return 1 << (quarter.bit_length() - 1) if quarter >= SMALLEST_RING else 0
