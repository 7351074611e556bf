"""One `vram` budget for several engines. The member that runs takes what it needs from those that do not."""

import weakref
from typing import Protocol

from ..base.sizes import AUTO
from .arbiter import Arbiter, Tenant, rank_of


class Member(Protocol):
    @property
    def tenant(self) -> Tenant: ...

    @property
    def claimed_bytes(self) -> int: ...


class SharedBudget:
    """A model that is offloaded by itself has one with no cap."""

    def __init__(self, arbiter: Arbiter) -> None:
        self.vram = AUTO
        self.members: weakref.WeakSet[Member] = weakref.WeakSet()
        self._total_bytes = arbiter.total_bytes

    @property
    def cap(self) -> int:
        vram = self.vram.resolve(self._total_bytes)
        return self._total_bytes if vram is None else vram

    def left_for(self, tenant: Tenant) -> int:
        """Members of a higher priority keep theirs, and so does one from whose forward this one is called."""
        others = self._beside(tenant)
        return self.cap - sum(each.claimed_bytes for each in others if _outranks(each.tenant, tenant))

    def make_room(self, nbytes: int, sparing: Tenant | None = None) -> None:
        others = self._beside(sparing)
        for member in sorted(others, key=lambda each: rank_of(each.tenant)):
            excess = nbytes + sum(each.claimed_bytes for each in others) - self.cap
            if excess > 0 and not member.tenant.running:
                member.tenant.shed(excess - (member.claimed_bytes - member.tenant.held_bytes))

    def _beside(self, tenant: Tenant | None) -> list[Member]:
        return [member for member in self.members if member.tenant is not tenant]


def _outranks(other: Tenant, tenant: Tenant) -> bool:
    return other.running or other.priority > tenant.priority
