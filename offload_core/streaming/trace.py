"""What one step did: the order of its layers, its time and, in some steps, when each layer ran."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..backends.base import Event, Transfer
from ..planner.step_model import Profile, Use
from ..weights.weight import Weight

# A step with more uses of weights than this is a loop, such as one that generates tokens.
_MOST_USES = 1 << 14


@dataclass(slots=True)
class LayerEvents:
    """Events in the compute stream around one use of a weight."""

    wanted: Event
    arrived: Event
    released: Event


class Timing(NamedTuple):
    step_seconds: float
    waiting_seconds: float
    link_bytes_per_second: float | None


@dataclass
class RunStats:
    steps: int = 0
    peak_vram_bytes: int = 0
    streamed_bytes_per_step: int = 0
    staged_bytes_per_step: int = 0  # Of those, not locked in RAM.
    disk_bytes_per_step: int = 0  # Of those, read from disk.
    loaded_bytes: int = 0  # Made resident during the run.
    link_bytes_per_second: float | None = None
    step_seconds: float | None = None
    waiting_seconds_per_step: float = 0.0


@dataclass
class StepTrace:
    started: Event | None = None  # A layer called outside a step has none.
    times_layers: bool = False  # If so, it also has `events` and `transfers`.
    finished: Event | None = None
    order: list[Weight] = field(default_factory=list)
    events: list[LayerEvents] = field(default_factory=list)
    on_demand_events: list[LayerEvents] = field(default_factory=list)  # Experts are no part of the order.
    transfers: list[tuple[int, Transfer]] = field(default_factory=list)
    streamed_bytes: int = 0
    loaded_bytes: int = 0

    @property
    def is_a_loop(self) -> bool:
        return len(self.order) > _MOST_USES

    def stop_timing_layers(self) -> None:
        self.times_layers, self.events, self.on_demand_events, self.transfers = False, [], [], []

    def is_complete(self) -> bool:
        return self.finished is not None and self.finished.query()

    def timing(self) -> Timing:
        waiting = sum(_seconds(events.wanted, events.arrived) for events in (*self.events, *self.on_demand_events))
        return Timing(_seconds(self.started, self.finished), waiting, self.link_rate())

    def unhindered_link_rate(self) -> float | None:
        """The rate of the fastest copy. Readers take the RAM's bandwidth, which slows nearly all, staged or not."""
        times = ((nbytes, _seconds(transfer.started, transfer.finished)) for nbytes, transfer in self.transfers)
        return max((nbytes / seconds for nbytes, seconds in times if seconds > 0), default=None)

    def profile(self, rank: Mapping[Weight, int], link_rate: float | None) -> Profile | None:
        """The step's compute times without its waits."""
        if link_rate is None or not self.events:
            return None
        uses = []
        # The step's tail comes just before the next step's first layer.
        carried, previous = _seconds(self.events[-1].released, self.finished), self.started
        for weight, events in zip(self.order, self.events, strict=True):
            before = carried + max(0.0, _seconds(previous, events.wanted))
            uses.append(Use(rank[weight], before, _seconds(events.arrived, events.released)))
            carried, previous = 0.0, events.released
        return Profile(uses, link_rate)

    def link_rate(self) -> float | None:
        timed = [(nbytes, transfer) for nbytes, transfer in self.transfers if transfer.started is not None]
        seconds = sum(_seconds(transfer.started, transfer.finished) for _, transfer in timed)
        return sum(nbytes for nbytes, _ in timed) / seconds if seconds > 0 else None


def _seconds(start: Event | None, end: Event | None) -> float:
    return 0.0 if start is None or end is None or start is end else start.elapsed_time(end) / 1000
