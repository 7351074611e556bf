"""The step time to expect under another budget, or with weights of another size."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ..base.sizes import align_up
from .split import Demand, choose_split
from .step_model import Profile, predict_step_seconds

_CURVE_POINTS = 10
_HALVINGS = 4
_POINTS_KEPT = 64
# A step this close to the fastest counts as costing nothing.
_NEGLIGIBLE = 1.02


class WeightSize(NamedTuple):
    wire_bytes: int
    resident_bytes: int


class Point(NamedTuple):
    budget_bytes: int
    seconds: float
    streamed_bytes: int


class Forecast:
    """Plays one traced step again with other splits. `sizes` are in the VBAR's order."""

    def __init__(self, profile: Profile, sizes: Sequence[WeightSize], fixed_bytes: int, page_bytes: int) -> None:
        ends = itertools.accumulate(size.resident_bytes for size in sizes)
        prefix_bytes = [0, *(align_up(end, page_bytes) for end in ends)]
        self._demand = Demand(prefix_bytes, [size.wire_bytes for size in sizes], 0, page_bytes)
        self._play = functools.lru_cache(_POINTS_KEPT)(functools.partial(_play, profile, self._demand, fixed_bytes))
        self.least_bytes = fixed_bytes + self._demand.least_bytes
        self.most_bytes = fixed_bytes + self._demand.most_bytes
        self.compute_seconds = profile.compute_seconds

    def at(self, budget_bytes: int) -> Point:
        return self._play(max(budget_bytes, self.least_bytes))


def _play(profile: Profile, demand: Demand, fixed_bytes: int, budget_bytes: int) -> Point:
    # Tuning the ring as the planner does would take twelve times as long, and gains a few percent at most.
    split = choose_split(demand, budget_bytes - fixed_bytes, None)
    streamed = sum(demand.wire_sizes[use.rank] for use in profile.uses if use.rank >= split.residents)
    return Point(budget_bytes, predict_step_seconds(profile, demand.wire_sizes, *split), streamed)


class SlowSource(NamedTuple):
    """A source that fed a measured step more slowly than the link would have: the disk, or staging."""

    faster_bytes: int  # Streamed from faster ones, which go on holding that much.
    seconds_per_byte: float  # Beyond the forecast.

    def slowing(self, point: Point) -> Point:
        slow_bytes = max(0, point.streamed_bytes - self.faster_bytes)
        return point._replace(seconds=point.seconds + slow_bytes * self.seconds_per_byte)


def point_at(forecast: Forecast, budget_bytes: int, slow: SlowSource | None) -> Point:
    point = forecast.at(budget_bytes)
    return point if slow is None else slow.slowing(point)


def curve(forecast: Forecast, slow: SlowSource | None) -> tuple[list[Point], Point]:
    """Points from the smallest budget to the whole model, and the first of them that costs no time."""

    def is_free(budget_bytes: int) -> bool:
        return point_at(forecast, budget_bytes, slow).seconds <= _NEGLIGIBLE * forecast.compute_seconds

    least, span = forecast.least_bytes, forecast.most_bytes - forecast.least_bytes
    # Closer together at the low end, where the ring's depth bends the curve.
    budgets = sorted({least + span * index**2 // _CURVE_POINTS**2 for index in range(_CURVE_POINTS + 1)})
    first_free = next(index for index, budget in enumerate(budgets) if is_free(budget))
    costly, free = budgets[max(0, first_free - 1)], budgets[first_free]
    for _ in range(_HALVINGS):
        middle = (costly + free) // 2
        costly, free = (costly, middle) if is_free(middle) else (middle, free)
    points = [point_at(forecast, budget, slow) for budget in sorted({*budgets, free})]
    return points, point_at(forecast, free, slow)
