"""How much of the host's RAM one model may use right now."""

import sys
from collections.abc import Callable
from typing import NamedTuple

from ..backends import Backend
from ..base.sizes import AUTO, MIB, Size
from ..base.system_ram import Ram, headroom, system_ram
from .locked_pages import Tally, locked_by_all_models
from .stager import SMALLEST_RING

# Windows refuses to lock more than about half of the RAM, and everything on the GPU counts against that too.
LOCKABLE_SHARE = 0.4 if sys.platform == "win32" else 0.9
# Where Windows tells that limit. The rest is for the driver, which fails to allocate VRAM without it.
_SHARE_OF_BUDGET = 0.8
# Readers write a smaller ring faster, since more of it stays in the CPU's cache. One smaller still leaves them idle.
_LARGEST_STAGING = 256 * MIB
# However short the system is, a ring of this size costs it little, and streaming without one is many times slower.
_STAGING_UNDER_PRESSURE = 64 * MIB


class ApplicationRam(NamedTuple):
    """What the application around the engine claims."""

    locked_bytes: int = 0  # These count against the system's one limit.
    wanted_free_bytes: int = 0  # With less available, it starts to drop its own caches.


class Planned(NamedTuple):
    """The limits that a job's plan sets. `planner.job.Share` says what they mean."""

    kept_bytes: int = sys.maxsize
    passing_bytes: int = 0
    lockable_bytes: int = sys.maxsize


class Room(NamedTuple):
    staging_bytes: int
    lockable_bytes: int  # For streamed weights, beside the staging ring and the private weights.
    budgeted_bytes: int  # The same, were the budget the only limit.
    ram_bytes: int  # The same, with the page cache, which the budget does not count.
    holds_private: bool  # Whether the weights that have no file may stay in RAM.


def unlocked_available(ram: Ram) -> int:
    """The available RAM, less a file's locked pages, which Linux goes on counting as reclaimable."""
    return ram.available - (locked_by_all_models(in_files_only=True) if sys.platform == "linux" else 0)


class _Steady:
    """Follows a reading only when it has moved far, or weights would be locked and unlocked for nothing."""

    def __init__(self) -> None:
        self._value: int | None = None

    def __call__(self, reading: int, noise: int) -> int:
        if self._value is None or abs(reading - self._value) > noise:
            self._value = reading
        return self._value


_usable_by_all = _Steady()


class RamShare:
    def __init__(self, backend: Backend, tally: Tally) -> None:
        self.budget: Size = AUTO
        self.application_ram: Callable[[], ApplicationRam] = ApplicationRam
        self.planned = Planned()
        self.total_bytes = system_ram().total
        self.allowed_bytes = 0
        self.locking_ceiling = sys.maxsize  # Lowered when locked RAM has stood in the way of an allocation.
        self._backend = backend
        self._tally = tally
        self._usable, self._committable, self._reachable = _Steady(), _Steady(), _Steady()

    def room(self, model_bytes: int, private_bytes: int) -> Room:
        ram, locked, application = system_ram(), self._tally.nbytes(), self.application_ram()
        for_system, held = headroom(ram.total), locked + private_bytes
        margin, noise = _margin(ram, application), for_system // 4
        usable = self._usable(unlocked_available(ram) + held - margin, noise)
        cap = self.budget.resolve(ram.total)
        cap = ram.total if cap is None else cap
        allowed = min(cap, usable, self._committable(ram.committable + held - for_system, noise))
        staging = _staging_bytes(min(model_bytes, cap, max(min(allowed, ram.total // 16), 4 * _STAGING_UNDER_PRESSURE)))
        self.allowed_bytes = max(allowed, staging)
        known = locked_by_all_models() + application.locked_bytes
        lockable = self._locking_limit(ram, known, noise) - (known - locked)
        return Room(
            staging_bytes=staging,
            lockable_bytes=min(
                min(allowed - private_bytes, lockable) - staging, self.locking_ceiling, self.planned.lockable_bytes
            ),
            budgeted_bytes=cap - private_bytes - staging,
            ram_bytes=usable + _only_for_cache(ram, application) - private_bytes - staging,
            holds_private=private_bytes + staging <= allowed,
        )

    def of_all_models(self) -> tuple[int, int]:
        """The RAM that all models' weights may fill together, and how much of it they may lock."""
        ram, locked, application = system_ram(), locked_by_all_models(), self.application_ram()
        noise = headroom(ram.total) // 4
        usable = _usable_by_all(unlocked_available(ram) + locked - _margin(ram, application), noise)
        limit = self._locking_limit(ram, locked + application.locked_bytes, noise) - application.locked_bytes
        return usable + _only_for_cache(ram, application), min(usable, limit)

    def _locking_limit(self, ram: Ram, known_bytes: int, noise: int) -> int:
        """What our models and the application may lock together. They have `known_bytes` now."""
        backend = self._backend
        if backend.is_unified:  # The same RAM could keep the weight resident, and the plan for the device counts on it.
            return 0
        if shared := backend.adapter and backend.adapter.shared_ram():
            others = max(0, shared.usage - known_bytes)
            return self._reachable(int(shared.budget * _SHARE_OF_BUDGET) - others, noise)
        return int(ram.total * LOCKABLE_SHARE)


def _margin(ram: Ram, application: ApplicationRam) -> int:
    return max(headroom(ram.total), application.wanted_free_bytes + headroom(ram.total) // 2)


def _only_for_cache(ram: Ram, application: ApplicationRam) -> int:
    """The part of the margin that cached weights may fill. They count as available, and the system can evict them."""
    return _margin(ram, application) - headroom(ram.total) // 2


def _staging_bytes(whole: int) -> int:
    """The staging ring's size: up to a quarter of the whole. Powers of two keep it from changing often."""
    quarter = min(_LARGEST_STAGING, whole // 4)
    return 1 << (quarter.bit_length() - 1) if quarter >= SMALLEST_RING else 0
