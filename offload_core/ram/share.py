"""How much of the host's RAM one model may use right now."""

import sys
from collections.abc import Callable
from typing import NamedTuple

from ..base.sizes import AUTO, MIB, Size
from ..base.system_ram import Ram, headroom, system_ram
from .locked_pages import Tally, locked_by_all_models
from .stager import SMALLEST_RING

# Windows refuses to lock more than about half of the RAM, and everything on the GPU counts against that too.
LOCKABLE_SHARE = 0.4 if sys.platform == "win32" else 0.9
_LARGEST_STAGING = 512 * MIB
# However short the system is, a ring of this size costs it little, and streaming without one is many times slower.
_STAGING_UNDER_PRESSURE = 64 * MIB


class ApplicationRam(NamedTuple):
    """What the application around the engine claims."""

    locked_bytes: int = 0  # These count against the system's one limit.
    wanted_free_bytes: int = 0  # With less available, it starts to drop its own caches.


class Room(NamedTuple):
    staging_bytes: int
    lockable_bytes: int  # For streamed weights, beside the staging ring and the private weights.
    budgeted_bytes: int  # The same, were the budget the only limit.
    ram_bytes: int  # The same, with the page cache, which the budget does not count.
    holds_private: bool  # Whether the weights that have no file may stay in RAM.


def unlocked_available(ram: Ram) -> int:
    """The available RAM, less a file's locked pages, which Linux goes on counting as reclaimable."""
    return ram.available - (locked_by_all_models(in_files_only=True) if sys.platform == "linux" else 0)


class RamShare:
    def __init__(self, tally: Tally) -> None:
        self.budget: Size = AUTO
        self.application_ram: Callable[[], ApplicationRam] = ApplicationRam
        self.allowed_bytes = 0
        self._tally = tally
        self._usable: int | None = None

    def room(self, model_bytes: int, private_bytes: int) -> Room:
        ram, locked, application = system_ram(), self._tally.nbytes(), self.application_ram()
        margin = max(headroom(ram.total), application.wanted_free_bytes + headroom(ram.total) // 2)
        usable = unlocked_available(ram) + locked + private_bytes - margin
        # Available memory wanders, and following it would lock and unlock weights for nothing.
        if self._usable is None or abs(usable - self._usable) > headroom(ram.total) // 4:
            self._usable = usable
        cap = self.budget.resolve(ram.total)
        cap = ram.total if cap is None else cap
        allowed = min(cap, self._usable)
        staging = _staging_bytes(min(model_bytes, cap, max(allowed, 4 * _STAGING_UNDER_PRESSURE)))
        self.allowed_bytes = max(allowed, staging)
        lockable = int(ram.total * LOCKABLE_SHARE) - (locked_by_all_models() - locked) - application.locked_bytes
        return Room(
            staging_bytes=staging,
            lockable_bytes=min(allowed - private_bytes, lockable) - staging,
            budgeted_bytes=cap - private_bytes - staging,
            ram_bytes=self._usable - private_bytes - staging,
            holds_private=private_bytes + staging <= allowed,
        )


def _staging_bytes(whole: int) -> int:
    """The staging ring's size: up to a quarter of the whole. Powers of two keep it from changing often."""
    quarter = min(_LARGEST_STAGING, whole // 4)
    return 1 << (quarter.bit_length() - 1) if quarter >= SMALLEST_RING else 0
