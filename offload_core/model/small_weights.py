"""The copies on the device of weights that are too small to stream. They are real tensors, and may be written."""

import weakref
from collections.abc import Callable, Iterable

import torch

from ..base.gradients import share_gradient
from ..base.layout import Layout, plain_parts, with_parts
from ..base.subclassing import mark_as_parameter
from ..base.watched import Watched
from ..weights.weight import Weight
from .sites import Sites

_OWN_USES_OF_STORAGE = 2  # By the tensor that asks, and by the object that it is asked through.


class SmallWeights:
    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._versions: dict[Weight, int] = {}

    def __contains__(self, weight: Weight) -> bool:
        return weight in self._sites.loaded

    def load(self, weight: Weight) -> None:
        with torch.inference_mode(False):
            self._keep(weight, with_parts(weight.read(), Watched.on))

    def collect_writes(self, weights: Iterable[Weight], write: Callable[[Weight, torch.Tensor], None]) -> None:
        """Pass on the values of those that have been written since the last call."""
        for weight in weights:
            tensor = self._sites.loaded.get(weight)
            if tensor is not None and (version := _version_of(tensor)) != self._versions[weight]:
                self._versions[weight] = version
                write(weight, tensor)

    def written(self) -> list[Weight]:
        """Those that `collect_writes` would pass on. Every step asks."""
        loaded, versions = self._sites.loaded, self._versions
        with torch._C.DisableTorchFunctionSubclass():
            return [
                weight
                for weight, tensor in loaded.items()
                if (tensor._version if type(tensor) is Watched else _version_of(tensor)) != versions[weight]
            ]

    def refresh(self, weight: Weight) -> None:
        """Copy newly written values into the device's tensor, so that whoever holds it sees them."""
        if (tensor := self._sites.loaded.get(weight)) is None:
            return
        values = weight.read()
        if Layout([values]).parts != Layout([tensor]).parts:
            self.load(weight)
            return
        with torch.no_grad():
            for part, new in zip(plain_parts(tensor), plain_parts(values), strict=True):
                part.copy_(new)
        self._keep(weight, tensor)

    def forget(self, weight: Weight) -> None:
        if self._sites.loaded.pop(weight, None) is not None:
            del self._versions[weight]
            self._sites.show(weight)

    def unload(self, weight: Weight) -> None:
        """Drop the copy, unless other code holds it: its memory would not come free, and a write to it must count."""
        if not isinstance(self._sites.loaded[weight], Watched):
            self.forget(weight)
            return
        held, alias = weakref.ref(self._sites.loaded[weight]), self._sites.loaded[weight].detach()
        self.forget(weight)
        if torch._C._storage_Use_Count(alias.untyped_storage()._cdata) > _OWN_USES_OF_STORAGE:
            self._keep(weight, alias if (tensor := held()) is None else tensor)

    def _keep(self, weight: Weight, tensor: torch.Tensor) -> None:
        mark_as_parameter(tensor)
        if isinstance(tensor, Watched):
            share_gradient(tensor, weight)
        self._sites.loaded[weight], self._versions[weight] = tensor, _version_of(tensor)
        self._sites.show(weight)


def _version_of(tensor: torch.Tensor) -> int:
    return sum(part._version for part in plain_parts(tensor))
