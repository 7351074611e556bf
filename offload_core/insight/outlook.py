"""What limits a model's step, and what another budget or encoding would give."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from ..encodings.choices import ENCODINGS
from ..encodings.eight_bit import faster_eight_bit_for
from ..planner.forecast import Forecast, Point, SlowSource, WeightSize, curve, point_at
from ..planner.step_model import Profile
from ..streaming.trace import RunStats
from ..weights.weight import Weight
from .estimates import decoding_bytes_per_second, estimated_eight_bit, estimated_sizes, with_decoding

# By how much a step must exceed its compute, or its forecast, before something else is blamed.
_NOTICEABLE = 1.1
# Fewer bytes than this say nothing of their source's rate.
_SMALLEST_SLOW_SHARE = 0.02
# A forecast that may be off by more is not shown.
_TOLERANCE = 1.15
# By how much it may differ from its own lowest estimate, or from the steps just run. The rest is for drift to come.
_DOUBT = 1.07
# By how much faster the link may be than it was timed, while readers took the RAM's bandwidth.
_HINDERED_LINK = 1.25
# What Python takes for an encoded or streamed layer on a slow host. A shorter step may be bound by that.
_PYTHON_SECONDS_PER_LAYER = 0.001


class Limit(Enum):
    COMPUTE = "compute"
    LINK = "link"
    STAGING = "staging"  # The link waits for weights that are not in locked RAM.
    DISK = "disk"


class Expectation(NamedTuple):
    seconds: float
    is_trusted: bool  # Otherwise it is good only for choosing between remedies.


class Forecasts:
    """Step times for other budgets, from one traced step: as the model is, and in each smaller encoding."""

    def __init__(self, profile: Profile, weights: Sequence[Weight], fixed_bytes: int, page_bytes: int) -> None:
        """`weights` are in the VBAR's order."""
        self.profile = profile
        self.python_seconds = _PYTHON_SECONDS_PER_LAYER * len(profile.uses)
        sizes = [WeightSize(weight.form.wire.nbytes, weight.form.resident.nbytes) for weight in weights]
        self.own = Forecast(profile, sizes, fixed_bytes, page_bytes)
        self.encoded: dict[str, Forecast] = {}
        for name, choice in ENCODINGS.items():
            if not (estimate := estimated_sizes(weights, choice)):
                continue
            if rate := decoding_bytes_per_second(max(weights, key=lambda each: each.form.served.nbytes), choice):
                decoding = with_decoding(profile, weights, estimate.sizes, rate)
                self.encoded[name] = Forecast(decoding, estimate.sizes, fixed_bytes + estimate.scratch, page_bytes)
        operands = faster_eight_bit_for(weights[0].device) if weights else None
        faster = operands and estimated_eight_bit(weights, profile, operands)
        self.eight_bit = Forecast(*faster, fixed_bytes, page_bytes) if faster else None


@dataclass(frozen=True)
class Outlook:
    forecasts: Forecasts
    budget_bytes: int
    limit: Limit
    slow: SlowSource | None
    explains_the_run: bool  # Whether the traced step, played again, takes what the last ones really took.

    @classmethod
    def after(
        cls, run: RunStats, forecasts: Forecasts, budget_bytes: int, latest_seconds: Sequence[float] = ()
    ) -> "Outlook":
        expected, measured = forecasts.own.at(budget_bytes), run.step_seconds or 0.0
        # Other programs may share the RAM's bandwidth, and then one step says little of the next.
        usual = statistics.fmean(latest_seconds or [measured])
        compute = forecasts.own.compute_seconds
        slow_bytes = min(expected.streamed_bytes, run.disk_bytes_per_step or run.staged_bytes_per_step)
        if slow_bytes > _SMALLEST_SLOW_SHARE * expected.streamed_bytes and measured > _NOTICEABLE * expected.seconds:
            slow = SlowSource(expected.streamed_bytes - slow_bytes, (measured - expected.seconds) / slow_bytes)
            limit = Limit.DISK if run.disk_bytes_per_step else Limit.STAGING
            # That source has been fitted to the last step's time, so the others and the compute are left to check.
            explains = _agree(measured, usual, _DOUBT) and _agree(compute, measured - run.waiting_seconds_per_step)
            return cls(forecasts, budget_bytes, limit, slow, explains)
        limit = Limit.LINK if expected.seconds > _NOTICEABLE * compute else Limit.COMPUTE
        explains = _agree(expected.seconds, usual, _DOUBT) and _agree(expected.seconds, measured)
        return cls(forecasts, budget_bytes, limit, None, explains)

    def point(self) -> Point:
        return point_at(self.forecasts.own, self.budget_bytes, self.slow)

    def with_vram(self, budget_bytes: int) -> Expectation:
        return self._expect(self.forecasts.own, budget_bytes, self.slow)

    def with_locked_ram(self, nbytes: int) -> Expectation:
        slow = self.slow and self.slow._replace(faster_bytes=nbytes)
        return self._expect(self.forecasts.own, self.budget_bytes, slow)

    def by_encoding(self) -> dict[str, Expectation]:
        """For each encoding that fits the budget and has kernels on this device."""
        return {
            name: self._expect(forecast, self.budget_bytes, self.slow, at_least=self.forecasts.python_seconds)
            for name, forecast in self.forecasts.encoded.items()
            if forecast.least_bytes <= self.budget_bytes
        }

    def in_eight_bits(self) -> Expectation | None:
        """Never trusted: its gain is assumed, and differs from card to card."""
        if (forecast := self.forecasts.eight_bit) is None:
            return None
        seconds = point_at(forecast, self.budget_bytes, self.slow).seconds
        return Expectation(max(seconds, self.forecasts.python_seconds), is_trusted=False)

    def curve(self) -> tuple[list[Point], Point]:
        return curve(self.forecasts.own, self.slow)

    def _expect(
        self, forecast: Forecast, budget_bytes: int, slow: SlowSource | None, at_least: float = 0
    ) -> Expectation:
        """A slow source's time may add to the link's, or hide behind it. The forecast holds if that matters little."""
        point = forecast.at(budget_bytes)
        added = hidden = point.seconds
        if slow is not None and self.slow is not None:
            now, added = self.point(), slow.slowing(point).seconds
            share_left = (point.streamed_bytes - slow.faster_bytes) / (now.streamed_bytes - self.slow.faster_bytes)
            hidden = max(forecast.compute_seconds, point.seconds / _HINDERED_LINK, share_left * now.seconds)
        seconds = max(added, at_least)
        is_sure = _agree(seconds, hidden, _DOUBT) and not self._python_matters(added)
        return Expectation(seconds, self.explains_the_run and is_sure)

    def _python_matters(self, seconds: float) -> bool:
        python = self.forecasts.python_seconds
        if self.slow is not None and seconds < _TOLERANCE * self.forecasts.own.compute_seconds:
            return not _agree(seconds, seconds - python)  # Staging's own calls were timed as if they were compute.
        return python > _TOLERANCE * seconds


def _agree(seconds: float, other_seconds: float, tolerance: float = _TOLERANCE) -> bool:
    return max(seconds, other_seconds) <= tolerance * min(seconds, other_seconds)
