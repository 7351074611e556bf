"""Tensors from `store_block_state`, which are kept on the host and streamed as weights are."""

import threading
import weakref
from collections.abc import Sequence

import torch

from ..base.layout import is_plain
from ..base.scope import Scope
from ..files.spill import spilled
from ..ram.host_memory import HostMemory
from ..weights.placeholder import Lender, Placeholder
from ..weights.weight import Precedence, Weight
from .marks import running_modules
from .sites import Site, require_values

NAMES_ATTRIBUTE = "_spillway_state_names"


def require_storable(name: str, tensor: torch.Tensor) -> None:
    if not isinstance(tensor, Placeholder):
        if not is_plain(tensor):
            raise TypeError(f"The state {name} must be a plain torch.Tensor, not {type(tensor).__name__}.")
        require_values(name, tensor)


class States:
    """Storing never waits for a step. The engine asks for `current` before the next, and plans those in."""

    def __init__(
        self, root: torch.nn.Module, device: torch.device, lender: "weakref.ref[Lender]", host: HostMemory
    ) -> None:
        self._device = device
        self._lender = lender
        self._host = host
        self._paths: dict[int, str] = {}
        self._lock = threading.Lock()
        self._own: weakref.WeakSet[Weight] = weakref.WeakSet()
        self._sites: dict[tuple[int, str], Site] = {}
        self.survey(root)

    def survey(self, root: torch.nn.Module) -> None:
        self._paths |= {id(module._buffers): path for path, module in root.named_modules()}
        self._sites |= {
            (id(module._buffers), name): Site(module._buffers, name)
            for module in running_modules(root)
            for name in module._buffers
            if name in module.__dict__.get(NAMES_ATTRIBUTE, ())
        }

    def __contains__(self, key: tuple[int, str]) -> bool:
        return key in self._sites

    def of(self, module: torch.nn.Module) -> list[Weight]:
        return self._in_use([Site(module._buffers, name) for name in module.__dict__.get(NAMES_ATTRIBUTE, ())])

    def current(self) -> list[Weight]:
        return self._in_use([*self._sites.values()])

    def assigned(self) -> list[tuple[Site, torch.Tensor]]:
        """What the blocks held when they were offloaded, or have assigned to their state since."""
        held = ((site, site.tensors.get(site.name)) for site in [*self._sites.values()])
        return [(site, tensor) for site, tensor in held if tensor is not None and self._weight_of(tensor) is None]

    def store(self, tensors: Sequence[tuple[Site, torch.Tensor]], scope: Scope) -> None:
        """Copy the tensors to the host and put placeholders in their sites: all or, after an error, none."""
        with self._lock:
            weights = [self._on_host(site, tensor, scope) for site, tensor in tensors]
        with torch.inference_mode(False):
            for (site, _), weight in zip(tensors, weights, strict=True):
                self._sites[id(site.tensors), site.name] = site
                site.tensors[site.name] = Placeholder(weight, 0, self._lender)

    def give_back(self) -> None:
        for tensors, name in [*self._sites.values()]:
            if weight := self._weight_of(tensors.get(name)):
                weight.take_up_write()
                tensors[name], weight.source.locked = weight.stored, None

    def _weight_of(self, tensor: torch.Tensor | None) -> Weight | None:
        return tensor._weight if isinstance(tensor, Placeholder) and tensor._weight in self._own else None

    def _in_use(self, sites: Sequence[Site]) -> list[Weight]:
        """The sites' states. An empty one has no place in the VBAR, and is made anew for each reader."""
        weights = dict.fromkeys(self._weight_of(tensors.get(name)) for tensors, name in sites)
        return [weight for weight in weights if weight and weight.form.wire.nbytes]

    def _on_host(self, site: Site, tensor: torch.Tensor, scope: Scope) -> Weight:
        scope.checkpoint()
        name = f"{self._paths[id(site.tensors)]}.{site.name}".lstrip(".")
        require_storable(name, tensor)
        uncounted = sum(each.source.private_bytes for each in set(self._own).difference(self._host.weights))
        if tensor.nbytes + uncounted <= self._host.spare_bytes():
            weight = self._host.own_copy(name, tensor)
        else:
            weight = Weight(name, spilled([tensor.detach().clone()], scope)[0], self._device)
        weight.precedence = Precedence.STATE
        self._own.add(weight)
        return weight
