"""Turns a model's allowance into residents, a ring and a schedule, and keeps them so between steps."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .allowance import Allowance
from .arbiter import Tenant
from .backends.base import DeviceMemory
from .planner.split import Demand, Split, choose_split
from .planner.step_model import Profile
from .ram.host_memory import HostMemory, Traffic
from .residents import Residents
from .scope import Scope
from .source import Source
from .streamer import Streamers
from .weight import Weight
from .workspace import Workspace


class _Question(NamedTuple):
    room: int
    largest_unsettled: int
    profile: Profile | None


class Placement:
    def __init__(
        self, allowance: Allowance, residents: Residents, workspace: Workspace, streamers: Streamers, host: HostMemory
    ) -> None:
        self.scratch_bytes = 0
        self.allowed_bytes = 0
        self.split = Split(0, 0)
        self.crossing: Sequence[Weight] = ()  # What the coming step will copy, in order. Experts are not known.
        self._allowance = allowance
        self._residents = residents
        self._workspace = workspace
        self._streamers = streamers
        self._host = host
        self._question: _Question | None = None
        allowance.shared.parts.add(self)

    @property
    def tenant(self) -> Tenant:
        return self._residents.vbar

    @property
    def claimed_bytes(self) -> int:
        """While its plan stands, it goes on loading up to that without asking again."""
        vbar = self._residents.vbar
        return max(vbar.held_bytes, vbar.granted_bytes + self.scratch_bytes * self.is_current)

    @property
    def is_current(self) -> bool:
        """False until `apply`, and again once a setting changes or memory is taken away."""
        return self._residents.vbar.granted_bytes > 0

    @property
    def least_bytes(self) -> int:
        return self.fixed_bytes + self._residents.demand().least_bytes

    @property
    def most_bytes(self) -> int:
        demand = self._residents.demand()
        expert_bytes = self._residents.prefix_bytes[-1] - demand.prefix_bytes[-1]
        return self.fixed_bytes + demand.most_bytes + expert_bytes

    @property
    def fixed_bytes(self) -> int:
        return self._workspace.small_bytes + self._residents.expert_ring_bytes + self.scratch_bytes

    @property
    def uses_link(self) -> bool:
        return bool(self.crossing or self._streamed_experts())

    def invalidate(self) -> None:
        self._residents.vbar.granted_bytes = 0
        self._question = None

    def apply(self, memory: DeviceMemory, traced: Sequence[Weight], profile: Profile | None, scope: Scope) -> bool:
        """Bring the device in line with what is allowed now. Returns whether anything changed."""
        vbar, demand = self._residents.vbar, self._residents.demand()
        vbar.prioritize()
        pool = self._allowance.pool(memory, self.scratch_bytes)
        self.allowed_bytes = self._allowance.allowed(vbar, pool, self.fixed_bytes + demand.least_bytes)
        question = _Question(self.allowed_bytes - self.fixed_bytes, demand.largest_unsettled, profile)
        split = self.split if question == self._question else self._split(demand, question.room, profile)
        changed = split != self.split or not self.is_current
        self._question, self.split, vbar.granted_bytes = question, split, 0

        # Shrink before growing, so that the budget holds at every moment.
        vbar.set_watermark(self._residents.watermark_for(split.residents))
        if split.ring_bytes != self._streamers.scheduled.ring_bytes:
            self._streamers.scheduled.drop_ring()
        held = self.fixed_bytes - self.scratch_bytes + self._residents.prefix_bytes[split.residents] + split.ring_bytes
        self._allowance.shared.make_room(held + self.scratch_bytes, sparing=vbar)
        vbar.arbiter.make_room(vbar, held + self.scratch_bytes, pool)
        if self._allowance.cache_is_in_the_way(memory, growth_bytes=held - vbar.held_bytes):
            vbar.arbiter.backend.empty_cache()

        self._residents.promote(split.residents, replanned=changed)
        self.crossing = [each for each in traced or self._residents.scheduled if not self._residents.is_loaded(each)]
        self._host.prepare(self._traffic(order_is_traced=bool(traced)))
        if changed:
            self._workspace.load(scope)
            self._streamers.scheduled.make_ring(split.ring_bytes, vbar.page_bytes)
            self._streamers.experts.make_ring(self._residents.expert_ring_bytes, vbar.page_bytes)
        vbar.granted_bytes = max(1, held)
        return changed

    def schedule(self) -> list[Weight]:
        """What will pass through the ring every step; nothing, while residents need the ring to settle."""
        rank, residents = self._residents.rank, self.split.residents
        if any(weight.needs_settling and rank[weight] < residents for weight in self.crossing):
            return []
        return [weight for weight in self.crossing if rank[weight] >= residents]

    def notice_refusals(self) -> None:
        """If the driver had less than it reported, stop asking for the rest."""
        vbar = self._residents.vbar
        if vbar.watermark < self._residents.watermark_for(self.split.residents):
            self._allowance.stay_under(vbar.held_bytes + self.scratch_bytes)

    def give_way(self) -> bool:
        """Make more room after running out of memory. False means that nothing is left to give.

        Models of lower rank pay first, then this one down to its minimum, then those that outrank it.
        """
        vbar, allowance, least = self._residents.vbar, self._allowance, self.least_bytes
        arbiter, planned = vbar.arbiter, min(self.allowed_bytes, self.most_bytes)
        payable = arbiter.held_below(vbar)
        if not payable and planned <= least:
            payable = arbiter.held_bytes() - vbar.held_bytes
        if payable and arbiter.shed(min(payable, allowance.next_retreat(payable)), sparing=vbar):
            return True
        if planned <= least:
            return False
        allowance.retreat(planned, least)
        self.allowed_bytes = allowance.allowed(vbar, arbiter.total_bytes, least)
        vbar.shed(vbar.held_bytes - self.allowed_bytes)
        return True

    def _split(self, demand: Demand, room: int, profile: Profile | None) -> Split:
        """Experts get what is left once nothing else streams."""
        split = choose_split(demand, room, profile)
        if split.residents < len(demand.wire_sizes):
            return split
        return split._replace(residents=self._residents.count_within(room - split.ring_bytes))

    def _streamed_experts(self) -> list[Weight]:
        return self._residents.by_rank[max(self.split.residents, len(self._residents.scheduled)) :]

    def _traffic(self, order_is_traced: bool) -> Traffic:
        crossing = dict.fromkeys(self.crossing)
        streamed = [weight for weight in self._residents.by_rank[self.split.residents :] if weight in crossing]
        # While residents load, they are sent when reached and the others ahead of that.
        in_order = order_is_traced and len(streamed) == len(crossing)
        order, experts = self.crossing if in_order else crossing, self._streamed_experts()
        return Traffic(_unlocked_sources(order), _unlocked_sources(streamed), in_order, _unlocked_sources(experts))


def _unlocked_sources(weights: Iterable[Weight]) -> list[Source]:
    """One whose own pages are locked needs no route."""
    return [source for weight in weights for source in weight.sources if source.locked is None]
