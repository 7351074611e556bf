"""The handle that controls an offloaded module."""

import contextlib
import dataclasses
import functools
import logging
import math
import weakref
from collections.abc import Hashable, Iterator, Sequence

import torch

from ..base.priority import Priority
from ..base.scope import UNWATCHED, Scope
from ..base.sizes import SizeLike
from ..engine.engine import Engine
from ..engine.forwards import Forwards
from ..engine.registry import register, unregister
from ..insight.advice import link_advice
from ..insight.insight import Insight
from ..insight.report import Report
from ..model.sites import Site
from ..vram.allowance import Budget

logger = logging.getLogger(__name__)

_WAITING_WORTH_ADVICE = 0.1


class Offloaded:
    """Controls an offloaded module. The module stays offloaded if this is dropped; its memory goes when both are."""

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
        self._originals = [(site, site.tensors[site.name], original) for site, original in originals]
        for weight in engine.parameters.sites:
            engine.parameters.renew_placeholder(weight)
        self._forwards = Forwards(entry)
        engine.changes.after_survey = functools.partial(_cover, self._forwards, weakref.ref(engine))
        engine.changes.after_survey(module)

    def __enter__(self) -> "Offloaded":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def report(self) -> Report:
        """Safe from any thread, and never waits for a step."""
        return self._insight.report()

    def rebudget(
        self, vram: SizeLike = None, keep_free: SizeLike = None, ram: SizeLike = None, *, scope: Scope = UNWATCHED
    ) -> None:
        """Change the settings given and keep the others. A lower budget holds from the moment this returns."""
        given = {
            key: size for key, size in {"vram": vram, "keep_free": keep_free, "ram": ram}.items() if size is not None
        }
        parsed = Budget.parse(**given)
        engine, changes = self._engine, {key: getattr(parsed, key) for key in given}
        with engine.between_steps(), engine.turn.watched_by(scope):
            engine.changes.take_up()
            engine.placement.set_budget(
                dataclasses.replace(engine.placement.allowance.budget, **changes), engine.turn.scope
            )

    def prioritize(self, priority: str | None = None) -> None:
        """Become the most recent of its priority, after changing that to `low`, `normal` or `high` if given."""
        placement = self._engine.placement
        with self._engine.between_steps():
            placement.set_priority(placement.tenant.priority if priority is None else Priority.named(priority))

    @contextlib.contextmanager
    def run(self, scope: Scope = UNWATCHED, workload: Hashable = None, activation_bytes: int = 0) -> Iterator[None]:
        """Group steps into a run, which `scope` watches and which logs one line at its end.

        `activation_bytes` is left free until a step has been measured. The measurement is kept for as long as
        `workload`, such as the input's shape, stays the same. A run inside another only adds its scope.
        """
        with contextlib.ExitStack() as run:
            with self._engine.between_steps():
                is_outermost = run.enter_context(self._engine.steps.run(scope, workload, activation_bytes))
            yield
        if is_outermost and (report := self.report()).steps:
            waited = report.waiting_seconds_per_step > _WAITING_WORTH_ADVICE * (report.step_seconds or math.inf)
            logger.info("Spillway: %s%s", report, link_advice(self._insight.outlook()) if waited else "")

    def free_vram(self) -> int:
        """Empty the device and return the bytes freed. The next call loads again, by the same plan."""
        with self._engine.between_steps():
            return self._engine.placement.free_vram()

    def free_ram(self) -> None:
        """Unlock and drop all host memory that the engine can get back from the weights' source."""
        with self._engine.between_steps():
            self._engine.free_ram()

    def release(self) -> None:
        """Leave a plain module, with its own parameters, on the CPU."""
        if self._engine.is_released:
            return
        with self._engine.between_steps():
            try:
                self._engine.release()
            finally:
                self._forwards.remove()
                unregister(self._engine)
                for (tensors, name), quantized, original in self._originals:
                    if tensors.get(name) is quantized:
                        tensors[name] = original


def _cover(forwards: Forwards, reference: "weakref.ref[Engine]", module: torch.nn.Module) -> None:
    if (engine := reference()) is not None:
        forwards.install(engine, module)
        engine.workspace.clear_out_unused()
        register(module, engine)
