"""What a model will hold on the device, decided from sizes and times alone."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from .split import Demand, Split, choose_split
from .step_model import Profile


@dataclass(frozen=True)
class Needs:
    """What a model's weights take of the device."""

    scheduled: Demand
    prefix_bytes: Sequence[int]  # As the demand's, and going on through the weights that are fetched on demand.
    small_bytes: int  # Small weights and buffers.
    on_demand_ring_bytes: int
    scratch_bytes: int

    @property
    def fixed_bytes(self) -> int:
        return self.small_bytes + self.on_demand_ring_bytes + self.scratch_bytes

    @property
    def least_bytes(self) -> int:
        return self.fixed_bytes + self.scheduled.least_bytes

    @property
    def most_bytes(self) -> int:
        return self.fixed_bytes + self.scheduled.most_bytes + self.prefix_bytes[-1] - self.scheduled.prefix_bytes[-1]


@dataclass(frozen=True)
class Plan:
    """It never changes, so any thread may read it. A different plan has a higher `generation`."""

    generation: int
    needs: Needs
    allowed_bytes: int
    profile: Profile | None
    split: Split

    @property
    def held_bytes(self) -> int:
        """Once all residents are loaded. Scratch is not held between layers."""
        needs, (residents, ring_bytes) = self.needs, self.split
        return needs.small_bytes + needs.on_demand_ring_bytes + needs.prefix_bytes[residents] + ring_bytes


NO_PLAN = Plan(0, Needs(Demand([0], [], 0, 1), [0], 0, 0, 0), 0, None, Split(0, 0))


def plan(needs: Needs, allowed_bytes: int, profile: Profile | None, previous: Plan = NO_PLAN) -> Plan:
    """`allowed_bytes` is at least `needs.least_bytes`. The same question gets the previous plan itself."""
    if (needs, allowed_bytes, profile) == (previous.needs, previous.allowed_bytes, previous.profile):
        return previous
    room = allowed_bytes - needs.fixed_bytes
    split = choose_split(needs.scheduled, room, profile)
    if split.residents == len(needs.scheduled.wire_sizes):  # The others get what is left once nothing else streams.
        split = split._replace(residents=bisect.bisect_right(needs.prefix_bytes, room - split.ring_bytes) - 1)
    return Plan(previous.generation + 1, needs, allowed_bytes, profile, split)
