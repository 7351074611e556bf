"""Looks into an engine from any thread. It takes no lock, so it never waits for a step or holds one up."""

from enum import Enum
from typing import NamedTuple

from .encodings.table import UNENCODED
from .encodings.tensor import EncodedWeight
from .engine import Engine
from .outlook import Forecasts, Outlook
from .report import RunStats
from .weight import Weight


class Place(Enum):
    VRAM = "vram"
    RAM = "ram"
    DISK = "disk"  # In its file, and not planned to be in RAM. The system may cache it all the same.


class Layer(NamedTuple):
    name: str
    nbytes: int  # In its place: a cast or a LoRA changes the size on the way to VRAM.
    place: Place


class Insight:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._latest: Forecasts | None = None
        self._timed_run = RunStats()

    def encoding(self) -> str:
        for weight in self._engine.parameters.managed:
            if isinstance(weight.stored, EncodedWeight):
                return weight.stored.form.encoding.name
            if weight.packed is not None:
                return weight.packed.packing.name
        return UNENCODED

    def layers(self) -> list[Layer]:
        """In running order once that is known, and then those that have not run."""
        weights = dict.fromkeys([*self._engine.tracer.order, *self._engine.parameters.managed])
        return [self._layer(weight) for weight in weights]

    def outlook(self) -> Outlook | None:
        """None until a step of this workload, other than its first, has been timed. Experts are not forecast."""
        engine, forecasts = self._engine, self._latest
        profile = engine.tracer.profile_to_show()
        if profile is None or engine.residents.uses:
            return None
        if forecasts is None or forecasts.profile is not profile:
            residents, fixed_bytes = engine.residents, engine.placement.fixed_bytes
            forecasts = self._latest = Forecasts(profile, residents.by_rank, fixed_bytes, residents.vbar.page_bytes)
        if engine.tracer.stats.step_seconds is not None:  # A run starts with none.
            self._timed_run = engine.tracer.stats
        return Outlook.after(self._timed_run, forecasts, engine.placement.allowed_bytes)

    def _layer(self, weight: Weight) -> Layer:
        if self._engine.residents.is_loaded(weight):
            return Layer(weight.name, weight.layout.data_bytes, Place.VRAM)
        place = Place.RAM if self._engine.host.keeps_in_ram(weight) else Place.DISK
        return Layer(weight.name, weight.wire.data_bytes, place)
