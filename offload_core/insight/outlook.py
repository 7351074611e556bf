"""What limits a model's step, and what another budget or encoding would give."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from ..encodings.choices import ENCODINGS
from ..encodings.eight_bit import multiplies_faster_in_eight_bits
from ..planner.forecast import Forecast, Point, SlowSource, WeightSize, curve, point_at
from ..planner.step_model import Profile
from ..streaming.trace import RunStats
from ..weights.weight import Weight
from .estimates import estimated_eight_bit, estimated_sizes

# By how much a step must exceed its compute, or its forecast, before something else is blamed.
_NOTICEABLE = 1.1
# Fewer bytes than this say nothing of their source's rate.
_SMALLEST_SLOW_SHARE = 0.02


class Limit(Enum):
    COMPUTE = "compute"
    LINK = "link"
    STAGING = "staging"  # The link waits for weights that are not in locked RAM.
    DISK = "disk"


class Forecasts:
    """Step times for other budgets, from one traced step: as the model is, and in each smaller encoding."""

    def __init__(self, profile: Profile, weights: Sequence[Weight], fixed_bytes: int, page_bytes: int) -> None:
        """`weights` are in the VBAR's order."""
        self.profile = profile
        sizes = [WeightSize(weight.form.wire.nbytes, weight.form.resident.nbytes) for weight in weights]
        self.own = Forecast(profile, sizes, fixed_bytes, page_bytes)
        self.encoded: dict[str, Forecast] = {}
        for name, choice in ENCODINGS.items():
            if estimate := estimated_sizes(weights, choice):
                self.encoded[name] = Forecast(profile, estimate.sizes, fixed_bytes + estimate.scratch, page_bytes)
        faster = (
            weights and multiplies_faster_in_eight_bits(weights[0].device) and estimated_eight_bit(weights, profile)
        )
        self.eight_bit = Forecast(*faster, fixed_bytes, page_bytes) if faster else None


@dataclass(frozen=True)
class Outlook:
    forecasts: Forecasts
    budget_bytes: int
    limit: Limit
    slow: SlowSource | None

    @classmethod
    def after(cls, run: RunStats, forecasts: Forecasts, budget_bytes: int) -> "Outlook":
        expected, measured = forecasts.own.at(budget_bytes), run.step_seconds or 0.0
        slow_bytes = min(expected.streamed_bytes, run.disk_bytes_per_step or run.staged_bytes_per_step)
        if slow_bytes > _SMALLEST_SLOW_SHARE * expected.streamed_bytes and measured > _NOTICEABLE * expected.seconds:
            slow = SlowSource(expected.streamed_bytes - slow_bytes, (measured - expected.seconds) / slow_bytes)
            return cls(forecasts, budget_bytes, Limit.DISK if run.disk_bytes_per_step else Limit.STAGING, slow)
        waits = expected.seconds > _NOTICEABLE * forecasts.own.compute_seconds
        return cls(forecasts, budget_bytes, Limit.LINK if waits else Limit.COMPUTE, None)

    def point(self, more_bytes: int = 0) -> Point:
        return point_at(self.forecasts.own, self.budget_bytes + more_bytes, self.slow)

    def seconds_by_encoding(self) -> dict[str, float]:
        """The step time in each encoding that fits the budget. Decoding, a few percent, is left out."""
        return {
            name: point_at(forecast, self.budget_bytes, self.slow).seconds
            for name, forecast in self.forecasts.encoded.items()
            if forecast.least_bytes <= self.budget_bytes
        }

    def seconds_in_eight_bits(self) -> float | None:
        forecast = self.forecasts.eight_bit
        return None if forecast is None else point_at(forecast, self.budget_bytes, self.slow).seconds

    def curve(self) -> tuple[list[Point], Point]:
        return curve(self.forecasts.own, self.slow)
