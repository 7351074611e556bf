"""One `vram` budget for several engines. The part that runs takes what it needs from those that do not."""

import weakref
from typing import Protocol

from .arbiter import Arbiter, Tenant, rank_of
from .sizes import AUTO


class Part(Protocol):
    @property
    def tenant(self) -> Tenant: ...

    @property
    def claimed_bytes(self) -> int: ...


class SharedBudget:
    """A model that is offloaded by itself has one with no cap."""

    def __init__(self, arbiter: Arbiter) -> None:
        self.vram = AUTO
        self.parts: weakref.WeakSet[Part] = weakref.WeakSet()
        self._total_bytes = arbiter.total_bytes

    @property
    def cap(self) -> int:
        vram = self.vram.resolve(self._total_bytes)
        return self._total_bytes if vram is None else vram

    def left_for(self, tenant: Tenant) -> int:
        """Parts of a higher priority keep theirs, and so does one from whose forward this one is called."""
        others = self._beside(tenant)
        return self.cap - sum(each.claimed_bytes for each in others if _outranks(each.tenant, tenant))

    def make_room(self, nbytes: int, sparing: Tenant | None = None) -> None:
        others = self._beside(sparing)
        for part in sorted(others, key=lambda each: rank_of(each.tenant)):
            excess = nbytes + sum(each.claimed_bytes for each in others) - self.cap
            if excess > 0 and not part.tenant.running:
                part.tenant.shed(excess - (part.claimed_bytes - part.tenant.held_bytes))

    def _beside(self, tenant: Tenant | None) -> list[Part]:
        return [part for part in self.parts if part.tenant is not tenant]


def _outranks(other: Tenant, tenant: Tenant) -> bool:
    return other.running or other.priority > tenant.priority
