"""The handle of several named modules under one budget."""

import contextlib
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping

import torch

from .allowance import Budget
from .handle import Offloaded
from .in_place import ram_left
from .marks import Mark, parameter_marks
from .report import Report
from .scope import UNWATCHED, Scope
from .shared_budget import SharedBudget
from .sizes import AUTO, Size, SizeLike
from .system_ram import system_ram


class RamDivision:
    """Idle parts keep their RAM, so each has a fixed share: its tables that are read in place, and the rest by size."""

    def __init__(self, names: Mapping[torch.nn.Module, str]) -> None:
        self._tables: dict[str, int] = {}
        self._parts: list[tuple[int, int]] = []
        for module, key in names.items():
            marks, sizes = parameter_marks(module), Counter[Mark | None]()
            for name, parameter in module.named_parameters(prefix=str(key)):
                sizes[marks.get(id(parameter))] += parameter.nbytes
                if marks.get(id(parameter)) is Mark.READ_IN_PLACE:
                    self._tables[name] = parameter.nbytes
            self._parts.append((sizes[Mark.READ_IN_PLACE], max(1, sizes[None] + sizes[Mark.LOOKED_UP])))

    def shares(self, ram: Size) -> list[Size]:
        rest = ram_left(ram, self._tables).resolve(system_ram().total)
        total = sum(size for _, size in self._parts)
        return [AUTO if rest is None else Size(locked + rest * size // total) for locked, size in self._parts]


class OffloadedParts(Mapping[str, Offloaded]):
    """Its methods act on every part. `parts[name]` is one part's own handle, whose budget lies within the whole."""

    def __init__(self, parts: Mapping[str, Offloaded], shared: SharedBudget, ram: RamDivision) -> None:
        self._by_name = parts
        self._parts = list(dict.fromkeys(parts.values()))  # A module may have two names.
        self._shared = shared
        self._ram = ram
        self._lock = self._parts[0]._engine.arbiter.lock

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
        return {name: part.report() for name, part in self.items()}

    def rebudget(
        self, vram: SizeLike = None, keep_free: SizeLike = None, ram: SizeLike = None, *, scope: Scope = UNWATCHED
    ) -> None:
        """A setting that is given replaces the parts' own. If one part refuses it, all keep what they had."""
        budget = Budget.parse(vram, keep_free, ram)
        shares = dict(zip(self._parts, self._ram.shares(budget.ram), strict=True))
        with contextlib.ExitStack() as undo:
            # The one that needs most comes first, so that a refusal names a budget that runs them all.
            for part in sorted(self._offloaded(), key=lambda part: -part.report().minimum_bytes):
                before = part._engine.allowance.budget
                part.rebudget(vram, keep_free, None if ram is None else shares[part], scope=scope)
                undo.callback(part.rebudget, before.vram, before.keep_free, before.ram)
            undo.pop_all()
        if vram is not None:
            with self._lock:
                self._shared.vram = budget.vram
                self._shared.make_room(0)

    def prioritize(self, priority: str | None = None) -> None:
        for part in self._offloaded():
            part.prioritize(priority)

    @contextlib.contextmanager
    def run(self, scope: Scope = UNWATCHED, workload: Hashable = None, activation_bytes: int = 0) -> Iterator[None]:
        with contextlib.ExitStack() as runs:
            for part in self._offloaded():
                runs.enter_context(part.run(scope, workload, activation_bytes))
            yield

    def free_vram(self) -> int:
        return sum(part.free_vram() for part in self._offloaded())

    def free_ram(self) -> None:
        for part in self._offloaded():
            part.free_ram()

    def release(self) -> None:
        with contextlib.ExitStack() as each:  # All of them, even if one raises.
            for part in self._parts:
                each.callback(part.release)

    def _offloaded(self) -> list[Offloaded]:
        """Once all are released, they say so themselves."""
        return [part for part in self._parts if not part._engine.is_released] or self._parts
