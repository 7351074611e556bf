"""The controls that a host application needs beyond the public handle's."""

import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import torch

from .allowance import Budget
from .arbiter import Priority
from .encodings.base import Packing
from .handle import Offloaded
from .ram.share import HostRam
from .recipe import Recipe
from .scope import Scope

Result = TypeVar("Result")


class Stored(NamedTuple):
    tensor: torch.Tensor
    plain_dtype: torch.dtype  # What the plain module holds it in.


class _TableIsReadWhole(BaseException):
    """No `Exception`, so that the model's own code does not catch it."""


def _start_again() -> None:
    raise _TableIsReadWhole


class Hosted:
    def __init__(self, handle: Offloaded) -> None:
        self._handle = handle
        self._engine = handle._engine
        self.arbiter = self._engine.arbiter
        self.insight = handle._insight

    @property
    def last_used(self) -> int:
        return self._engine.residents.vbar.last_used

    @property
    def held_bytes(self) -> int:
        return self._engine.residents.vbar.held_bytes

    @property
    def bytes_from_torch(self) -> int:
        """The part of `held_bytes` that torch's allocator counts too."""
        workspace = self._engine.workspace
        return workspace.small_bytes * workspace.is_loaded if self._engine.residents.vbar.is_paged else self.held_bytes

    @property
    def least_bytes(self) -> int:
        return self._engine.placement.least_bytes

    @property
    def budget_is_auto(self) -> bool:
        return self._engine.allowance.is_auto

    @property
    def held_below_bytes(self) -> int:
        """What other models would give up before this one."""
        return self.arbiter.held_below(self._engine.residents.vbar)

    @property
    def is_in_step(self) -> bool:
        """Whether the caller is inside the model's own forward."""
        return self._engine.step_thread == threading.get_ident()

    @property
    def is_released(self) -> bool:
        return self._engine.is_released

    def require_unchanged_files(self) -> None:
        self._engine.parameters.require_unchanged_files()

    def step(self) -> contextlib.AbstractContextManager[None]:
        return self._engine.step()

    def call_as_step(self, call: Callable[[], Result], traced: bool) -> Result:
        """A call that reads a table whole, as a tied output layer does, starts again with the tables on the device.

        Such a call generates text. Its many passes would teach the planner nothing, so they are not traced.
        The tables stay until the next `load`.
        """
        engine = self._engine
        with engine.taking_turn() as has_turn:
            if not has_turn or engine.step_thread is not None:
                return call()
            if not engine.parameters.holds_tables:
                engine.before_reading_table = _start_again
                try:
                    with contextlib.suppress(_TableIsReadWhole), engine.step() if traced else engine.part_of_step():
                        return call()
                finally:
                    engine.before_reading_table = None
                with engine.exclusively():
                    engine.hold_tables(True)
            engine.allowance.check(engine.name, engine.placement.least_bytes)
            with engine.part_of_step():
                return call()

    def exclusively(self) -> contextlib.AbstractContextManager[None]:
        return self._engine.exclusively()

    def stored(self) -> dict[str, Stored]:
        return {weight.name: Stored(weight.stored, weight.plain_dtype) for weight in self._engine.parameters.sites}

    def take_up_changes(self) -> int:
        """Returns a number that differs once other code has changed the module or its weights."""
        with self._handle._between_steps() as engine:
            engine.take_up_changes()
            return engine.changes

    def rest(self) -> None:
        """Until the next step, the parameters show the plain module's values, on the host. Residents stay."""
        if not self.is_in_step:
            with self._handle._between_steps() as engine:
                engine.rest()

    def call_before_waking(self, callback: Callable[[], None]) -> None:
        """For a call of the module, or of a layer, while it rests. The callback may release it."""
        self._engine.before_waking = callback

    def wanted_bytes(self, budget: Budget) -> int:
        """How much more the model would take under this budget than it holds and low-priority models can give."""
        vbar = self._engine.residents.vbar
        footprint = min(budget.cap(self.arbiter), self._engine.placement.most_bytes)
        return footprint - vbar.held_bytes - self.arbiter.held_at(Priority.low, beside=vbar)

    def leave_room_for(self, host_ram: Callable[[], HostRam]) -> None:
        self._engine.host.share.host_ram = host_ram

    def restrict_copies(self, locking: bool, overlap: bool) -> None:
        """Without `locking` no RAM is locked, and without `overlap` no copy runs beside the compute."""
        self._engine.host.restrict(locking, overlap)

    def time_runs_while(self, is_watched: Callable[[], bool]) -> None:
        self._engine.tracer.is_watched = is_watched

    def set_recipes(self, recipes: Mapping[str, Recipe]) -> None:
        with self._handle._between_steps() as engine:
            engine.set_recipes(recipes)

    def pack(self, packing: Packing, scope: Scope) -> None:
        self._engine.pack(packing, scope)

    def load(
        self, budget: Budget, priority: Priority, auto_keep_free: int, ask_host: Callable[[int], None] | None
    ) -> None:
        """Take these settings, load the small tensors and start reading the rest.

        `ask_host` is told how many bytes are lacking, before any model of normal priority has to give them.
        """
        with self._handle._between_steps() as engine:
            engine.take_up_changes()
            engine.workspace.survey()
            if engine.parameters.holds_tables:
                engine.hold_tables(False)
            engine.allowance.auto_keep_free = auto_keep_free
            engine.set_priority(priority)
            engine.set_budget(budget)
            if ask_host is not None:
                needed = self.wanted_bytes(budget) + engine.allowance.beside_weights
                ask_host(needed - engine.backend.memory().obtainable)
            engine.prepare()

    def give_way(self) -> bool:
        """Hold less after running out of memory. False means that nothing is left to give."""
        with self._handle._between_steps() as engine:
            return engine.placement.give_way()
