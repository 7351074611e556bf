"""What one step did: the order of its layers, its time and, in some steps, when each layer ran."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .backends.base import Event, Transfer
from .planner.step_model import Profile, Use
from .weight import Weight


@dataclass(slots=True)
class Marks:
    """Events in the compute stream around one use of a weight."""

    wanted: Event
    arrived: Event
    released: Event


class Timing(NamedTuple):
    step_seconds: float
    waiting_seconds: float
    link_bytes_per_second: float | None


@dataclass
class StepTrace:
    started: Event | None = None  # A layer called outside a step has none.
    times_layers: bool = False  # If so, it also has `marks` and `transfers`.
    finished: Event | None = None
    order: list[Weight] = field(default_factory=list)
    marks: list[Marks] = field(default_factory=list)
    expert_marks: list[Marks] = field(default_factory=list)  # Experts are no part of the order.
    transfers: list[tuple[int, Transfer]] = field(default_factory=list)
    streamed_bytes: int = 0
    loaded_bytes: int = 0

    def is_complete(self) -> bool:
        return self.finished is not None and self.finished.query()

    def timing(self) -> Timing:
        waiting = sum(_seconds(marks.wanted, marks.arrived) for marks in (*self.marks, *self.expert_marks))
        return Timing(_seconds(self.started, self.finished), waiting, self.link_rate())

    def unhindered_link_rate(self) -> float | None:
        """That of the fastest tenth of the copies. Most staged ones may have been held up by a reader."""
        times = ((nbytes, _seconds(transfer.started, transfer.finished)) for nbytes, transfer in self.transfers)
        rates = sorted(nbytes / seconds for nbytes, seconds in times if seconds > 0)
        return rates[len(rates) * 9 // 10] if rates else None

    def profile(self, rank: Mapping[Weight, int], link_rate: float | None) -> Profile | None:
        """The step's compute times without its waits."""
        if link_rate is None or not self.marks:
            return None
        uses = []
        # The step's tail comes just before the next step's first layer.
        carried, previous = _seconds(self.marks[-1].released, self.finished), self.started
        for weight, marks in zip(self.order, self.marks, strict=True):
            before = carried + max(0.0, _seconds(previous, marks.wanted))
            uses.append(Use(rank[weight], before, _seconds(marks.arrived, marks.released)))
            carried, previous = 0.0, marks.released
        return Profile(uses, link_rate)

    def link_rate(self) -> float | None:
        timed = [(nbytes, transfer) for nbytes, transfer in self.transfers if transfer.started is not None]
        seconds = sum(_seconds(transfer.started, transfer.finished) for _, transfer in timed)
        return sum(nbytes for nbytes, _ in timed) / seconds if seconds > 0 else None


def _seconds(start: Event | None, end: Event | None) -> float:
    return 0.0 if start is None or end is None or start is end else start.elapsed_time(end) / 1000
