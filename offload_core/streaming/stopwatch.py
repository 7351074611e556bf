"""Adds up where a model's time goes, from its first call until someone takes the sums."""

import contextlib
import sys
import time
from dataclasses import dataclass

import psutil

# Runs that follow each other this closely count as one, such as the tiles of an upscaler.
_LONGEST_PAUSE_SECONDS = 1.0


@dataclass
class Times:
    """Moments are those of `time.time`."""

    started: float
    ended: float
    first_step: float | None = None
    steps: int = 0
    stepping_seconds: float = 0.0
    loading_seconds: float = 0.0  # Of those, waiting for weights in steps that made some resident.
    waiting_seconds: float = 0.0  # The same in the other steps.
    disk_bytes: int = 0


class Stopwatch:
    def __init__(self) -> None:
        self.times: Times | None = None
        self._read_before = 0

    def begin_run(self) -> None:
        if self.times is None or time.time() > self.times.ended + _LONGEST_PAUSE_SECONDS:
            self._start()

    def begin_step(self) -> None:
        times = self.times or self._start()
        times.first_step, times.ended = times.first_step or time.time(), time.time()

    def end_step(self, disk_bytes: int) -> None:
        if times := self.times:
            times.steps, times.disk_bytes, times.ended = times.steps + 1, times.disk_bytes + disk_bytes, time.time()

    def add(self, step_seconds: float, waiting_seconds: float, has_loaded: bool) -> None:
        """A step's times come later than its end, since the device runs behind."""
        if times := self.times:
            times.stepping_seconds += step_seconds
            times.loading_seconds += waiting_seconds * has_loaded
            times.waiting_seconds += waiting_seconds * (not has_loaded)

    def take(self) -> Times | None:
        """None if the model has not been called since the last time."""
        times, self.times = self.times, None
        if times:
            times.ended, times.disk_bytes = time.time(), max(times.disk_bytes, _read_by_process() - self._read_before)
        return times

    def _start(self) -> Times:
        self.times, self._read_before = Times(started=time.time(), ended=time.time()), _read_by_process()
        return self.times


def _read_by_process() -> int:
    """Only Linux tells reads from a disk apart from those that the file cache answered."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError, RuntimeError, ValueError, psutil.Error):  # Some sandboxes.
            return int(psutil.Process().io_counters().read_bytes)
    return 0
