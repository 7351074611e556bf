"""The handle that controls an offloaded module."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Hashable, Iterator, Sequence

import torch

from .advice import link_advice
from .allowance import Budget
from .arbiter import Priority
from .engine import Engine
from .forwards import Forwards
from .insight import Insight
from .registry import register, unregister
from .report import Report
from .scope import UNWATCHED, Scope
from .sites import Site
from .sizes import SizeLike

logger = logging.getLogger(__name__)

_WAITING_WORTH_ADVICE = 0.1


class Offloaded:
    """The module stays offloaded if this is dropped, and its memory goes when both are."""

    def __init__(
        self,
        engine: Engine,
        module: torch.nn.Module,
        entry: torch.nn.Module,
        originals: Sequence[tuple[Site, torch.Tensor]] = (),
    ) -> None:
        self._engine = engine
        self._insight = Insight(engine)
        # Each with the quantized weight that took its place.
        self._originals = [(site, site.table[site.name], original) for site, original in originals]
        for weight in engine.parameters.sites:
            engine.parameters.renew_placeholder(weight)
        self._forwards = Forwards(entry)
        engine.after_survey = functools.partial(_cover, self._forwards)
        engine.after_survey(engine, module)

    def __enter__(self) -> "Offloaded":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def report(self) -> Report:
        """Safe from any thread, and never waits for a step."""
        engine = self._engine
        vbar, workspace, parameters = engine.residents.vbar, engine.workspace, engine.parameters
        in_place = sum(each.wire.data_bytes for each in parameters.in_place)
        return Report(
            **dataclasses.asdict(engine.tracer.stats),
            name=engine.name,
            device=str(engine.backend.device),
            priority=vbar.priority.name,
            weight_bytes=workspace.small_data_bytes + sum(each.layout.data_bytes for each in engine.residents.by_rank),
            table_bytes=sum(each.wire.data_bytes for each in parameters.tables_on_host),
            budget_bytes=engine.placement.allowed_bytes if engine.allowance.is_auto else engine.allowance.cap,
            minimum_bytes=engine.placement.least_bytes,
            resident_bytes=engine.residents.loaded_bytes() + workspace.small_data_bytes * workspace.is_loaded,
            held_bytes=vbar.held_bytes,
            ring_bytes=engine.streamers.ring_bytes,
            pinned_bytes=vbar.residency().pinned_bytes,
            ram_budget_bytes=engine.host.share.allowed_bytes + in_place,
            locked_ram_bytes=engine.host.locked_bytes,
            private_ram_bytes=engine.host.private_bytes + in_place,
        )

    def rebudget(
        self, vram: SizeLike = None, keep_free: SizeLike = None, ram: SizeLike = None, *, scope: Scope = UNWATCHED
    ) -> None:
        """Change the settings given and keep the others. A lower budget holds from the moment this returns."""
        given = {
            key: size for key, size in {"vram": vram, "keep_free": keep_free, "ram": ram}.items() if size is not None
        }
        parsed = Budget.parse(**given)
        with self._between_steps() as engine, engine.watched_by(scope):
            engine.set_budget(
                dataclasses.replace(engine.allowance.budget, **{key: getattr(parsed, key) for key in given})
            )
            vbar = engine.residents.vbar
            excess = vbar.held_bytes + engine.placement.scratch_bytes - engine.allowance.cap
            if excess > 0:
                vbar.shed(excess)

    def prioritize(self, priority: str | None = None) -> None:
        """Become the most recent of its priority, after changing that to `low`, `normal` or `high` if given."""
        with self._between_steps() as engine:
            engine.set_priority(engine.residents.vbar.priority if priority is None else Priority.named(priority))

    @contextlib.contextmanager
    def run(self, scope: Scope = UNWATCHED, workload: Hashable = None, activation_bytes: int = 0) -> Iterator[None]:
        """Group steps into a run, which `scope` watches and which logs one line at its end.

        `activation_bytes` is left free until a step has been measured. The measurement is kept for as long as
        `workload`, such as the input's shape, stays the same. A run inside another only adds its scope.
        """
        with self._between_steps() as engine:
            if is_outermost := not engine.runs:
                engine.begin_run(workload, activation_bytes)
        try:
            engine.runs += 1
            with engine.watched_by(scope):
                yield
        finally:
            engine.runs -= 1
            if not engine.runs:
                with engine.exclusively():
                    engine.end_run()
        engine.parameters.require_unchanged_files()
        if is_outermost and engine.tracer.stats.steps:
            report = self.report()
            waited = report.waiting_seconds_per_step > _WAITING_WORTH_ADVICE * (report.step_seconds or math.inf)
            logger.info("Spillway: %s%s", report, link_advice(self._insight.outlook()) if waited else "")

    def free_vram(self) -> int:
        """Empty the device and return the bytes freed. The next call loads again, by the same plan."""
        with self._between_steps() as engine:
            return engine.free_vram()

    def free_ram(self) -> None:
        """Unlock and drop all host memory that the engine can get back from the weights' source."""
        with self._between_steps() as engine:
            engine.plan_states_in()
            engine.free_ram()
            for file_map in engine.parameters.files.union(*(state.files for state in engine.residents.states)):
                file_map.leave_ram()

    def release(self) -> None:
        """Leave a plain module, with its own parameters, on the CPU."""
        if self._engine.is_released:
            return
        with self._between_steps() as engine:
            try:
                engine.workspace.writes.take_up(thorough=True)
                engine.free_vram()
            finally:  # A shared resource's `release` may raise.
                engine.host.release()
                self._forwards.remove()
                engine.states.give_back()
                engine.plan_states_in()
                engine.parameters.give_back()
                for (table, name), quantized, original in self._originals:
                    if table.get(name) is quantized:
                        table[name] = original
                unregister(engine)
                engine.is_released = True

    @contextlib.contextmanager
    def _between_steps(self) -> Iterator[Engine]:
        with self._engine.exclusively():
            if self._engine.is_released:
                raise RuntimeError(f"{self._engine.name} has been released.")
            if self._engine.step_thread is not None:
                raise RuntimeError(f"{self._engine.name} cannot be changed from inside its own forward.")
            yield self._engine


def _cover(forwards: Forwards, engine: Engine, module: torch.nn.Module) -> None:
    forwards.install(engine, module)
    engine.workspace.clear_out_unused()
    register(module, engine)
