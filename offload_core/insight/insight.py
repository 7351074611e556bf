"""Looks into an engine from any thread. It takes no lock, so it never waits for a step or holds one up."""

import dataclasses
from collections import Counter
from enum import Enum
from typing import NamedTuple

from ..base.sizes import AUTO
from ..engine.engine import Engine
from ..planner.tiers import Tier
from ..streaming.stopwatch import Times
from ..streaming.trace import RunStats
from ..vram.allowance import Budget
from ..weights.form import DENSE
from ..weights.weight import Weight
from .advice import Headroom
from .outlook import Forecasts, Outlook
from .report import Report


class Place(Enum):
    VRAM = "vram"
    RAM = "ram"
    FILE_CACHE = "cached"  # In the system's file cache, which the model does not hold and `ram` does not count.
    DISK = "disk"  # In its file, and not planned to be in RAM. The system may cache it all the same.


_PLACES = {Tier.LOCKED: Place.RAM, Tier.CACHED: Place.FILE_CACHE, Tier.DISK: Place.DISK}


class Layer(NamedTuple):
    name: str
    nbytes: int  # In its place: a cast or a LoRA changes the size on the way to VRAM.
    place: Place


class Moment(NamedTuple):
    """What `Insight.outlook` needs to speak of an earlier run. It keeps no weight alive."""

    stats: RunStats
    latest_seconds: tuple[float, ...]
    allowed_bytes: int
    epoch: object


class Insight:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._latest: Forecasts | None = None
        self._timed_run: tuple[RunStats, tuple[float, ...]] = RunStats(), ()

    @property
    def budget_is_auto(self) -> bool:
        return self._engine.placement.allowance.is_auto

    @property
    def budget(self) -> Budget:
        return self._engine.placement.allowance.budget

    @property
    def times(self) -> Times | None:
        """Since they were last taken."""
        return self._engine.tracer.stopwatch.times

    def take_times(self) -> Times | None:
        """For the thread that runs the model."""
        return self._engine.tracer.stopwatch.take()

    def headroom(self) -> Headroom:
        """For the thread that has just run the model, since this alone takes a lock."""
        engine, budget, arbiter = self._engine, self.budget, self._engine.arbiter
        vram_bytes = None
        if budget.vram != AUTO:
            with arbiter.lock:
                pool = arbiter.pool(arbiter.capacity(), engine.placement.allowance.beside_weights)
                vram_bytes = arbiter.share(engine.placement.tenant, pool)
        return Headroom(vram_bytes, None if budget.ram == AUTO else engine.host.lockable_without_budget())

    @property
    def bytes_from_torch(self) -> int:
        """What torch's allocator counts too, of all that the model holds."""
        workspace, vbar = self._engine.workspace, self._engine.residents.vbar
        return workspace.small_bytes * workspace.is_loaded if vbar.is_paged else vbar.held_bytes

    def report(self) -> Report:
        engine = self._engine
        residents, workspace, host, placement = engine.residents, engine.workspace, engine.host, engine.placement
        in_place, vbar = engine.parameters.in_place_bytes, residents.vbar
        return Report(
            **dataclasses.asdict(engine.tracer.stats),
            name=engine.name,
            device=str(engine.backend.device),
            priority=vbar.priority.name,
            weight_bytes=workspace.small_data_bytes + sum(each.form.resident.data_bytes for each in residents.by_rank),
            table_bytes=sum(each.form.wire.data_bytes for each in engine.parameters.tables_on_host),
            budget_bytes=placement.plan.allowed_bytes if self.budget_is_auto else placement.allowance.cap,
            minimum_bytes=placement.needs.least_bytes,
            resident_bytes=residents.loaded_bytes() + workspace.small_data_bytes * workspace.is_loaded,
            held_bytes=vbar.held_bytes,
            ring_bytes=engine.streamers.ring_bytes,
            pinned_bytes=vbar.residency().pinned_bytes,
            ram_budget_bytes=host.share.allowed_bytes + in_place,
            locked_ram_bytes=host.locked_bytes,
            private_ram_bytes=host.private_bytes + in_place,
        )

    def encoding(self) -> str:
        """The one that holds the most bytes, since a GGUF file has several."""
        nbytes = Counter[str]()
        for each in self._engine.parameters.large:
            if each.storage is not DENSE:
                nbytes[each.storage.name] += each.stored_layout.nbytes
        return max(nbytes, key=nbytes.__getitem__, default=DENSE.name)

    def layers(self) -> list[Layer]:
        """In running order once that is known, and then those that have not run."""
        weights = dict.fromkeys([*self._engine.tracer.order, *self._engine.parameters.large])
        return [self._layer(weight) for weight in weights]

    def moment(self) -> Moment:
        tracer = self._engine.tracer
        if tracer.stats.step_seconds is not None:  # A run starts with none.
            self._timed_run = tracer.stats, tracer.latest_seconds
        (stats, latest_seconds), plan = self._timed_run, self._engine.placement.plan
        return Moment(dataclasses.replace(stats), latest_seconds, plan.allowed_bytes, tracer.epoch)

    def outlook(self, moment: Moment | None = None) -> Outlook | None:
        """None until a step of this workload, other than its first, has been timed. Experts are not forecast.

        That of an earlier moment lasts until the model gets another workload or other weights.
        """
        engine, forecasts, moment = self._engine, self._latest, moment or self.moment()
        plan, profile = engine.placement.plan, engine.tracer.profile_to_show()
        if profile is None or engine.residents.uses or moment.epoch is not engine.tracer.epoch:
            return None
        if forecasts is None or forecasts.profile is not profile:
            residents, fixed_bytes = engine.residents, plan.needs.fixed_bytes
            forecasts = self._latest = Forecasts(profile, residents.by_rank, fixed_bytes, residents.vbar.page_bytes)
        return Outlook.after(moment.stats, forecasts, moment.allowed_bytes, moment.latest_seconds)

    def _layer(self, weight: Weight) -> Layer:
        if self._engine.residents.is_loaded(weight):
            return Layer(weight.name, weight.form.resident.data_bytes, Place.VRAM)
        return Layer(weight.name, weight.form.wire.data_bytes, _PLACES[self._engine.host.tier_of(weight)])
