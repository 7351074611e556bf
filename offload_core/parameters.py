"""A module's parameters as weights: which of them the engine manages, and where each is plugged in."""

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .backends import backend_for
from .encodings.packed import Packed
from .expert_banks import StackPlaceholder, find_experts
from .file_map import FileMap
from .in_place import ram_left, show_to_device
from .layout import Layout, with_parts
from .marks import Mark, parameter_marks
from .placeholder import Lender, Placeholder, placeholder_for
from .ram.share import fits_in_ram
from .scope import Scope
from .sizes import MIB, Size
from .spill import require_values, spill_in_place, spilled
from .tables import TablePlaceholder
from .weight import Weight

# Streaming costs tens of microseconds a weight whatever its size, so the smallest stay resident.
_ALWAYS_WORTH_MANAGING = MIB
_SMALLEST_SHARE_OF_MODEL = 4096

TensorTable = dict[str, Any]  # A module's `_parameters` or `_buffers`. Unlike the module, it leads to no cycle.


class Site(NamedTuple):
    table: TensorTable
    name: str


def plug_in(tensors: Iterable[tuple[Site, torch.Tensor]]) -> None:
    for (table, name), tensor in tensors:
        table[name] = tensor


def is_layer(module: torch.nn.Module) -> bool:
    """Whether the module is one op around a `weight`, as Linear, Conv and Embedding are."""
    return module._parameters.get("weight") is not None and next(module.children(), None) is None


class Parameters:
    def __init__(
        self, root: torch.nn.Module, device: torch.device, lender: "weakref.ref[Lender]", ram: Size, scope: Scope
    ) -> None:
        self.sites: dict[Weight, list[Site]] = {}
        self.placeholders: dict[Weight, torch.Tensor] = {}
        self.weight_at: dict[tuple[int, str], Weight] = {}
        self._lender = lender
        by_identity: dict[int, Weight] = {}
        in_layers: dict[Weight, torch.nn.Module] = {}
        on_host = _on_host(root, ram, scope)
        for name, module, site in _walk(root):
            parameter = site.table[site.name]
            if id(parameter) not in by_identity:
                by_identity[id(parameter)] = Weight(name, on_host[id(parameter)], device)
            weight = self.weight_at[id(site.table), site.name] = by_identity[id(parameter)]
            self.sites.setdefault(weight, []).append(site)
            if site.name == "weight" and is_layer(module):
                in_layers[weight] = module
        self._marks = marks = {by_identity[identity]: mark for identity, mark in parameter_marks(root).items()}
        unmarked = {identity: weight for identity, weight in by_identity.items() if weight not in marks}
        self.experts, self.stacks = find_experts(root, lambda parameter: unmarked.get(id(parameter)))
        in_banks = {*self.experts, *self.stacks}
        total_bytes = sum(weight.wire.nbytes for weight in unmarked.values())
        smallest_in_layer = max(1, min(_ALWAYS_WORTH_MANAGING, total_bytes // _SMALLEST_SHARE_OF_MODEL))
        self.managed = list(self.experts)
        self.tables: list[Weight] = []
        self.in_place = {weight: weight.stored for weight, mark in marks.items() if mark is Mark.READ_IN_PLACE}
        self.holds_tables = False
        self._always_small: list[Weight] = []
        for weight in (weight for weight in self.sites if weight not in in_banks):
            smallest = smallest_in_layer if weight in in_layers else _ALWAYS_WORTH_MANAGING
            if weight in marks:
                if marks[weight] is Mark.LOOKED_UP:
                    self.tables.append(weight)
            elif weight.stored.dim() > 1 and weight.wire.nbytes >= smallest:
                self.managed.append(weight)
            else:
                self._always_small.append(weight)
        self.ram_beside_tables(ram)
        self.in_place = {weight: show_to_device(weight, backend_for(device), scope) for weight in self.in_place}
        self._spill([weight for weight, mark in marks.items() if mark is Mark.NEVER_RUNS], scope)

    @property
    def small(self) -> list[Weight]:
        """The weights that are on the device whenever the model runs."""
        return [*self._always_small, *(table for table in self.tables if not self.is_looked_up(table))]

    @property
    def tables_on_host(self) -> list[Weight]:
        return [*filter(self.is_looked_up, self.tables), *self.in_place]

    def weights_of(self, module: torch.nn.Module) -> list[Weight]:
        """Its own, without its children's."""
        table = module._parameters
        own = [self.weight_at[id(table), name] for name in table if (id(table), name) in self.weight_at]
        return [each for weight in own for each in (self.stacks[weight].experts if weight in self.stacks else [weight])]

    def stays_on_host(self, weight: Weight) -> bool:
        return self._marks.get(weight) in (Mark.READ_IN_PLACE, Mark.NEVER_RUNS) or self.is_looked_up(weight)

    def is_looked_up(self, weight: Weight) -> bool:
        """Whether it is a table that stays on the host. Patches and wrappers need all of it."""
        needs_whole = self.holds_tables or weight.recipe.patch is not None or weight.recipe.is_wrapped
        return weight in self.tables and not needs_whole

    def require_unchanged_files(self) -> None:
        for file_map in self.files:
            file_map.require_unchanged()

    def ram_beside_tables(self, ram: Size) -> Size:
        """What the tables that are read in place leave of a budget."""
        return ram_left(ram, {weight.name: weight.wire.data_bytes for weight in self.in_place})

    def spill(self, states: Sequence[Weight], scope: Scope) -> None:
        """Move the large weights that are in ordinary RAM to a file."""
        whole = [weight for weight in self.managed if weight in self.sites]
        self._spill([*whole, *self.stacks, *self.tables, *states], scope)
        for stack in self.stacks.values():
            stack.follow_move()

    def pack(self, packed: Mapping[Weight, Packed]) -> None:
        for weight, form in packed.items():
            weight.pack(form)
        self.files = self._find_files()

    def plug(self, weight: Weight, tensor: torch.Tensor) -> None:
        for table, name in self.sites[weight]:
            table[name] = tensor

    def renew_placeholder(self, weight: Weight) -> None:
        kind = TablePlaceholder if self._marks.get(weight) is Mark.LOOKED_UP else Placeholder
        if weight in self.stacks:
            shown = placeholder_for(weight, self._lender, StackPlaceholder)
            shown.__dict__["experts"] = self.stacks[weight].experts
        else:
            shown = self.in_place[weight] if weight in self.in_place else placeholder_for(weight, self._lender, kind)
        self.placeholders[weight] = shown
        self.plug(weight, shown)

    def give_back(self) -> None:
        for weight in self.sites:
            self.plug(weight, weight.stored)
        for weight in self.in_place:  # Their pages are unlocked with their last view.
            self.placeholders[weight] = self.in_place[weight] = weight.stored

    def _spill(self, weights: Iterable[Weight], scope: Scope) -> None:
        private = [weight for weight in weights if weight.is_private]
        for weight, moved in zip(private, spill_in_place([weight.stored for weight in private], scope), strict=True):
            weight.move_to(moved)
        self.files = self._find_files()

    def _find_files(self) -> set[FileMap]:
        return {file_map for weight in (*self.sites, *self.experts) for file_map in weight.files}


def _walk(root: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module, Site]]:
    for prefix, module in root.named_modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                yield f"{prefix}.{name}" if prefix else name, module, Site(module._parameters, name)


def _on_host(root: torch.nn.Module, ram: Size, scope: Scope) -> dict[int, torch.Tensor]:
    """Each parameter by its identity or, for one on a device, a copy: in RAM if they all fit, else in a file."""
    for name, parameter in root.named_parameters():
        require_values(name, parameter)
    on_host: dict[int, torch.Tensor] = {id(parameter): parameter for parameter in root.parameters()}
    elsewhere = [parameter for parameter in on_host.values() if parameter.device.type != "cpu"]
    if fits_in_ram(Layout(elsewhere).data_bytes, ram):
        copies: list[torch.Tensor] = []
        for each in elsewhere:
            scope.checkpoint()
            copies.append(torch.nn.Parameter(with_parts(each, lambda part: part.detach().cpu()), each.requires_grad))
    else:
        copies = spilled(elsewhere, scope)
    return on_host | dict(zip(map(id, elsewhere), copies, strict=True))
