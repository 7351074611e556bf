"""Learns a model's order and times from its steps, without ever waiting for the device."""

from collections import deque
from collections.abc import Mapping, Sequence

from .backends import Backend
from .planner.step_model import Profile
from .report import RunStats
from .trace import StepTrace
from .weight import Weight

# Timing costs three events a layer, so a settled run is only sampled.
_TIMED_EVERY = 16


class Tracer:
    def __init__(self, backend: Backend, rank: Mapping[Weight, int]) -> None:
        self.order: list[Weight] = []
        self.profile: Profile | None = None
        self.stats = RunStats()
        self._backend = backend
        self._rank = rank
        self._unread: deque[tuple[StepTrace, bool]] = deque()
        self._warm = False
        self._staging = False

    def begin_run(self, new_workload: bool) -> None:
        self.stats = RunStats()
        self._unread.clear()
        if new_workload:
            self.forget_times()

    def forget_times(self) -> None:
        self.profile, self._warm = None, False

    def begin_step(self, uses_link: bool, replanned: bool, staging: bool) -> StepTrace:
        steps = self.stats.steps
        if not uses_link:
            self._unread.clear()
            self.stats.waiting_seconds_per_step, self.stats.step_seconds = 0.0, None
        settled, self._staging = self._staging and not staging, staging
        timed = uses_link and (replanned or settled or steps < 2 or steps % _TIMED_EVERY == 0)
        return StepTrace(started=self._backend.mark(timed=True) if timed else None)

    def end_step(self, trace: StepTrace) -> None:
        self.stats.steps += 1
        self.stats.streamed_bytes_per_step = trace.streamed_bytes
        # A step that only skips layers, as step caching does, keeps the schedule.
        if not _is_subsequence(trace.order, self.order):
            self.order, self.profile = trace.order, None
        if trace.started is not None:
            trace.finished = self._backend.mark(timed=True)
            # Readers and lockers stall the host at random, which the planner would answer with too deep a ring.
            self._unread.append((trace, self._warm and not self._staging))
        # A workload's first step picks kernels and grows torch's cache, so its times say little.
        self._warm = True

    def read_finished_steps(self, wait: bool = False) -> None:
        while self._unread and (wait or self._unread[0][0].is_complete()):
            trace, warm = self._unread.popleft()
            if trace.finished is not None:
                trace.finished.synchronize()
            timing = trace.timing()
            self.stats.step_seconds, self.stats.waiting_seconds_per_step = timing.step_seconds, timing.waiting_seconds
            self.stats.link_bytes_per_second = timing.link_bytes_per_second or self.stats.link_bytes_per_second
            if warm and self.profile is None and trace.order == self.order:
                self.profile = trace.profile(self._rank)


def _is_subsequence(part: Sequence[Weight], whole: Sequence[Weight]) -> bool:
    remaining = iter(whole)
    return all(weight in remaining for weight in part)
