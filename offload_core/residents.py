"""A model's managed weights in their VBAR, and which of them hold the right bytes now."""

import bisect
from collections.abc import Sequence
from itertools import count, takewhile

import torch

from .planner.addresses import address_order
from .planner.promotion import Expert, trades
from .planner.split import Demand
from .sizes import align_up
from .vbar import VBAR, Allocation, Annex
from .weight import Weight

# What is left of an expert's count after each round, so that the residents follow a change of routing.
_USES_KEPT = 7 / 8


class Residents:
    """The VBAR holds ordinary weights, then the blocks' state, then experts. All but experts are scheduled."""

    def __init__(
        self, weights: Sequence[Weight], experts: Sequence[Weight], device: torch.device, annex: Annex
    ) -> None:
        self.uses = dict.fromkeys(experts, 0.0)
        self._ordinary = [weight for weight in weights if weight not in self.uses]
        self.scheduled = self._ordinary  # In module order.
        self.states: Sequence[Weight] = []
        self.by_rank = [*_in_address_order(self._ordinary), *experts]
        self.rank = {weight: rank for rank, weight in enumerate(self.by_rank)}
        self.allocations: dict[Weight, Allocation] = {}
        self.signatures: dict[Weight, int] = {}  # What each allocation's signature was when the weight was loaded.
        self._device = device
        self._annex = annex
        self._uses_after_round = 0.0
        self._lay_out()

    def is_loaded(self, weight: Weight) -> bool:
        allocation = self.allocations.get(weight)
        return allocation is not None and self.signatures.get(weight, -1) == allocation.signature

    def loaded_bytes(self) -> int:
        return sum(weight.layout.data_bytes for weight in self.by_rank if self.is_loaded(weight))

    def mark_stale(self, weights: Sequence[Weight]) -> None:
        """Their recipes changed. Addresses move only if that changed a size."""
        for weight in weights:
            self.signatures.pop(weight, None)
        if [self.allocations[weight].nbytes for weight in self.by_rank] != self._place_sizes():
            self._lay_out_anew()

    def set_weights(self, weights: Sequence[Weight], experts: Sequence[Weight]) -> None:
        uses = {expert: self.uses.get(expert, 0.0) for expert in experts}
        ordinary = [weight for weight in weights if weight not in uses]
        if ordinary != self._ordinary or uses != self.uses:
            self._ordinary, self.uses = ordinary, uses
            self.scheduled = [*ordinary, *self.states]
            self._rank_anew([*_in_address_order(ordinary), *_in_address_order(self.states), *experts])

    def set_states(self, states: Sequence[Weight]) -> None:
        ordinary, experts = self.by_rank[: len(self._ordinary)], self.by_rank[len(self.scheduled) :]
        self.states, self.scheduled = states, [*self._ordinary, *states]
        self._rank_anew([*ordinary, *_in_address_order(states), *experts])

    def _rank_anew(self, by_rank: list[Weight]) -> None:
        """Places stay up to the first whose size changes, unless the addresses run out."""
        before, places = self.by_rank, [self.allocations[weight] for weight in self.by_rank]
        self.by_rank = by_rank
        for weight, _ in set(zip(before, count())).difference(zip(self.by_rank, count())):
            del self.rank[weight], self.allocations[weight]
            self.signatures.pop(weight, None)
        self.rank.update(zip(self.by_rank, count()))
        sizes = self._place_sizes()
        if sum(sizes) > self.vbar.nbytes:
            self._lay_out_anew()
            return
        kept = [
            place for place, _ in takewhile(lambda each: each[0].nbytes == each[1], zip(places, sizes, strict=False))
        ]
        self.allocations.update(zip(self.by_rank, kept, strict=False))
        self._allocate_from(len(kept))

    def promote(self, residents: int, replanned: bool) -> None:
        """Give the places among the first `residents` to the most used experts. They load when next used.

        A round lasts for as many uses as there are experts, so that sorting them costs little beside serving them.
        """
        first, uses = len(self.scheduled), sum(self.uses.values())
        round_is_over = uses - self._uses_after_round >= len(self.uses)
        if first < residents < len(self.by_rank) and (round_is_over or replanned):
            standing = [
                Expert(self.allocations[weight].nbytes, self.uses[weight], self.is_loaded(weight))
                for weight in self.by_rank[first:]
            ]
            if chosen := trades(standing, residents - first):
                self.vbar.arbiter.backend.synchronize()  # The copy stream will overwrite what a layer may be reading.
            for held, rival in chosen:
                self._trade(self.by_rank[first + held], self.by_rank[first + rival])
        if round_is_over:
            self.uses = {weight: used * _USES_KEPT for weight, used in self.uses.items()}
            self._uses_after_round = uses * _USES_KEPT

    def demand(self) -> Demand:
        """That of the scheduled weights."""
        scheduled = self.by_rank[: len(self.scheduled)]
        unsettled = (weight for weight in scheduled if weight.needs_settling and not self.is_loaded(weight))
        return Demand(
            prefix_bytes=self.prefix_bytes[: len(scheduled) + 1],
            wire_sizes=[weight.wire.nbytes for weight in scheduled],
            largest_unsettled=max((weight.wire.nbytes for weight in unsettled), default=0),
            page_bytes=self.vbar.page_bytes,
        )

    def count_within(self, nbytes: int) -> int:
        return bisect.bisect_right(self.prefix_bytes, nbytes) - 1

    def watermark_for(self, residents: int) -> int:
        return self.allocations[self.by_rank[residents - 1]].end if residents else 0

    def _trade(self, one: Weight, other: Weight) -> None:
        rank, allocations = self.rank, self.allocations
        self.signatures.pop(one, None)
        self.signatures.pop(other, None)
        self.by_rank[rank[one]], self.by_rank[rank[other]] = other, one
        rank[one], rank[other] = rank[other], rank[one]
        allocations[one], allocations[other] = allocations[other], allocations[one]

    def _place_sizes(self) -> list[int]:
        """Experts stored at one size get places of one size, however each has packed, so that they can trade."""
        largest: dict[int, int] = {}
        for expert in self.uses:
            stored = expert.stored_layout.nbytes
            largest[stored] = max(largest.get(stored, 0), expert.layout.nbytes)
        return [
            largest[each.stored_layout.nbytes] if each in self.uses else each.layout.nbytes for each in self.by_rank
        ]

    def _lay_out_anew(self) -> None:
        self.vbar.set_watermark(0)
        self.vbar.annex, priority = None, self.vbar.priority
        self._lay_out()
        self.vbar.priority = priority

    def _lay_out(self) -> None:
        nbytes, state_bytes = sum(self._place_sizes()), sum(state.layout.nbytes for state in self.states)
        # State has the spare addresses, so that it never changes the page size, and with that the model's minimum.
        self.vbar = VBAR(nbytes - state_bytes, self._device, spare_bytes=nbytes + state_bytes)
        self.vbar.annex = self._annex
        self._allocate_from(0)

    def _allocate_from(self, rank: int) -> None:
        self.vbar.keep_allocations(rank)
        places = zip(self.by_rank[rank:], self._place_sizes()[rank:], strict=True)
        self.allocations.update((weight, self.vbar.allocate(nbytes)) for weight, nbytes in places)
        # [n] is the memory that the first n take.
        self.prefix_bytes = [0, *(align_up(self.allocations[each].end, self.vbar.page_bytes) for each in self.by_rank)]
        largest_expert = max((expert.wire.nbytes for expert in self.uses), default=0)
        self.expert_ring_bytes = align_up(2 * largest_expert, self.vbar.page_bytes)  # One arrives while one computes.


def _in_address_order(weights: Sequence[Weight]) -> list[Weight]:
    order = address_order([weight.name for weight in weights], [weight.wire.nbytes for weight in weights])
    return [weights[index] for index in order]
