"""A module's parameters as weights: which of them the engine manages, and where each is plugged in."""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .layout import plain_parts
from .placeholder import Lender, Placeholder, placeholder_for
from .sizes import MIB
from .weight import Weight

# Streaming costs tens of microseconds a weight whatever its size, so the smallest stay resident.
_ALWAYS_WORTH_MANAGING = MIB
_SMALLEST_SHARE_OF_MODEL = 4096

TensorTable = dict[str, Any]  # A module's `_parameters` or `_buffers`. Unlike the module, it leads to no cycle.


class Site(NamedTuple):
    table: TensorTable
    name: str


def is_layer(module: torch.nn.Module) -> bool:
    """Whether the module is one op around a `weight`, as Linear, Conv and Embedding are."""
    return module._parameters.get("weight") is not None and next(module.children(), None) is None


class Parameters:
    def __init__(self, root: torch.nn.Module, device: torch.device, lender: "weakref.ref[Lender]") -> None:
        self.sites: dict[Weight, list[Site]] = {}
        self.placeholders: dict[Weight, torch.Tensor] = {}
        self.weight_at: dict[tuple[int, str], Weight] = {}
        self._lender = lender
        by_identity: dict[int, Weight] = {}
        in_layers = set()
        for name, module, site in _walk(root):
            parameter = site.table[site.name]
            if id(parameter) not in by_identity:
                by_identity[id(parameter)] = Weight(name, _on_host(name, parameter), device)
            weight = self.weight_at[id(site.table), site.name] = by_identity[id(parameter)]
            self.sites.setdefault(weight, []).append(site)
            if site.name == "weight" and is_layer(module):
                in_layers.add(weight)
        total_bytes = sum(weight.wire.nbytes for weight in self.sites)
        smallest_in_layer = max(1, min(_ALWAYS_WORTH_MANAGING, total_bytes // _SMALLEST_SHARE_OF_MODEL))
        self.managed: list[Weight] = []
        self.small: list[Weight] = []
        for weight in self.sites:
            smallest = smallest_in_layer if weight in in_layers else _ALWAYS_WORTH_MANAGING
            (self.managed if weight.stored.dim() > 1 and weight.wire.nbytes >= smallest else self.small).append(weight)

    def plug(self, weight: Weight, tensor: torch.Tensor) -> None:
        for table, name in self.sites[weight]:
            table[name] = tensor

    def renew_placeholder(self, weight: Weight) -> None:
        self.placeholders[weight] = placeholder_for(weight, self._lender)
        self.plug(weight, self.placeholders[weight])


def _walk(root: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module, Site]]:
    for prefix, module in root.named_modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                yield f"{prefix}.{name}" if prefix else name, module, Site(module._parameters, name)


def _on_host(name: str, parameter: torch.Tensor) -> torch.Tensor:
    if any(isinstance(part, Placeholder) for part in plain_parts(parameter)):
        raise ValueError(f"{name} is offloaded already. Release its handle first.")
    if parameter.is_meta:
        raise ValueError(f"{name} is on the meta device and has no values. Load the weights before offloading.")
    if parameter.device.type == "cpu":
        return parameter
    return torch.nn.Parameter(parameter.detach().cpu(), parameter.requires_grad)
