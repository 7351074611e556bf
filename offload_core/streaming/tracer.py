"""Learns a model's order and times from its steps, without ever waiting for the device."""

import functools
import math
import statistics
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..backends import Backend
from ..planner.step_model import Profile
from ..weights.weight import Weight
from .stopwatch import Stopwatch
from .trace import RunStats, StepTrace, Timing

# Timing layers costs three events each, so a settled run is only sampled.
_LAYERS_TIMED_EVERY = 16
_STEPS_TO_SETTLE = 3
# Their median then stands, since each change of it costs new forecasts.
_PLAIN_STEPS_KEPT = 7
_LATEST_STEPS_KEPT = 7
# The link and the disk drift by less than this between samples. A step that is slower still was held up by the host.
_MOST_DRIFT = 2
# A sampled step that is so much longer than a later one had a pause in it, such as for collecting garbage.
_PAUSED = 1.1


class _Unread(NamedTuple):
    trace: StepTrace
    warm: bool
    staging: bool
    copying: StepTrace  # The latest, up to this one, that timed any copies.
    is_outdated: bool = False  # It counts for the stopwatch alone.


class _Sample(NamedTuple):
    flaws: tuple[bool, bool]
    step_seconds: float
    profile_within: Callable[[float], Profile | None]


class Tracer:
    def __init__(self, backend: Backend, rank: Mapping[Weight, int]) -> None:
        self.order: list[Weight] = []
        self.profile: Profile | None = None
        self.epoch = object()  # A new one whenever earlier steps' times no longer hold.
        self.stats = RunStats()
        self.latest_seconds: tuple[float, ...] = ()  # Of the run's steps that ran every layer and loaded none.
        self.stopwatch = Stopwatch()
        self.is_watched: Callable[[], bool] = bool  # While it is, layers are timed until a step is clear to show.
        self._backend = backend
        self._rank = rank
        self._unread: deque[_Unread] = deque()
        self._warm = False
        self._staging = False
        self._used_link = False
        self._sampled_for_watcher = False
        self._plain_seconds: tuple[float, ...] = ()
        self._copying = StepTrace()
        self._clearest: _Sample | None = None
        self._least_compute_seconds, self._best_link_rate = math.inf, 0.0
        self._waiting_share = self._waiting_per_byte = 0.0  # Of the run's last step that timed its layers.

    def seconds_to_spare(self, streamed_bytes: int) -> float:
        """For how long a step that streams so much computes with the link idle. It is 0 until one has been timed."""
        is_known = self._best_link_rate and self._least_compute_seconds < math.inf
        return max(0.0, self._least_compute_seconds - streamed_bytes / self._best_link_rate) if is_known else 0.0

    def profile_to_show(self) -> Profile | None:
        """A profile for forecasts, even where the planner has none: staged, or all resident. Safe from any thread."""
        sample = self._clearest
        return None if sample is None else sample.profile_within(statistics.median(self._plain_seconds or [math.inf]))

    def begin_run(self, new_workload: bool) -> None:
        self.stats, self._sampled_for_watcher, self._waiting_share = RunStats(), False, 0.0
        self.latest_seconds = ()
        self.stopwatch.begin_run()
        self._unread.clear()
        if new_workload:
            self.forget_times()

    def forget_times(self) -> None:
        self._forget_profiles()
        self._warm = False

    def replace(self, old: Sequence[Weight], new: Sequence[Weight]) -> None:
        """A new weight takes the turns of the old one with its name, so the schedule stands."""
        by_name = {weight.name: weight for weight in new}
        successors = {weight: by_name.get(weight.name) for weight in set(old).difference(new)}
        self.order = list(filter(None, (successors.get(weight, weight) for weight in self.order)))
        self._unread.clear()
        self._copying = StepTrace()
        self._forget_profiles()

    def begin_step(self, uses_link: bool, replanned: bool, staging: bool) -> StepTrace:
        steps = self.stats.steps
        self.stopwatch.begin_step()
        if self._used_link and not uses_link:  # The times of loading no longer hold.
            self._unread = deque(each._replace(is_outdated=True) for each in self._unread)
            self.stats.waiting_seconds_per_step, self.stats.step_seconds, self._waiting_share = 0.0, None, 0.0
        self._used_link = uses_link
        settled, self._staging = self._staging and not staging, staging
        times_layers = uses_link and (replanned or settled or steps < 2 or steps % _LAYERS_TIMED_EVERY == 0)
        if self._wants_a_clearer_step() and (steps >= _STEPS_TO_SETTLE or not uses_link) and self.is_watched():
            times_layers = self._sampled_for_watcher = True
        return StepTrace(self._backend.record_event(timed=True), times_layers)

    def end_step(self, trace: StepTrace, staged_bytes: int, disk_bytes: int) -> None:
        self.stats.steps += 1
        self.stopwatch.end_step(disk_bytes)
        self.stats.staged_bytes_per_step, self.stats.disk_bytes_per_step = staged_bytes, disk_bytes
        self.stats.streamed_bytes_per_step = trace.streamed_bytes
        if trace.is_a_loop:  # One turn of it is all that the schedule needs.
            trace.order = [*dict.fromkeys(trace.order)]
        # A step that only skips layers, as step caching does, keeps the schedule.
        if not _is_subsequence(trace.order, self.order):
            self.order = trace.order
            self._forget_profiles()
        trace.finished = self._backend.record_event(timed=True)
        self._copying = trace if trace.transfers else self._copying
        self._unread.append(_Unread(trace, self._warm, self._staging, self._copying))
        # A workload's first step picks kernels and grows torch's cache, so its times say little.
        self._warm = True

    def read_finished_steps(self, wait: bool = False) -> None:
        while self._unread and (wait or self._unread[0].trace.is_complete()):
            trace, warm, staging, copying, is_outdated = self._unread.popleft()
            if trace.finished is not None:
                trace.finished.synchronize()
            timing = trace.timing()
            if not is_outdated:
                self._update_stats(timing, trace)
            waiting = timing.waiting_seconds if trace.times_layers else self.stats.waiting_seconds_per_step
            self.stopwatch.add(timing.step_seconds, waiting, has_loaded=trace.loaded_bytes > 0)
            if is_outdated or not warm or trace.order != self.order:
                continue
            if not trace.loaded_bytes:
                self.latest_seconds = (*self.latest_seconds, timing.step_seconds)[-_LATEST_STEPS_KEPT:]
            if trace.times_layers:
                # Readers and lockers stall the host at random, which the planner would answer with too deep a ring.
                if self.profile is None and not staging:
                    self.profile = trace.profile(self._rank, timing.link_bytes_per_second)
                self._keep_if_clearer(trace, timing.step_seconds, staging, copying)
                self._least_compute_seconds = min(self._least_compute_seconds, timing.step_seconds - waiting)
                self._best_link_rate = max(self._best_link_rate, timing.link_bytes_per_second or 0.0)
            elif len(self._plain_seconds) < _PLAIN_STEPS_KEPT:
                self._plain_seconds += (timing.step_seconds,)

    def _update_stats(self, timing: Timing, trace: StepTrace) -> None:
        """A step timed only as a whole is taken to have waited for the same share, if its bytes can explain that."""
        waiting, nbytes = timing.waiting_seconds, max(1, trace.streamed_bytes + trace.loaded_bytes)
        if trace.times_layers:
            self._waiting_share = waiting / timing.step_seconds if timing.step_seconds else 0.0
            self._waiting_per_byte = waiting / nbytes
        else:
            waiting = min(self._waiting_share * timing.step_seconds, _MOST_DRIFT * self._waiting_per_byte * nbytes)
        self.stats.waiting_seconds_per_step, self.stats.step_seconds = waiting, timing.step_seconds
        self.stats.link_bytes_per_second = timing.link_bytes_per_second or self.stats.link_bytes_per_second

    def _forget_profiles(self) -> None:
        self.epoch = object()
        self.profile, self._clearest, self._plain_seconds, self.latest_seconds = None, None, (), ()
        self._least_compute_seconds = math.inf

    def _wants_a_clearer_step(self) -> bool:
        return self._warm and not self._sampled_for_watcher and (self._clearest is None or any(self._clearest.flaws))

    def _keep_if_clearer(self, trace: StepTrace, seconds: float, staging: bool, copying: StepTrace) -> None:
        """Keep this step for forecasts if it did less loading, staging or pausing than the last one kept.

        Its events are read only when asked for, so a run pays nothing.
        """
        flaws, rank = (trace.loaded_bytes > 0, staging), self._rank

        @functools.cache
        def profile() -> Profile | None:
            is_plain = trace is copying and not any(flaws)
            return trace.profile(rank, trace.link_rate() if is_plain else copying.unhindered_link_rate())

        @functools.lru_cache(1)
        def profile_within(step_seconds: float) -> Profile | None:
            traced = profile()
            return None if traced is None else traced.within(step_seconds)

        kept = self._clearest
        if kept is None or (flaws, _PAUSED * seconds) < (kept.flaws, kept.step_seconds):
            self._clearest = _Sample(flaws, seconds, profile_within)


def _is_subsequence(part: Sequence[Weight], whole: Sequence[Weight]) -> bool:
    remaining = iter(whole)
    return part == whole or all(weight in remaining for weight in part)
