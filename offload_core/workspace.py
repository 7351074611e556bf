"""A model's device memory outside its VBAR: the rings, and the small tensors that never stream."""

import weakref
from collections import deque

import torch

from .marks import running_modules
from .parameters import Parameters, Site
from .placeholder import Placeholder
from .resources import Holdings
from .scope import Scope
from .sizes import align_up
from .states import States
from .streamer import Streamers
from .weight import Weight

_TORCH_BLOCK = 512
# An address handed out between steps must stay valid for the kernel that it was asked for.
_COPIES_KEPT_FOR_ADDRESSES = 8


class Workspace:
    """Small weights are loaded through their recipes. Buffers, and parameters added later, just move."""

    def __init__(
        self, root: torch.nn.Module, device: torch.device, parameters: Parameters, states: States, streamers: Streamers
    ) -> None:
        self.small_bytes = 0
        self.small_data_bytes = 0
        self.is_loaded = False
        self.copies_in_use: deque[torch.Tensor] = deque(maxlen=_COPIES_KEPT_FOR_ADDRESSES)
        self._root = weakref.ref(root)
        self._device = device
        self._parameters = parameters
        self._states = states
        self._streamers = streamers
        self._loaded: set[Weight] = set()
        self._resources = Holdings()
        self._others: dict[tuple[int, str], Site] = {}
        self.survey()

    @property
    def nbytes(self) -> int:
        return self._streamers.ring_bytes + (self.small_bytes if self.is_loaded else 0)

    def survey(self) -> None:
        """Look at the module as it is now: a host may have swapped submodules since the last run."""
        others = {
            (id(table), name): Site(table, name)
            for module in self._running_modules()
            for table in (module._parameters, module._buffers)
            for name, tensor in table.items()
            if tensor is not None and (id(table), name) not in self._parameters.weight_at
            if (id(table), name) not in self._states
        }
        for key in self._others.keys() - others.keys():
            _move(self._others[key], torch.device("cpu"))
        self._others = others
        small = self._parameters.small
        self._unload(self._loaded.difference(small))
        sizes = [weight.layout.data_bytes for weight in small]
        sizes += [table[name].nbytes for table, name in others.values()]
        self.small_data_bytes = sum(sizes)
        self.small_bytes = sum(align_up(nbytes, _TORCH_BLOCK) for nbytes in sizes)

    def clear_out_unused(self) -> None:
        """Take the buffers of modules that never run off the device."""
        root = self._root()
        for module in set(root.modules() if root is not None else ()).difference(self._running_modules()):
            for name in module._buffers:
                _move(Site(module._buffers, name), torch.device("cpu"))

    def moves_others_of(self, module: torch.nn.Module) -> bool:
        """Whether it has buffers, or parameters added later, that come and go with the model."""
        tables = (module._parameters, module._buffers)
        return any((id(table), name) in self._others for table in tables for name in table)

    def holds(self, weight: Weight) -> bool:
        return weight in self._loaded

    def load(self, scope: Scope) -> None:
        if not self.is_loaded:
            self._resources.take(self._running_modules(), scope)
        self.is_loaded = True
        for weight in self._parameters.small:
            if weight not in self._loaded:
                scope.checkpoint()
                with torch.inference_mode(False):
                    self._parameters.plug(weight, torch.nn.Parameter(weight.read(), weight.stored.requires_grad))
                self._loaded.add(weight)
        for site in self._others.values():
            _move(site, self._device)

    def mark_stale(self, weight: Weight) -> None:
        self._loaded.discard(weight)

    def drop_buffers(self) -> None:
        self.copies_in_use.clear()
        self._streamers.drop_rings()

    def drop_all(self) -> None:
        self.drop_buffers()
        self._unload(set(self._loaded))
        for site in self._others.values():
            _move(site, torch.device("cpu"))
        self.is_loaded = False
        self._resources.let_go(self._running_modules())

    def _running_modules(self) -> list[torch.nn.Module]:
        root = self._root()
        return [] if root is None else running_modules(root)

    def _unload(self, weights: set[Weight]) -> None:
        self._loaded -= weights
        for weight in weights:
            self._parameters.plug(weight, self._parameters.placeholders[weight])


def _move(site: Site, device: torch.device) -> None:
    tensor = site.table.get(site.name)
    if tensor is not None and tensor.device != device and not (tensor.is_meta or isinstance(tensor, Placeholder)):
        with torch.inference_mode(False):
            moved = tensor.detach().to(device)
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            site.table[site.name] = torch.nn.Parameter(moved, tensor.requires_grad) if is_parameter else moved
