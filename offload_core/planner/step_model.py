"""Predicts a step's time from a traced one, for any choice of residents and ring."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .ring_layout import reuse_distances, ring_offsets

# The ring starts empty; by the last of these steps the pipeline has settled.
_STEPS_SIMULATED = 3


class Use(NamedTuple):
    """One layer's turn in a step. `rank` is its weight's place in the VBAR."""

    rank: int
    seconds_before: float  # Compute since the previous layer let go of its weight.
    seconds_held: float


@dataclass(frozen=True)
class Profile:
    uses: Sequence[Use]
    link_bytes_per_second: float

    @property
    def compute_seconds(self) -> float:
        return sum(use.seconds_before + use.seconds_held for use in self.uses)

    def within(self, step_seconds: float) -> "Profile":
        """Scaled down to a step of this length. Timing each layer slows a step that Python limits."""
        if self.compute_seconds <= step_seconds:
            return self
        scale = step_seconds / self.compute_seconds
        uses = [Use(rank, before * scale, held * scale) for rank, before, held in self.uses]
        return Profile(uses, self.link_bytes_per_second)


def predict_step_seconds(profile: Profile, wire_sizes: Sequence[int], residents: int, ring_bytes: int) -> float:
    """Play the two streams against each other, with the first `residents` weights needing no copy."""
    sizes = [wire_sizes[use.rank] for use in profile.uses if use.rank >= residents]
    distances = reuse_distances(sizes, ring_offsets(sizes, ring_bytes))
    released: list[float] = []
    compute = link = step_start = 0.0
    for _ in range(_STEPS_SIMULATED):
        step_start = compute
        for rank, seconds_before, seconds_held in profile.uses:
            compute += seconds_before
            if rank < residents:
                compute += seconds_held
                continue
            previous_user = len(released) - distances[len(released) % len(sizes)]
            if previous_user >= 0:
                link = max(link, released[previous_user])
            link += wire_sizes[rank] / profile.link_bytes_per_second
            compute = max(compute, link) + seconds_held
            released.append(compute)
    return compute - step_start
