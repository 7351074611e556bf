"""A module's parameters as weights, and the kind of each."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import torch

from ..backends import backend_for
from ..base.scope import Scope
from ..base.sizes import MIB, Size
from ..files.file_map import FileMap
from ..files.spill import spill_in_place
from ..weights.placeholder import Lender
from ..weights.weight import Precedence, Weight
from .expert_banks import find_experts
from .in_place import ReadInPlace, ram_left
from .kinds import LARGE, SMALL, UNUSED, Home, WeightKind
from .marks import Mark, parameter_marks
from .oversized import LockedCopy, Oversized, copy_bytes
from .sites import Sites
from .tables import LookedUp

SomeKind = TypeVar("SomeKind", bound=WeightKind)

# Streaming costs tens of microseconds a weight whatever its size, so the smallest stay resident.
_ALWAYS_WORTH_STREAMING = MIB
_SMALLEST_SHARE_OF_MODEL = 4096


def is_layer(module: torch.nn.Module) -> bool:
    """Whether the module is one op around a `weight`, as Linear, Conv and Embedding are."""
    return module._parameters.get("weight") is not None and next(module.children(), None) is None


class Parameters:
    def __init__(
        self, root: torch.nn.Module, device: torch.device, lender: "weakref.ref[Lender]", ram: Size, scope: Scope
    ) -> None:
        self.sites = Sites(device, lender)
        self._kinds: dict[Weight, WeightKind] = {}
        self._own_kinds: dict[Weight, WeightKind] = {}  # Whatever the budget.
        self.oversized: dict[Weight, Oversized] = {}
        self.locked_copy = LockedCopy()
        self._device = device
        self._lender = lender
        self.survey(root, ram, scope)

    def survey(self, root: torch.nn.Module, ram: Size, scope: Scope) -> None:
        """Find the module's weights as they are now, and give each its kind."""
        self.sites.survey(root, ram, scope)
        by_identity: dict[int, Weight] = {}
        in_layers: set[Weight] = set()
        for module in root.modules():
            for name, weight in self.sites.weights_in(module._parameters).items():
                by_identity[id(module._parameters[name])] = weight
                in_layers.update([weight] if name == "weight" and is_layer(module) else [])
        marked = parameter_marks(root, lambda each: by_identity[id(each)].stored if id(each) in by_identity else each)
        marks = {by_identity[key]: mark for key, mark in marked.items() if key in by_identity}
        unmarked = {identity: weight for identity, weight in by_identity.items() if weight not in marks}
        kinds = find_experts(root, lambda parameter: unmarked.get(id(parameter)), self._kinds)
        total_bytes = sum(weight.stored_layout.nbytes for weight in unmarked.values())
        smallest_in_layer = max(1, min(_ALWAYS_WORTH_STREAMING, total_bytes // _SMALLEST_SHARE_OF_MODEL))
        ram_left(ram, _sizes(weight for weight, mark in marks.items() if mark is Mark.READ_IN_PLACE))
        for weight in (weight for weight in self.sites if weight not in kinds):
            weight.precedence = Precedence.EVERY_STEP  # It may have left a bank of experts.
            smallest = smallest_in_layer if weight in in_layers else _ALWAYS_WORTH_STREAMING
            is_large = weight.stored.dim() > 1 and weight.stored_layout.nbytes >= smallest
            kinds[weight] = (
                self._for_mark(weight, marks[weight], scope) if weight in marks else LARGE if is_large else SMALL
            )
        self._own_kinds = kinds
        self.set_oversized([weight for weight in self.oversized if weight in kinds])
        self._spill([weight for weight, kind in kinds.items() if kind is UNUSED], scope)

    def set_oversized(self, weights: Iterable[Weight]) -> None:
        """These stay on the host, and those that did so before are as they were."""
        before, self.oversized = self.oversized, {weight: Oversized() for weight in weights}
        for weight in (*before, *self.oversized):
            weight.from_ram = self.locked_copy.of if weight in self.oversized else None
        self.locked_copy.drop()
        self._kinds = self._own_kinds | self.oversized
        self.large = [weight for weight, kind in self._kinds.items() if kind.home(weight) is Home.VBAR]

    def kind_of(self, weight: Weight) -> WeightKind:
        """Block state, and a weight that has left the module, are ordinary."""
        return self._kinds.get(weight, LARGE)

    def home_of(self, weight: Weight) -> Home:
        return self.kind_of(weight).home(weight)

    def of_kind(self, wanted: type[SomeKind]) -> dict[Weight, SomeKind]:
        return {weight: kind for weight, kind in self._kinds.items() if isinstance(kind, wanted)}

    @property
    def small(self) -> list[Weight]:
        return [weight for weight, kind in self._kinds.items() if kind.home(weight) is Home.WORKSPACE]

    @property
    def tables_on_host(self) -> list[Weight]:
        return [
            each for each in (*self.of_kind(LookedUp), *self.of_kind(ReadInPlace)) if self.home_of(each) is Home.HOST
        ]

    @property
    def in_place_bytes(self) -> int:
        return sum(_sizes(self.of_kind(ReadInPlace)).values()) + self.locked_copy.nbytes

    def weights_of(self, module: torch.nn.Module) -> Iterator[Weight]:
        """The module's own weights, without its children's."""
        for weight in self.sites.weights_in(module._parameters).values():
            yield from self.kind_of(weight).members(weight)

    def require_unchanged_files(self) -> None:
        for file_map in self.files:
            file_map.require_unchanged()

    def ram_beside_tables(self, ram: Size) -> Size:
        """What the weights that are read in place leave of a budget."""
        largest = sorted(self.oversized, key=copy_bytes)[-1:]
        return ram_left(ram, _sizes(self.of_kind(ReadInPlace)) | {each.name: copy_bytes(each) for each in largest})

    def spill(self, states: Sequence[Weight], scope: Scope) -> None:
        """Move the large weights that are in ordinary RAM to a file."""
        in_place = self.of_kind(ReadInPlace)
        whole = [each for each in self.sites if self.kind_of(each) is not SMALL and each not in in_place]
        self._spill([*whole, *states], scope)

    def renew_placeholder(self, weight: Weight) -> None:
        self.sites.renew(weight, lambda: self.kind_of(weight).placeholder(weight, self._lender))

    def give_back(self) -> None:
        self.set_oversized([])
        self.sites.give_back()
        for table in self.of_kind(ReadInPlace).values():
            table.unlock()

    def find_files(self) -> None:
        self.files: set[FileMap] = {file_map for weight in self._kinds for file_map in weight.files}

    def _for_mark(self, weight: Weight, mark: Mark, scope: Scope) -> WeightKind:
        known = self._own_kinds.get(weight)
        if mark is Mark.LOOKED_UP:
            return known if isinstance(known, LookedUp) else LookedUp()
        if mark is Mark.READ_IN_PLACE:
            return known if isinstance(known, ReadInPlace) else ReadInPlace(weight, backend_for(self._device), scope)
        return UNUSED

    def _spill(self, weights: Iterable[Weight], scope: Scope) -> None:
        private = [weight for weight in weights if weight.is_private]
        for weight, moved in zip(private, spill_in_place([weight.stored for weight in private], scope), strict=True):
            weight.move_to(moved)
            self.kind_of(weight).after_spilling()
            if weight in self.sites.placeholders:
                self.sites.follow_move(weight)
        self.find_files()


def _sizes(weights: Iterable[Weight]) -> dict[str, int]:
    return {weight.name: weight.stored_layout.data_bytes for weight in weights}
