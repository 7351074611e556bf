"""Writes to a model's weights. Any thread may make one at any time, and the engine takes them up between steps."""

import threading
from collections.abc import Iterable

import torch

from ..base.layout import is_plain
from ..weights.form import DENSE
from ..weights.weight import Weight
from .parameters import Parameters
from .small_weights import SmallWeights


class Writes:
    def __init__(self, parameters: Parameters, small: SmallWeights) -> None:
        self._parameters = parameters
        self._small = small
        self._waiting: dict[Weight, None] = {}
        self._lock = threading.RLock()

    def make(self, weight: Weight, values: torch.Tensor | Weight, is_served: bool) -> None:
        with self._lock:
            self._waiting.update(dict.fromkeys(self._parameters.kind_of(weight).write(weight, values, is_served)))
            self._small.refresh(weight)

    def collect(self, weights: Iterable[Weight]) -> None:
        """Find the writes to the device's copies of these small weights."""
        with self._lock:
            self._small.collect_writes(weights, self._from_copy)

    def take_up(self, thorough: bool) -> dict[Weight, bool]:
        """Make the written values the weights' own. Returns those weights, and whether each has a new shape or type.

        `thorough` also compares version counters, which finds the writes that passed no placeholder.
        """
        with self._lock:
            if thorough:
                self.collect(self._small.written())
                for weight in self._parameters.sites.changed_behind_our_back():
                    weight.move_to(weight.stored)  # Which drops its locked copy.
                    changed = weight.unpatched.snapshot()
                    changed.storage = DENSE if is_plain(changed.stored) else changed.storage
                    self.make(weight, changed, is_served=False)
            before = {weight: weight.stored_layout.parts for weight in self._waiting}
            for weight in before:
                weight.take_up_write()
            self._waiting.clear()
        return {weight: weight.stored_layout.parts != parts for weight, parts in before.items()}

    def _from_copy(self, weight: Weight, tensor: torch.Tensor) -> None:
        self._waiting.update(dict.fromkeys(self._parameters.kind_of(weight).write(weight, tensor, is_served=True)))
