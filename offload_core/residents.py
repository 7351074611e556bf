"""A model's managed weights in their VBAR, and which of them hold the right bytes now."""

from collections.abc import Sequence

import torch

from .planner.addresses import address_order
from .planner.split import Demand
from .sizes import align_up
from .vbar import VBAR, Allocation, Annex
from .weight import Weight


class Residents:
    def __init__(self, weights: Sequence[Weight], device: torch.device, annex: Annex) -> None:
        order = address_order([weight.name for weight in weights], [weight.wire.nbytes for weight in weights])
        self.in_module_order = weights
        self.by_rank = [weights[index] for index in order]
        self.rank = {weight: rank for rank, weight in enumerate(self.by_rank)}
        self.signatures: dict[Weight, int] = {}  # What each allocation's signature was when the weight was loaded.
        self._device = device
        self._annex = annex
        self._lay_out()

    def is_loaded(self, weight: Weight) -> bool:
        return self.signatures.get(weight, -1) == self.allocations[weight].signature

    def loaded_bytes(self) -> int:
        return sum(weight.layout.data_bytes for weight in self.by_rank if self.is_loaded(weight))

    def mark_stale(self, weights: Sequence[Weight]) -> None:
        """Their recipes changed. Addresses move only if that changed a size."""
        for weight in weights:
            self.signatures.pop(weight, None)
        if any(self.allocations[weight].nbytes != weight.layout.nbytes for weight in weights):
            self.vbar.set_watermark(0)
            self.vbar.annex, priority = None, self.vbar.priority
            self._lay_out()
            self.vbar.priority = priority

    def demand(self) -> Demand:
        unsettled = (weight for weight in self.by_rank if weight.needs_settling and not self.is_loaded(weight))
        return Demand(
            prefix_bytes=self._prefix_bytes,
            wire_sizes=[weight.wire.nbytes for weight in self.by_rank],
            largest_unsettled=max((weight.wire.nbytes for weight in unsettled), default=0),
            page_bytes=self.vbar.page_bytes,
        )

    def watermark_for(self, residents: int) -> int:
        return self.allocations[self.by_rank[residents - 1]].end if residents else 0

    def _lay_out(self) -> None:
        self.vbar = VBAR(sum(weight.layout.nbytes for weight in self.by_rank), self._device)
        self.vbar.annex = self._annex
        self.allocations: dict[Weight, Allocation] = {
            weight: self.vbar.allocate(weight.layout.nbytes) for weight in self.by_rank
        }
        self._prefix_bytes = [0, *(align_up(each.end, self.vbar.page_bytes) for each in self.allocations.values())]
