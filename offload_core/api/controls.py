"""The controls that an application such as ComfyUI needs beyond the public handle's."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from ..base.priority import Priority
from ..base.scope import Scope
from ..engine.job import Expected, leave_unplanned, share_out
from ..model.converting import Conversion, storages_for
from ..model.oversized import copy_bytes, may_be_oversized
from ..model.tables import LookedUp
from ..ram.share import ApplicationRam
from ..vram.allowance import Budget
from ..weights.recipe import Recipe
from .handle import Offloaded

Result = TypeVar("Result")


class Stored(NamedTuple):
    tensor: torch.Tensor
    plain_dtype: torch.dtype  # What the plain module holds it in.


class Job(NamedTuple):
    """The work that a model is loaded for."""

    # In the order of use, from that model round to the one before it, each with how often the job reads its weights.
    # One that is not loaded is given by its files. Loaded models that the job does not run come last, with 0.
    models: Sequence[tuple["Controls | Sequence[Path]", int]]
    next_files: Sequence[Path] = ()  # What the job after it loads.


class _TableIsReadWhole(BaseException):
    """Restarts a call that needs a whole embedding. It is no `Exception`, so that the model cannot catch it."""


def _start_again() -> None:
    raise _TableIsReadWhole


class Controls:
    """Drives an offloaded module for an application that has its own casts, patches and memory manager."""

    def __init__(self, handle: Offloaded) -> None:
        self._engine = engine = handle._engine
        self._turn, self._steps, self._changes, self._placement = (
            engine.turn,
            engine.steps,
            engine.changes,
            engine.placement,
        )
        self._may_lock = True
        self.arbiter, self.insight = engine.arbiter, handle._insight
        self.step, self.awaiting_turn = self._steps.traced, self._turn.awaited
        self.run, self.keeping_its_memory = self._steps.run, self._turn.kept_busy
        self.require_unchanged_files = engine.parameters.require_unchanged_files

    @property
    def last_used(self) -> int:
        return self._placement.tenant.last_used

    @property
    def priority(self) -> Priority:
        return self._placement.tenant.priority

    @property
    def held_bytes(self) -> int:
        return self._placement.tenant.held_bytes

    @property
    def held_below_bytes(self) -> int:
        """The VRAM that other models would give up before this one."""
        return self.arbiter.held_below(self._placement.tenant)

    @property
    def least_bytes(self) -> int:
        return self._placement.needs.least_bytes

    @property
    def most_bytes(self) -> int:
        return self._placement.needs.most_bytes

    @property
    def is_in_step(self) -> bool:
        """Whether the caller is inside the model's own forward."""
        return self._turn.is_own_step

    @property
    def is_released(self) -> bool:
        return self._engine.is_released

    def call_as_step(self, call: Callable[[], Result], traced: bool) -> Result:
        """Run `call` as one step of the model.

        If it reads an embedding whole, as a tied output layer does, it starts again with the embeddings on the device,
        where they stay until the next `load`. Such a call generates text. Its many passes would teach the planner
        nothing, so they are not traced.
        """
        with self._turn.unless_stalled() as has_turn:
            if not has_turn or self._turn.step_thread is not None:
                return call()
            self._fit_by_reading_from_ram(self._placement.allowance.budget)  # Hooks change recipes within a run.
            tables = self._engine.parameters.of_kind(LookedUp).values()
            if not any(table.is_held for table in tables):
                with contextlib.suppress(_TableIsReadWhole), contextlib.ExitStack() as stack:
                    for table in tables:
                        stack.enter_context(table.calling_before_whole_reads(_start_again))
                    with self._steps.traced() if traced else self._steps.untraced():
                        return call()
                self._changes.hold_tables(True)
            self._fit_by_reading_from_ram(self._placement.allowance.budget)
            self._placement.require_fit()
            with self._steps.untraced():
                return call()

    def stored(self) -> dict[str, Stored]:
        """What each recipe starts from."""
        sites = self._engine.parameters.sites
        return {weight.name: Stored(weight.storage.to_serve(weight.stored), weight.plain_dtype) for weight in sites}

    def take_up_changes(self) -> int:
        """Returns a number that differs once other code has changed the module's weights."""
        with self._engine.between_steps():
            self._changes.take_up()
            return self._changes.count

    def rest(self) -> None:
        """Until the next step, the parameters show the plain module's values, on the host. Residents stay."""
        if not (self.is_in_step or self.is_released):
            with self._engine.between_steps():
                self._changes.rest()

    def wanted_bytes(self, budget: Budget) -> int:
        """How much more the model would take under this budget than it holds and low-priority models can give."""
        footprint = min(budget.cap(self.arbiter), self._placement.allowance.planned_bytes, self.most_bytes)
        return footprint - self.held_bytes - self.arbiter.held_at(Priority.low, beside=self._placement.tenant)

    def configure(
        self,
        own_ram: Callable[[], ApplicationRam],
        may_lock: bool,
        may_overlap: bool,
        is_watched: Callable[[], bool],
        before_waking: Callable[[], None],
    ) -> None:
        """Call before the first step. From then on, a compiled model must be called within a step.

        Layers are timed while `is_watched`. `before_waking` runs when a resting module is called, and may release it.
        """
        engine = self._engine
        engine.host.share.application_ram, engine.tracer.is_watched, engine.before_waking = (
            own_ram,
            is_watched,
            before_waking,
        )
        engine.application_begins_steps = True
        engine.host.restrict(may_lock, may_overlap)
        self._may_lock = may_lock

    def enclose_steps(self, enclosure: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        """Every step runs inside this, down to a single layer that is called by itself."""
        self._steps.enclosure = enclosure

    def set_recipes(self, recipes: Mapping[str, Recipe]) -> None:
        with self._engine.between_steps():
            self._changes.set_oversized([])  # Which ones may be, and must be, depends on the recipes.
            self._changes.set_recipes(recipes)

    def store_as_they_are(self) -> None:
        """Undo `convert`, and all recipes."""
        self.set_recipes({})
        with self._engine.between_steps():
            self._changes.set_storage(dict.fromkeys(self._engine.parameters.large))

    def convert(self, network: torch.nn.Module, conversion: Conversion, scope: Scope) -> None:
        """Quantize or pack what the layers are served. A cast that a recipe asks for may be made once, here.

        The recipes must have no patches, and be set anew afterwards.
        """
        engine = self._engine
        storages = storages_for(network, engine.parameters, conversion, engine.backend.device, engine.name, scope)
        with engine.between_steps():
            self._changes.set_storage(storages)

    def load(
        self,
        budget: Budget,
        priority: Priority,
        auto_keep_free: int,
        ask_for: Callable[[int], None] | None,
        job: Job | None = None,
    ) -> None:
        """Take these settings, load the small tensors and start reading the rest.

        `ask_for` is told how many bytes are lacking, before any model of normal priority has to give them.
        """
        with self._engine.between_steps():
            allowance = self._placement.allowance
            self._changes.take_up()
            self._engine.workspace.survey()
            if budget.cap(self.arbiter) != allowance.cap:
                self._changes.set_oversized([])
            self._changes.hold_tables(False)
            self._fit_by_reading_from_ram(budget)
            allowance.auto_keep_free = auto_keep_free
            self._placement.set_priority(priority)
            self._placement.set_budget(budget, self._turn.scope)
            if job is None:
                leave_unplanned(self._engine)
            else:
                models = [
                    Expected(each._engine if isinstance(each, Controls) else each, passes)
                    for each, passes in job.models
                ]
                share_out(self._engine, models, job.next_files)
            if ask_for is not None:
                ask_for(self.wanted_bytes(budget) + allowance.beside_weights - self.arbiter.backend.memory().obtainable)
            self._steps.prepare()

    def give_way(self) -> bool:
        """Hold less after running out of memory. False means that nothing is left to give."""
        with self._engine.between_steps():
            return self._placement.give_way()

    def _fit_by_reading_from_ram(self, budget: Budget) -> None:
        """Leave the largest weights in RAM, for as long as the budget would otherwise be refused."""
        parameters, cap = self._engine.parameters, budget.cap(self.arbiter)
        if self.least_bytes <= cap or not self._may_lock:
            return
        on_device = filter(may_be_oversized, (*parameters.large, *parameters.small))
        for weight in sorted(on_device, key=copy_bytes, reverse=True):
            if self.least_bytes > cap:
                self._changes.set_oversized([*parameters.oversized, weight])
        if self.least_bytes <= cap:  # Otherwise it will be refused, and the old one must stay.
            self._engine.host.share.budget = parameters.ram_beside_tables(budget.ram)
            self._engine.host.fit_budget()
