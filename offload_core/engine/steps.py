"""Owns a model's steps and runs: prepares the memory before each step, serves weights during it, and learns from it."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import torch

from ..backends import Backend
from ..base.overrides import Override
from ..base.scope import Scope
from ..base.subclassing import exposing
from ..files.file_map import reading
from ..model.parameters import Parameters
from ..model.sites import NamedTensors
from ..ram.host_memory import HostMemory
from ..streaming.serving import WeightServer
from ..streaming.trace import StepTrace
from ..streaming.tracer import Tracer
from ..weights.weight import Weight
from .changes import Changes
from .compiled_steps import shown_as_methods
from .placement import Placement
from .turn import Turn

Step = contextlib.AbstractContextManager[None]
OnUse = Callable[[Weight], None]


class Steps:
    def __init__(
        self,
        backend: Backend,
        turn: Turn,
        parameters: Parameters,
        changes: Changes,
        placement: Placement,
        host: HostMemory,
        server: WeightServer,
        tracer: Tracer,
    ) -> None:
        self.have_ended = False  # The module has been released, perhaps while a caller waited for its turn.
        self.layer_forwards: Callable[[], Iterable[Override]] = tuple
        self.after_next_step: Callable[[], None] | None = None
        self.enclosure: Callable[[], Step] = contextlib.nullcontext  # An application's own, around every step.
        self._backend = backend
        self._turn = turn
        self._parameters = parameters
        self._changes = changes
        self._placement = placement
        self._host = host
        self._server = server
        self._tracer = tracer
        self._runs = 0

    @contextlib.contextmanager
    def run(self, scope: Scope, workload: Hashable, activation_bytes: int) -> Iterator[bool]:
        """Group steps into a run. Gives False inside another run, to which it only adds its scope."""
        with self._turn.awaited():
            if is_outermost := not self._runs:
                self._tracer.begin_run(new_workload=self._placement.allowance.expect(workload, activation_bytes))
            self._runs += 1
        try:
            with self._turn.watched_by(scope):
                yield is_outermost
        finally:
            self._runs -= 1  # First, since a cancel may end the wait.
            if not self._runs:
                with self._turn.awaited():
                    self._placement.allowance.end_run()
                    self._backend.record_event().synchronize()
                    self._tracer.read_finished_steps(wait=True)
                    self._host.end_run()
        self._parameters.require_unchanged_files()

    def traced(self) -> Step:
        """A step that calls the whole model. Its order of layers and its times guide the next plan."""
        return self._in_turn(self._traced)

    def untraced(self, only: NamedTensors | None = None) -> Step:
        """A call outside the model's forward, perhaps of `only` one layer. It teaches the planner nothing."""
        return self._in_turn(functools.partial(self._untraced, only))

    def prepare(self) -> bool:
        """With the turn: take or give back memory as the budget now says. Returns whether the plan changed."""
        self._parameters.require_unchanged_files()
        self._tracer.read_finished_steps()
        self._changes.take_up_for_step()
        self._parameters.sites.set_resting(False)
        return self._placement.update(self._tracer.order, self._tracer.profile, self._turn.scope)

    def preload(self, wanted: set[Weight]) -> None:
        """With the turn: load those of these weights that the plan keeps."""
        self.prepare()
        lacking = [weight for weight in self._placement.lacking() if weight in wanted]
        progress = _loading_progress(self._turn.scope, lacking)
        with self.untraced():
            for weight in lacking:
                self._server.release(self._server.acquire(weight))
                progress(weight)

    @contextlib.contextmanager
    def _in_turn(self, step: Callable[[], Step]) -> Iterator[None]:
        if self._turn.is_own_step:
            yield
            return
        with (
            self._turn.unless_stalled() as has_turn,
            self.enclosure(),
            step() if has_turn and not self.have_ended else contextlib.nullcontext(),
        ):
            yield

    @contextlib.contextmanager
    def _traced(self) -> Iterator[None]:
        placement, tracer = self._placement, self._tracer
        replanned, before = self.prepare(), self._backend.memory()
        trace = tracer.begin_step(placement.uses_link, replanned, self._host.staged_bytes() > 0)
        loads = not tracer.stats.steps and any(not tracer.order or placement.keeps(each) for each in placement.crossing)
        with self._serving(trace, _loading_progress(self._turn.scope, self._server.scheduled) if loads else None):
            self._server.prefetch()
            yield
        tracer.end_step(trace, self._host.staged_bytes(), self._host.disk_bytes())
        placement.allowance.measure(before, self._backend.memory())
        placement.notice_refusals()
        action, self.after_next_step = self.after_next_step, None
        if action is not None:
            action()

    @contextlib.contextmanager
    def _untraced(self, only: NamedTensors | None) -> Iterator[None]:
        self._changes.take_up_for_step(thorough=only is None or self._parameters.sites.has_changed_in(only))
        if self._parameters.sites.at_rest or not self._placement.is_current:
            self.prepare()
        with self._serving(StepTrace(), None):
            yield

    @contextlib.contextmanager
    def _serving(self, trace: StepTrace, progress: OnUse | None) -> Iterator[None]:
        check, files, stats = self._turn.scope.check, self._parameters.files, self._tracer.stats
        self._server.begin(trace, progress, check)
        self._turn.step_thread = threading.get_ident()
        # Autocast would keep every weight that it casts, outside the budget, until its block ends.
        caches_casts = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            with (
                reading(files),
                self._host.stepping(),
                exposing(self._backend.device),
                shown_as_methods(self.layer_forwards),
            ):
                yield
                # The device reads a file's pages later than it is told to. A run waits for that only at its end.
                if not self._runs and files and (trace.streamed_bytes or trace.loaded_bytes):
                    wait = (
                        self._backend.copies_so_far().sleep
                        if trace.started is None
                        else self._backend.record_event().synchronize
                    )
                    wait()
        finally:
            torch.set_autocast_cache_enabled(caches_casts)
            self._turn.step_thread = None
            self._server.end()
            stats.loaded_bytes += trace.loaded_bytes
            stats.peak_vram_bytes = max(stats.peak_vram_bytes, self._placement.taken_bytes)


def _loading_progress(scope: Scope, weights: Sequence[Weight]) -> OnUse:
    """Reports each weight's first use as progress, since weights load as the first step reaches them."""
    waiting = {weight: weight.form.wire.nbytes for weight in weights}
    done, total = 0, sum(waiting.values())

    def on_use(weight: Weight) -> None:
        nonlocal done
        done += waiting.pop(weight, 0)
        scope.advance(done, total)

    return on_use
