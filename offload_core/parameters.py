"""A module's parameters as weights: which of them the engine manages, and where each is plugged in."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from .encodings.packed import Packed
from .file_map import FileMap
from .layout import Layout, with_parts
from .placeholder import Lender, placeholder_for
from .ram.share import fits_in_ram
from .scope import UNWATCHED, Scope
from .sizes import MIB, Size
from .spill import require_values, spill_in_place, spilled
from .tables import TakeRows, row_taker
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
    def __init__(self, root: torch.nn.Module, device: torch.device, lender: "weakref.ref[Lender]", ram: Size) -> None:
        self.sites: dict[Weight, list[Site]] = {}
        self.placeholders: dict[Weight, torch.Tensor] = {}
        self.weight_at: dict[tuple[int, str], Weight] = {}
        self._lender = lender
        by_identity: dict[int, Weight] = {}
        in_layers: dict[Weight, torch.nn.Module] = {}
        on_host = _on_host(root, ram)
        for name, module, site in _walk(root):
            parameter = site.table[site.name]
            if id(parameter) not in by_identity:
                by_identity[id(parameter)] = Weight(name, on_host[id(parameter)], device)
            weight = self.weight_at[id(site.table), site.name] = by_identity[id(parameter)]
            self.sites.setdefault(weight, []).append(site)
            if site.name == "weight" and is_layer(module):
                in_layers[weight] = module
        total_bytes = sum(weight.wire.nbytes for weight in self.sites)
        smallest_in_layer = max(1, min(_ALWAYS_WORTH_MANAGING, total_bytes // _SMALLEST_SHARE_OF_MODEL))
        self.managed: list[Weight] = []
        self.tables: dict[Weight, TakeRows] = {}
        self.holds_tables = False
        self._always_small: list[Weight] = []
        for weight, sites in self.sites.items():
            smallest = smallest_in_layer if weight in in_layers else _ALWAYS_WORTH_MANAGING
            # A tied table is read whole by its other layer.
            if weight in in_layers and len(sites) == 1 and (take_rows := row_taker(in_layers[weight])):
                self.tables[weight] = take_rows
            elif weight.stored.dim() > 1 and weight.wire.nbytes >= smallest:
                self.managed.append(weight)
            else:
                self._always_small.append(weight)
        self.files = self._find_files()

    @property
    def small(self) -> list[Weight]:
        """The weights that are on the device whenever the model runs."""
        return [*self._always_small, *(table for table in self.tables if not self.is_looked_up(table))]

    def is_looked_up(self, weight: Weight) -> bool:
        """Whether it is a table that stays on the host. Patches and wrappers need all of it."""
        needs_whole = self.holds_tables or weight.recipe.patch is not None or weight.recipe.is_wrapped
        return weight in self.tables and not needs_whole

    def require_unchanged_files(self) -> None:
        for file_map in self.files:
            file_map.require_unchanged()

    def spill(self, scope: Scope) -> None:
        """Move the large weights that are in ordinary RAM to a file."""
        private = [weight for weight in (*self.managed, *self.tables) if weight.is_private]
        for weight, moved in zip(private, spill_in_place([weight.stored for weight in private], scope), strict=True):
            weight.move_to(moved)
        self.files = self._find_files()

    def pack(self, packed: Mapping[Weight, Packed]) -> None:
        for weight, form in packed.items():
            weight.pack(form)
        self.files = self._find_files()

    def plug(self, weight: Weight, tensor: torch.Tensor) -> None:
        for table, name in self.sites[weight]:
            table[name] = tensor

    def renew_placeholder(self, weight: Weight) -> None:
        self.placeholders[weight] = placeholder_for(weight, self._lender)
        self.plug(weight, self.placeholders[weight])

    def _find_files(self) -> set[FileMap]:
        return {file_map for weight in self.sites for file_map in weight.files}


def _walk(root: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module, Site]]:
    for prefix, module in root.named_modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                yield f"{prefix}.{name}" if prefix else name, module, Site(module._parameters, name)


def _on_host(root: torch.nn.Module, ram: Size) -> dict[int, torch.Tensor]:
    """Each parameter by its identity or, for one on a device, a copy: in RAM if they all fit, else in a file."""
    for name, parameter in root.named_parameters():
        require_values(name, parameter)
    on_host: dict[int, torch.Tensor] = {id(parameter): parameter for parameter in root.parameters()}
    elsewhere = [parameter for parameter in on_host.values() if parameter.device.type != "cpu"]
    if fits_in_ram(Layout(elsewhere).data_bytes, ram):
        copies: list[torch.Tensor] = [
            torch.nn.Parameter(with_parts(each, lambda part: part.detach().cpu()), each.requires_grad)
            for each in elsewhere
        ]
    else:
        copies = spilled(elsewhere, UNWATCHED)
    return on_host | dict(zip(map(id, elsewhere), copies, strict=True))
