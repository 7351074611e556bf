"""Progress through a step that loads the model."""

from collections.abc import Sequence

from .scope import Scope
from .weight import Weight


class LoadingProgress:
    """Loading happens as the first step reaches each weight, so that step's progress is the load's."""

    def __init__(self, scope: Scope, weights: Sequence[Weight]) -> None:
        self._scope = scope
        self._waiting = set(weights)
        self._done = 0
        self._total = sum(weight.wire.nbytes for weight in weights)

    def __call__(self, weight: Weight) -> None:
        if weight in self._waiting:
            self._waiting.remove(weight)
            self._done += weight.wire.nbytes
        self._scope.advance(self._done, self._total)
