"""The handle of several named modules, such as a pipeline's components, under one budget."""

import contextlib
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping

import torch

from ..base.scope import UNWATCHED, Scope
from ..base.sizes import AUTO, Size, SizeLike
from ..base.system_ram import system_ram
from ..insight.report import Report
from ..model.in_place import ram_left
from ..model.marks import Mark, parameter_marks
from ..vram.allowance import Budget
from ..vram.shared_budget import SharedBudget
from .handle import Offloaded


class RamDivision:
    """Divides one `ram` budget among components.

    Idle ones keep their RAM, so each has a fixed share: its tables that are read in place, and the rest by size.
    """

    def __init__(self, names: Mapping[torch.nn.Module, str]) -> None:
        self._tables: dict[str, int] = {}
        self._components: list[tuple[int, int]] = []
        for module, key in names.items():
            marks, sizes = parameter_marks(module), Counter[Mark | None]()
            for name, parameter in module.named_parameters(prefix=str(key)):
                sizes[marks.get(id(parameter))] += parameter.nbytes
                if marks.get(id(parameter)) is Mark.READ_IN_PLACE:
                    self._tables[name] = parameter.nbytes
            self._components.append((sizes[Mark.READ_IN_PLACE], max(1, sizes[None] + sizes[Mark.LOOKED_UP])))

    def shares(self, ram: Size) -> list[Size]:
        rest = ram_left(ram, self._tables).resolve(system_ram().total)
        total = sum(size for _, size in self._components)
        return [AUTO if rest is None else Size(locked + rest * size // total) for locked, size in self._components]


class OffloadedParts(Mapping[str, Offloaded]):
    """Maps each component's name to its own handle, whose budget lies within the whole. Its methods act on all."""

    def __init__(self, components: Mapping[str, Offloaded], shared: SharedBudget, ram: RamDivision) -> None:
        self._by_name = components
        self._components = list(dict.fromkeys(components.values()))  # A module may have two names.
        self._shared = shared
        self._ram = ram
        self._arbiter = self._components[0]._engine.arbiter

    def __getitem__(self, name: str) -> Offloaded:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def __enter__(self) -> "OffloadedParts":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def report(self) -> dict[str, Report]:
        return {name: component.report() for name, component in self.items()}

    def rebudget(
        self, vram: SizeLike = None, keep_free: SizeLike = None, ram: SizeLike = None, *, scope: Scope = UNWATCHED
    ) -> None:
        """A setting that is given replaces the components' own. If one component refuses it, all keep what they had."""
        budget = Budget.parse(vram, keep_free, ram)
        shares = dict(zip(self._components, self._ram.shares(budget.ram), strict=True))
        with contextlib.ExitStack() as undo:
            # The one that needs most comes first, so that a refusal names a budget that runs them all.
            for component in sorted(self._offloaded(), key=lambda component: -component.report().minimum_bytes):
                before = component._engine.placement.allowance.budget
                component.rebudget(vram, keep_free, None if ram is None else shares[component], scope=scope)
                undo.callback(component.rebudget, before.vram, before.keep_free, before.ram)
            undo.pop_all()
        if vram is not None:
            with self._arbiter.evicting():
                self._shared.vram = budget.vram
                self._shared.make_room(0)

    def prioritize(self, priority: str | None = None) -> None:
        for component in self._offloaded():
            component.prioritize(priority)

    @contextlib.contextmanager
    def run(self, scope: Scope = UNWATCHED, workload: Hashable = None, activation_bytes: int = 0) -> Iterator[None]:
        with contextlib.ExitStack() as runs:
            for component in self._offloaded():
                runs.enter_context(component.run(scope, workload, activation_bytes))
            yield

    def free_vram(self) -> int:
        return sum(component.free_vram() for component in self._offloaded())

    def free_ram(self) -> None:
        for component in self._offloaded():
            component.free_ram()

    def release(self) -> None:
        with contextlib.ExitStack() as each:  # All of them, even if one raises.
            for component in self._components:
                each.callback(component.release)

    def _offloaded(self) -> list[Offloaded]:
        """The components that are not released or, if all are, every one, so that they raise."""
        return [component for component in self._components if not component._engine.is_released] or self._components
