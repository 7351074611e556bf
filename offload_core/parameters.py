"""A module's parameters as weights, sorted by what the engine does with each."""

import weakref
from collections.abc import Iterable, Mapping, Sequence

import torch

from .backends import backend_for
from .encodings.packed import Packed
from .expert_banks import Stack, StackPlaceholder, find_experts
from .file_map import FileMap
from .in_place import ram_left, show_to_device
from .marks import Mark, parameter_marks
from .placeholder import Lender, Placeholder, placeholder_for
from .scope import Scope
from .sites import Sites
from .sizes import MIB, Size
from .spill import spill_in_place
from .tables import TablePlaceholder
from .weight import Weight

# Streaming costs tens of microseconds a weight whatever its size, so the smallest stay resident.
_ALWAYS_WORTH_MANAGING = MIB
_SMALLEST_SHARE_OF_MODEL = 4096


def is_layer(module: torch.nn.Module) -> bool:
    """Whether the module is one op around a `weight`, as Linear, Conv and Embedding are."""
    return module._parameters.get("weight") is not None and next(module.children(), None) is None


class Parameters:
    def __init__(
        self, root: torch.nn.Module, device: torch.device, lender: "weakref.ref[Lender]", ram: Size, scope: Scope
    ) -> None:
        self.sites = Sites(device, lender)
        self.stacks: dict[Weight, Stack] = {}
        self.in_place: dict[Weight, torch.Tensor] = {}
        self.holds_tables = False
        self._device = device
        self._lender = lender
        self.survey(root, ram, scope)

    def survey(self, root: torch.nn.Module, ram: Size, scope: Scope) -> None:
        """Look at the module as it is now."""
        self.sites.survey(root, ram, scope)
        by_identity: dict[int, Weight] = {}
        in_layers: set[Weight] = set()
        for module in root.modules():
            for name, parameter in module._parameters.items():
                if weight := self.sites.weight_at.get((id(module._parameters), name)):
                    by_identity[id(parameter)] = weight
                    in_layers.update([weight] if name == "weight" and is_layer(module) else [])
        marked = parameter_marks(root, lambda each: by_identity[id(each)].stored if id(each) in by_identity else each)
        self._marks = marks = {by_identity[key]: mark for key, mark in marked.items() if key in by_identity}
        unmarked = {identity: weight for identity, weight in by_identity.items() if weight not in marks}
        self.experts, self.stacks = find_experts(root, lambda parameter: unmarked.get(id(parameter)), self.stacks)
        in_banks = {*self.experts, *self.stacks}
        total_bytes = sum(weight.stored_layout.nbytes for weight in unmarked.values())
        smallest_in_layer = max(1, min(_ALWAYS_WORTH_MANAGING, total_bytes // _SMALLEST_SHARE_OF_MODEL))
        self.managed = list(self.experts)
        self.tables: list[Weight] = []
        self._always_small: list[Weight] = []
        for weight in (weight for weight in self.sites if weight not in in_banks):
            smallest = smallest_in_layer if weight in in_layers else _ALWAYS_WORTH_MANAGING
            if weight in marks:
                if marks[weight] is Mark.LOOKED_UP:
                    self.tables.append(weight)
            elif weight.stored.dim() > 1 and weight.stored_layout.nbytes >= smallest:
                self.managed.append(weight)
            else:
                self._always_small.append(weight)
        in_place, shown = [weight for weight, mark in marks.items() if mark is Mark.READ_IN_PLACE], self.in_place
        ram_left(ram, {weight.name: weight.wire.data_bytes for weight in in_place})
        backend = backend_for(self._device)
        self.in_place = {
            each: shown[each] if each in shown else show_to_device(each, backend, scope) for each in in_place
        }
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
        own = filter(None, (self.sites.weight_at.get((id(table), name)) for name in table))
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
        self.find_files()

    def write(self, weight: Weight, values: torch.Tensor | Weight, is_served: bool) -> list[Weight]:
        """Returns the weights that have changed: a stack and its experts change together."""
        for stack in self.stacks.values():
            if weight is stack.whole or weight in stack.experts:
                return stack.write(weight, values)
        if weight in self.in_place and weight.stored.dtype == getattr(values, "dtype", None):
            with torch.no_grad():
                self.in_place[weight].copy_(values)  # type: ignore[arg-type]
            return []
        weight.write(values, is_served)
        return [weight]

    def renew_placeholder(self, weight: Weight) -> None:
        self.sites.renew(weight, lambda: self._placeholder_for(weight))
        if weight in self.stacks:
            self.sites.placeholders[weight].__dict__["experts"] = self.stacks[weight].experts

    def give_back(self) -> None:
        self.sites.give_back()
        for weight in self.in_place:  # Their pages are unlocked with their last view.
            self.in_place[weight] = weight.stored

    def find_files(self) -> None:
        self.files: set[FileMap] = {file_map for weight in (*self.sites, *self.experts) for file_map in weight.files}

    def _placeholder_for(self, weight: Weight) -> torch.Tensor:
        if weight in self.in_place:
            return self.in_place[weight]
        kind = TablePlaceholder if self._marks.get(weight) is Mark.LOOKED_UP else Placeholder
        return placeholder_for(weight, self._lender, StackPlaceholder if weight in self.stacks else kind)

    def _spill(self, weights: Iterable[Weight], scope: Scope) -> None:
        private = [weight for weight in weights if weight.is_private]
        for weight, moved in zip(private, spill_in_place([weight.stored for weight in private], scope), strict=True):
            weight.move_to(moved)
            if weight in self.sites.placeholders:
                self.sites.follow_move(weight)
        self.find_files()
