"""The handle of several named modules under one budget."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence

import torch

from .allowance import Budget
from .handle import Offloaded
from .marks import Mark, parameter_marks
from .report import Report
from .scope import UNWATCHED, Scope
from .shared_budget import SharedBudget
from .sizes import AUTO, Size, SizeLike
from .system_ram import system_ram


class RamDivision:
    """Idle parts keep their RAM, so each has a fixed share: its tables that are read in place, and the rest by size."""

    def __init__(self, modules: Sequence[torch.nn.Module]) -> None:
        self._locked = [_bytes_read_in_place(module) for module in modules]
        self._sizes = [max(1, sum(each.nbytes for each in module.parameters())) for module in modules]

    def shares(self, ram: Size) -> list[Size]:
        nbytes = ram.resolve(system_ram().total)
        if nbytes is None:
            return [AUTO] * len(self._sizes)
        rest, total = nbytes - sum(self._locked), sum(self._sizes)
        pairs = zip(self._locked, self._sizes, strict=True)
        return [Size(max(0, locked + rest * size // total)) for locked, size in pairs]


def _bytes_read_in_place(module: torch.nn.Module) -> int:
    marks = parameter_marks(module)
    return sum(each.nbytes for each in module.parameters() if marks.get(id(each)) is Mark.READ_IN_PLACE)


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
        with self._lock, contextlib.ExitStack() as undo:
            # The one that needs most comes first, so that a refusal names a budget that runs them all.
            for part in sorted(self._offloaded(), key=lambda part: -part.report().minimum_bytes):
                before = part._engine.allowance.budget
                part.rebudget(vram, keep_free, None if ram is None else shares[part], scope=scope)
                undo.callback(part.rebudget, before.vram, before.keep_free, before.ram)
            undo.pop_all()
            if vram is not None:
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
        for part in self._parts:
            part.release()

    def _offloaded(self) -> list[Offloaded]:
        """Once all are released, they say so themselves."""
        return [part for part in self._parts if not part._released] or self._parts
