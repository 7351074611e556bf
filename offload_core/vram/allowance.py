"""How much of the device a model's weights may take right now."""

import sys
from collections.abc import Hashable
from dataclasses import dataclass

from ..backends.base import DeviceMemory
from ..base.errors import BudgetTooSmallError
from ..base.sizes import AUTO, MIB, Size, SizeLike, format_size, parse_size
from .arbiter import LIMIT_VARIABLE, Arbiter, Tenant
from .shared_budget import SharedBudget

# Windows pages VRAM out silently when it runs short, so it gets a wider berth.
DEFAULT_KEEP_FREE = (600 if sys.platform == "win32" else 256) * MIB
# Free memory wanders by this much, and following it would move weights for nothing.
_NOISE = 64 * MIB
# A guess at the activations may be far too high, and must leave the ring room to overlap copies with compute.
_LARGEST_GUESS_SHARE = 0.8
_SMALLEST_RETREAT = 256 * MIB
_FIRST_RETREAT_SHARE = 1 / 16
_WORKLOADS_REMEMBERED = 32


@dataclass(frozen=True)
class Budget:
    vram: Size = AUTO
    keep_free: Size = AUTO
    ram: Size = AUTO

    @classmethod
    def parse(cls, vram: SizeLike = None, keep_free: SizeLike = None, ram: SizeLike = None) -> "Budget":
        return cls(parse_size(vram, "vram"), parse_size(keep_free, "keep_free"), parse_size(ram, "ram"))

    def cap(self, arbiter: Arbiter) -> int:
        """The most that the settings allow, however much is free."""
        vram = self.vram.resolve(arbiter.total_bytes)
        return arbiter.limit() if vram is None else min(vram, arbiter.limit())


@dataclass
class _Kept:
    """What a run's steps have allocated for later ones, such as a cache of keys and values."""

    in_use_at_start: int | None = None
    most_bytes: int = 0

    def within(self, memory: DeviceMemory) -> int:
        return max(0, min(self.most_bytes, memory.torch_in_use - (self.in_use_at_start or 0)))

    def note_step(self, before: DeviceMemory, after: DeviceMemory) -> None:
        if self.in_use_at_start is None:
            self.in_use_at_start = before.torch_in_use
        self.most_bytes = self.within(before) + after.torch_in_use - before.torch_in_use


class Allowance:
    def __init__(self, arbiter: Arbiter, shared: SharedBudget) -> None:
        self.budget = Budget()
        self.shared = shared
        self.auto_keep_free = DEFAULT_KEEP_FREE
        self.planned_bytes = sys.maxsize  # A job's plan may leave the rest of the device to its other models.
        self.is_measured = False
        self._arbiter = arbiter
        self._workload: Hashable = None
        self._activation_bytes = 0
        self._earlier: dict[Hashable, int] = {}  # Measured activations, the least recent first.
        self._kept: _Kept | None = None  # None outside a run.
        self._capacity = 0
        self._ceiling: int | None = None
        self._retreats = 0

    @property
    def is_auto(self) -> bool:
        return self.budget.vram == self.shared.vram == AUTO

    @property
    def cap(self) -> int:
        return min(self.budget.cap(self._arbiter), self.shared.cap)

    @property
    def keep_free(self) -> int:
        keep_free = self.budget.keep_free.resolve(self._arbiter.total_bytes)
        return self.auto_keep_free if keep_free is None else keep_free

    @property
    def beside_weights(self) -> int:
        """What must be free for a step, once the weights are in."""
        return self.keep_free + self._activation_bytes

    def expect(self, workload: Hashable, activation_bytes: int) -> bool:
        """Start a run. Returns whether the workload differs. The estimate stands only for one never measured."""
        self._ceiling, self._retreats, self._kept = None, 0, _Kept()
        if self.is_measured:
            if workload == self._workload:
                return False
            self._earlier[self._workload] = self._activation_bytes
        self._workload, self.is_measured = workload, workload in self._earlier
        self._activation_bytes = self._earlier.pop(workload, activation_bytes)
        if len(self._earlier) > _WORKLOADS_REMEMBERED:
            del self._earlier[next(iter(self._earlier))]
        return True

    def end_run(self) -> None:
        self._kept = None

    def forget_measurements(self) -> None:
        self.is_measured = False
        self._earlier.clear()

    def check(self, name: str, least_bytes: int) -> None:
        self.check_cap(name, least_bytes)
        if self.budget.keep_free != AUTO and (left := self._arbiter.capacity() - self.keep_free) < least_bytes:
            cause = f"keep_free of {format_size(self.keep_free)} leaves it {format_size(max(0, left))}"
            raise BudgetTooSmallError(name, cause, least_bytes, "keep_free")

    def check_cap(self, name: str, least_bytes: int) -> None:
        """Raise if the budget is below `least_bytes`. It never waits for a step."""
        if self._arbiter.limit() < least_bytes:
            cause = f"the device, or {LIMIT_VARIABLE}, allows {format_size(self._arbiter.limit())}"
            raise BudgetTooSmallError(name, cause, least_bytes)
        if self.cap < least_bytes:
            raise BudgetTooSmallError(name, f"its vram budget is {format_size(self.cap)}", least_bytes, "vram")

    def pool(self, memory: DeviceMemory, scratch_bytes: int) -> int:
        """What all models' weights may take while this one runs."""
        capacity = memory.obtainable + self._arbiter.held_bytes()
        if abs(capacity - self._capacity) > _NOISE:
            if self._ceiling is not None and capacity > self._capacity:
                self._ceiling += capacity - self._capacity
            self._capacity = capacity
        if self.is_measured:
            # Scratch comes from torch, so a measurement includes it; but it is the budget that pays for it.
            # What earlier steps have kept is part of it too, and has already left the capacity.
            activations = self._activation_bytes - scratch_bytes - self._kept_bytes(memory)
        else:
            activations = min(self._activation_bytes, int((self._capacity - self.keep_free) * _LARGEST_GUESS_SHARE))
        return self._arbiter.pool(self._capacity, self.keep_free + max(0, activations))

    def allowed(self, tenant: Tenant, pool: int, least_bytes: int) -> int:
        """What the model may hold of the pool. The running model always gets its minimum."""
        allowed = min(self.cap, self.planned_bytes, self._arbiter.share(tenant, pool), self.shared.left_for(tenant))
        return max(least_bytes, allowed if self._ceiling is None else min(allowed, self._ceiling))

    def cache_is_in_the_way(self, memory: DeviceMemory, growth_bytes: int) -> bool:
        """Whether torch's cache would spoil a measurement, or holds memory that others are owed."""
        # Overdrawn, some of the cache may lie in RAM, where it would stay however much VRAM came free.
        short = memory.overdrawn > 0 or memory.free - growth_bytes < self.keep_free - 2 * _NOISE
        cached = memory.torch_cached
        left_by_another_model = cached > 2 * self._activation_bytes + _SMALLEST_RETREAT
        return cached > 0 and (short or left_by_another_model or not self.is_measured)

    def measure(self, before: DeviceMemory, after: DeviceMemory) -> None:
        """Note a step's activations. torch keeps what a step took in its cache, so that is the step's peak."""
        taken = after.torch_reserved - before.torch_in_use + self._kept_bytes(before)
        if self._kept is not None:
            self._kept.note_step(before, after)
        if not self.is_measured:
            self._activation_bytes, self.is_measured, self._ceiling = taken, True, None
        elif after.torch_reserved > before.torch_reserved:
            self._activation_bytes = max(self._activation_bytes, taken)

    def stay_under(self, nbytes: int) -> None:
        """Hold no more than this until the run ends or memory comes free."""
        self._ceiling = nbytes

    def next_retreat(self, spare_bytes: int) -> int:
        """How much to give up after running out of memory. A step mostly misses by little, so it starts small."""
        share = _FIRST_RETREAT_SHARE * 2**self._retreats
        self._retreats += 1
        return max(_SMALLEST_RETREAT, int(spare_bytes * share))

    def retreat(self, held_bytes: int, least_bytes: int) -> None:
        self.stay_under(held_bytes - self.next_retreat(held_bytes - least_bytes))

    def _kept_bytes(self, memory: DeviceMemory) -> int:
        return 0 if self._kept is None else self._kept.within(memory)
