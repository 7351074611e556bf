"""A model's device memory outside its VBAR: the rings, and the small tensors that never stream."""

import weakref
from collections.abc import Callable

import torch

from ..base.scope import Scope
from ..base.sizes import align_up
from ..base.subclassing import drop_exposed, same_role
from ..streaming.streamer import Streamers
from ..weights.placeholder import Placeholder
from ..weights.weight import Weight
from .marks import running_modules
from .parameters import Parameters
from .resources import Holdings
from .sites import Site
from .small_weights import SmallWeights
from .states import States
from .writes import Writes

_TORCH_BLOCK = 512


class Workspace:
    """Loads small weights through their recipes, and moves buffers as they are."""

    def __init__(
        self, root: torch.nn.Module, device: torch.device, parameters: Parameters, states: States, streamers: Streamers
    ) -> None:
        self.small_bytes = 0
        self.small_data_bytes = 0
        self.is_loaded = False
        self.small = SmallWeights(parameters.sites)
        self.writes = Writes(parameters, self.small)
        self._root = weakref.ref(root)
        self._device = device
        self._parameters = parameters
        self._states = states
        self._streamers = streamers
        self._resources = Holdings()
        self._others: dict[tuple[int, str], Site] = {}
        self.survey()

    @property
    def nbytes(self) -> int:
        return self._streamers.ring_bytes + (self.small_bytes if self.is_loaded else 0)

    def survey(self) -> None:
        """Look at the module as it is now: an application may have swapped submodules since the last run."""
        others = {
            (id(module._buffers), name): Site(module._buffers, name)
            for module in self._running_modules()
            for name, tensor in module._buffers.items()
            if tensor is not None and (id(module._buffers), name) not in self._states
        }
        for key in self._others.keys() - others.keys():
            _move(self._others[key], torch.device("cpu"))
        self._others = others
        small = self._parameters.small
        self._unload(self._parameters.sites.loaded.keys() - small)
        sizes = [weight.form.resident.data_bytes for weight in small]
        sizes += [tensors[name].nbytes for tensors, name in others.values()]
        self.small_data_bytes = sum(sizes)
        self.small_bytes = sum(align_up(nbytes, _TORCH_BLOCK) for nbytes in sizes)

    def clear_out_unused(self) -> None:
        """Take the buffers of modules that never run off the device."""
        root = self._root()
        for module in set(root.modules() if root is not None else ()).difference(self._running_modules()):
            for name in module._buffers:
                _move(Site(module._buffers, name), torch.device("cpu"))

    def moves_others_of(self, module: torch.nn.Module) -> bool:
        """Whether it has buffers that come and go with the model."""
        return any((id(module._buffers), name) in self._others for name in module._buffers)

    def load(self, scope: Scope) -> None:
        if not self.is_loaded:
            self._resources.take(self._running_modules(), scope)
        self.is_loaded = True
        for weight in self._parameters.small:
            if weight not in self.small:
                scope.checkpoint()
                self.small.load(weight)
        self.load_buffers()

    def load_buffers(self) -> None:
        for site in self._others.values():
            _move(site, self._device)

    def drop_buffers(self) -> None:
        drop_exposed(self._device)
        self._streamers.drop_rings()

    def drop_all(self) -> Callable[[], None]:
        self.drop_buffers()
        self._unload(set(self._parameters.sites.loaded))
        for site in self._others.values():
            _move(site, torch.device("cpu"))
        self.is_loaded = False
        return self._resources.let_go(self._running_modules())

    def _running_modules(self) -> list[torch.nn.Module]:
        root = self._root()
        return [] if root is None else running_modules(root)

    def _unload(self, weights: set[Weight]) -> None:
        self.writes.collect(weights)
        for weight in weights:
            self.small.unload(weight)


def _move(site: Site, device: torch.device) -> None:
    tensor = site.tensors.get(site.name)
    if tensor is not None and tensor.device != device and not (tensor.is_meta or isinstance(tensor, Placeholder)):
        with torch.inference_mode(False):
            site.tensors[site.name] = same_role(tensor.detach().to(device), tensor)
