"""The runs of one job, and where their time went."""

from dataclasses import dataclass
from typing import NamedTuple

from ...offload_core.facade import Headroom, Moment, Report, Times
from ..comfyui.origin import Kind
from .supply import Supply

MOST_RUNS = 256


class Phases(NamedTuple):
    """In seconds."""

    reading: float  # Until the first step, and waiting for weights that then stay in VRAM.
    waiting: float  # For streamed weights.
    computing: float


class Run(NamedTuple):
    model_id: int
    kind: Kind
    times: Times
    report: Report
    headroom: Headroom
    supply: Supply
    ending: Moment

    @property
    def phases(self) -> Phases:
        times = self.times
        if times.first_step is None:  # Its calls were not traced, as when an encoder writes text.
            return Phases(0.0, 0.0, times.ended - times.started)
        computing = max(0.0, times.stepping_seconds - times.loading_seconds - times.waiting_seconds)
        return Phases(times.first_step - times.started + times.loading_seconds, times.waiting_seconds, computing)


class Refusal(NamedTuple):
    """A budget that was too small to run."""

    message: str
    setting: str
    least: str
    supply: Supply


@dataclass
class JobRecord:
    id: str
    client_id: str | None
    has_stock_models: bool
    runs: tuple[Run, ...] = ()  # Replaced whole, since the server's thread reads it.
    runs_left_out: int = 0
    refusal: Refusal | None = None

    def add(self, run: Run) -> None:
        if len(self.runs) < MOST_RUNS:
            self.runs += (run,)
        else:
            self.runs_left_out += 1
