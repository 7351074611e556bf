"""The tensors that a model's blocks have stored, as weights on the host behind placeholders."""

import threading
import weakref
from typing import NamedTuple

import torch

from .marks import running_modules
from .parameters import Site
from .placeholder import Lender, Placeholder
from .ram.host_memory import HostMemory
from .scope import Scope
from .spill import spilled
from .weight import Weight

NAMES_ATTRIBUTE = "_spillway_state_names"


class _State(NamedTuple):
    site: Site
    shown: torch.Tensor
    weight: Weight | None  # None for one that was there before offloading, until it is stored again.


class States:
    """Storing never waits for a step. The engine asks for `current` before the next, and plans those in."""

    def __init__(
        self, root: torch.nn.Module, device: torch.device, lender: "weakref.ref[Lender]", host: HostMemory
    ) -> None:
        self._device = device
        self._lender = lender
        self._host = host
        self._paths = {id(module._buffers): path for path, module in root.named_modules()}
        self._lock = threading.Lock()
        self._unplanned: weakref.WeakValueDictionary[str, Weight] = weakref.WeakValueDictionary()
        self._states = {
            (id(module._buffers), name): _State(Site(module._buffers, name), tensor, None)
            for module in running_modules(root)
            for name, tensor in module._buffers.items()
            if tensor is not None and name in module.__dict__.get(NAMES_ATTRIBUTE, ())
        }

    def __contains__(self, key: tuple[int, str]) -> bool:
        return key in self._states

    def of(self, module: torch.nn.Module) -> list[Weight]:
        found = (self._states.get((id(module._buffers), name)) for name in module.__dict__.get(NAMES_ATTRIBUTE, ()))
        return [state.weight for state in found if state and state.weight and _is_in_use(state)]

    def stored_before(self) -> list[tuple[Site, torch.Tensor]]:
        """What the blocks held when they were offloaded."""
        return [(site, shown) for site, shown, weight in self._states.values() if weight is None]

    def store(self, tensors: list[tuple[Site, torch.Tensor]], scope: Scope) -> None:
        """All of them or, after an error, none."""
        weights = [self._on_host(site, tensor, scope) for site, tensor in tensors]
        with self._lock, torch.inference_mode(False):
            for (site, _), weight in zip(tensors, weights, strict=True):
                site.table[site.name] = shown = Placeholder(weight, 0, self._lender)
                self._states[id(site.table), site.name] = _State(site, shown, weight)

    def current(self) -> list[Weight]:
        """Forgets each that its block has deleted, or assigned something else to."""
        with self._lock:
            self._states = {key: state for key, state in self._states.items() if _is_shown(state)}
            self._unplanned.clear()
            return [state.weight for state in self._states.values() if state.weight and _is_in_use(state)]

    def give_back(self) -> None:
        with self._lock:
            for site, _, weight in filter(_is_shown, self._states.values()):
                if weight is not None:
                    site.table[site.name], weight.origin.locked = weight.stored, None
            self._states = {}

    def _on_host(self, site: Site, tensor: torch.Tensor, scope: Scope) -> Weight:
        scope.checkpoint()
        name = f"{self._paths[id(site.table)]}.{site.name}".lstrip(".")
        with self._lock:
            uncounted = sum(each.origin.private_bytes for each in self._unplanned.values())
        if tensor.nbytes + uncounted > self._host.spare_bytes():
            return Weight(name, spilled([tensor.detach().clone()], scope)[0], self._device)
        weight = self._host.own_copy(name, tensor)
        with self._lock:
            self._unplanned[name] = weight
        return weight


def _is_shown(state: _State) -> bool:
    return state.site.table.get(state.site.name) is state.shown


def _is_in_use(state: _State) -> bool:
    """An empty one has no place in the VBAR, and is made anew for each reader."""
    return _is_shown(state) and state.shown.numel() > 0
