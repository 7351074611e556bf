"""Divides a model's memory between residents and the ring."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..base.sizes import align_up
from .step_model import Profile, predict_step_seconds

# Ring sizes worth trying, in multiples of the largest weight.
_RING_DEPTHS = (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10, 12)
_UNTRACED_DEPTH = 4
# Changing the split costs a pause and some reloading, which a smaller predicted gain would not repay.
_WORTHWHILE_GAIN = 0.005


class Split(NamedTuple):
    residents: int
    ring_bytes: int


@dataclass(frozen=True)
class Demand:
    """What a model's weights need, each listed by its place in the VBAR."""

    prefix_bytes: Sequence[int]  # [n] is the memory that the first n residents take, page rounding included.
    wire_sizes: Sequence[int]
    largest_unsettled: int  # The largest weight that must pass through the ring to become resident.
    page_bytes: int

    def smallest_ring(self, residents: int) -> int:
        return align_up(max([self.largest_unsettled, *self.wire_sizes[residents:]]), self.page_bytes)

    @property
    def least_bytes(self) -> int:
        """Everything streams, one weight at a time; or, if that is less, nothing does."""
        return min(self.smallest_ring(0), self.most_bytes)

    @property
    def most_bytes(self) -> int:
        return self.prefix_bytes[-1] + self.smallest_ring(len(self.wire_sizes))


def choose_split(demand: Demand, room: int, profile: Profile | None) -> Split:
    """Pick the fastest split of `room`, which is at least `demand.least_bytes`."""
    count = len(demand.wire_sizes)
    if room >= demand.most_bytes:
        ring = demand.smallest_ring(count)
        return Split(count, 2 * ring if room >= demand.most_bytes + ring else ring)
    largest = max(demand.wire_sizes)
    untraced = _split_with_ring(demand, room, min(_UNTRACED_DEPTH * largest, max(2 * largest, room // 3)))
    if profile is None:
        return untraced
    largest = max(demand.wire_sizes[untraced.residents :])
    candidates = {untraced, *(_split_with_ring(demand, room, int(depth * largest)) for depth in _RING_DEPTHS)}
    seconds = {split: predict_step_seconds(profile, demand.wire_sizes, *split) for split in candidates}
    fastest = min(sorted(candidates, reverse=True), key=seconds.__getitem__)
    return fastest if seconds[fastest] < seconds[untraced] * (1 - _WORTHWHILE_GAIN) else untraced


def _split_with_ring(demand: Demand, room: int, wanted_ring: int) -> Split:
    """Keep the most residents that leave the wanted ring, which also gets the remainder."""

    def ring_beside(residents: int) -> int:
        left = room - demand.prefix_bytes[residents]
        return left - left % demand.page_bytes

    for residents in reversed(range(1, len(demand.wire_sizes))):
        if ring_beside(residents) >= wanted_ring and ring_beside(residents) >= demand.smallest_ring(residents):
            return Split(residents, ring_beside(residents))
    return Split(0, ring_beside(0))
