"""Writes to a model's weights. Any thread may make one at any time, and the engine takes them up between steps."""

import threading
from collections.abc import Iterable

import torch

from .parameters import Parameters
from .small_weights import SmallWeights
from .weight import Weight


class Writes:
    def __init__(self, parameters: Parameters, small: SmallWeights) -> None:
        self._parameters = parameters
        self._small = small
        self._waiting: dict[Weight, None] = {}
        self._lock = threading.RLock()

    def make(self, weight: Weight, values: torch.Tensor | Weight, is_served: bool) -> None:
        with self._lock:
            self._waiting.update(dict.fromkeys(self._parameters.write(weight, values, is_served)))
            self._small.refresh(weight)

    def collect(self, weights: Iterable[Weight]) -> None:
        """Find those that were made to the copies of these small weights."""
        with self._lock:
            self._small.collect_writes(weights, self._from_copy)

    def take_up(self, thorough: bool) -> dict[Weight, bool]:
        """Returns the weights that have changed, and for each whether its shape or type has.

        `thorough` also looks for the writes that nobody has told of.
        """
        with self._lock:
            if thorough:
                self.collect([*self._parameters.sites.loaded])
                for weight in self._parameters.sites.changed_behind_our_back():
                    weight.move_to(weight.stored)  # Which drops its pinned copy.
                    self.make(weight, weight.unpatched.without_packing(), is_served=False)
            before = {weight: weight.stored_layout.parts for weight in self._waiting}
            for weight in before:
                weight.take_up_write()
            self._waiting.clear()
        return {weight: weight.stored_layout.parts != parts for weight, parts in before.items()}

    def _from_copy(self, weight: Weight, tensor: torch.Tensor) -> None:
        self._waiting.update(dict.fromkeys(self._parameters.write(weight, tensor, is_served=True)))
