"""One `vram` budget for several engines. The part that runs takes what it needs from those that do not."""

import weakref

import torch

from .allowance import Allowance, Budget
from .arbiter import Arbiter, Tenant, rank_of
from .engine import Engine
from .scope import Scope
from .sizes import AUTO, Size


class SharedBudget:
    def __init__(self, arbiter: Arbiter) -> None:
        self.vram = AUTO
        self.engines: weakref.WeakSet[Engine] = weakref.WeakSet()
        self._arbiter = arbiter

    @property
    def cap(self) -> int:
        return Budget(self.vram).cap(self._arbiter)

    def left_for(self, tenant: Tenant) -> int:
        """Parts of a higher priority keep theirs, and so does one from whose forward this one is called."""
        others = (each for each in self.engines if each.residents.vbar is not tenant)
        return self.cap - sum(_claimed(each) for each in others if _outranks(each.residents.vbar, tenant))

    def make_room(self, nbytes: int, sparing: Engine | None = None) -> None:
        others = [each for each in self.engines if each is not sparing]
        for engine in sorted(others, key=lambda each: rank_of(each.residents.vbar)):
            excess, vbar = nbytes + sum(map(_claimed, others)) - self.cap, engine.residents.vbar
            if excess > 0 and not vbar.running:
                vbar.shed(excess - (_claimed(engine) - vbar.held_bytes))


def _outranks(other: Tenant, tenant: Tenant) -> bool:
    return other.running or other.priority > tenant.priority


def _claimed(engine: Engine) -> int:
    """A part whose plan stands goes on loading up to it without asking again."""
    vbar = engine.residents.vbar
    return max(vbar.held_bytes, vbar.granted_bytes + engine.placement.scratch_bytes * engine.placement.is_current)


class _PartAllowance(Allowance):
    def __init__(self, arbiter: Arbiter, shared: SharedBudget) -> None:
        super().__init__(arbiter)
        self._shared = shared

    @property
    def is_auto(self) -> bool:
        return super().is_auto and self._shared.vram == AUTO

    @property
    def cap(self) -> int:
        return min(super().cap, self._shared.cap)

    def allowed(self, tenant: Tenant, pool: int, least_bytes: int) -> int:
        return max(least_bytes, min(super().allowed(tenant, pool, least_bytes), self._shared.left_for(tenant)))


class PartEngine(Engine):
    def __init__(
        self, shared: SharedBudget, root: torch.nn.Module, device: torch.device, name: str, ram: Size, scope: Scope
    ) -> None:
        self._shared = shared
        super().__init__(root, device, name, ram, scope)
        shared.engines.add(self)

    def prepare(self) -> bool:
        if self._shared.vram != AUTO:
            offered = min(self.allowance.cap, self._shared.left_for(self.residents.vbar), self.placement.most_bytes)
            self._shared.make_room(max(offered, self.placement.least_bytes), sparing=self)
        return super().prepare()

    def _new_allowance(self) -> Allowance:
        return _PartAllowance(self.arbiter, self._shared)
