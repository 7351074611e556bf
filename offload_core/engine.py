"""Runs one module's steps: prepares its memory before each, serves its weights, and learns from it after."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import torch

from .allowance import Allowance, Budget
from .arbiter import Priority, arbiter_for
from .encodings.base import Packing
from .encodings.packing import packed_weights
from .layout import Layout
from .loading_progress import LoadingProgress
from .parameters import Parameters
from .placeholder import private_lease
from .placement import Placement
from .ram.host_memory import HostMemory
from .recipe import AS_STORED, Recipe
from .residents import Residents
from .scope import UNWATCHED, Scope
from .serving import Lease, WeightServer
from .sizes import Size
from .streamer import Streamer
from .trace import StepTrace
from .tracer import Tracer
from .weight import Weight
from .workspace import Workspace


class Engine:
    """Every method but `pack`, `step` and `lending` expects the caller to hold `arbiter.lock`."""

    def __init__(self, root: torch.nn.Module, device: torch.device, name: str, ram: Size, scope: Scope) -> None:
        self.name = name
        self.scope = UNWATCHED
        self.step_thread: int | None = None
        self.before_reading_table: Callable[[], None] | None = None
        self.arbiter = arbiter_for(device)
        self.backend = self.arbiter.backend
        self.parameters = Parameters(root, device, weakref.ref(self), ram, scope)
        self.host = HostMemory(self.backend, self.arbiter.lock, [*self.parameters.managed, *self.parameters.tables])
        self.streamer = Streamer(self.backend, self.host)
        self.workspace = Workspace(root, device, self.parameters, self.streamer)
        self.residents = Residents(self.parameters.managed, device, self.workspace)
        self.allowance = self._new_allowance()
        self.placement = Placement(self.allowance, self.residents, self.workspace, self.streamer, self.host)
        self.server = WeightServer(self.backend, self.residents, self.streamer, self.host)
        self.tracer = Tracer(self.backend, self.residents.rank)
        self.copies_in_use = self.workspace.copies_in_use
        self._count_scratch()

    @contextlib.contextmanager
    def watched_by(self, scope: Scope) -> Iterator[None]:
        """Without a scope of the caller's own, that of the run goes on watching."""
        previous, self.scope = self.scope, self.scope if scope is UNWATCHED else scope
        try:
            yield
        finally:
            self.scope = previous

    def set_budget(self, budget: Budget) -> None:
        """A budget that is too small, or whose spill fails, is refused, and the old one stays."""
        previous_ram, self.host.share.budget = self.host.share.budget, self.parameters.ram_beside_tables(budget.ram)
        previous, self.allowance.budget = self.allowance.budget, budget
        try:
            self.allowance.check(self.name, self.placement.least_bytes)
            if self.host.private_bytes and not self.host.room().holds_private:
                self.free_ram()
                self.parameters.spill(self.scope)
        except BaseException:
            self.allowance.budget, self.host.share.budget = previous, previous_ram
            raise
        if budget.ram != previous.ram:
            self.host.fit_budget()
        if budget != previous:
            self.placement.invalidate()

    def set_priority(self, priority: Priority) -> None:
        self.residents.vbar.prioritize(priority.name)
        self.host.priority = priority
        self.placement.invalidate()

    def set_recipes(self, recipes: Mapping[str, Recipe]) -> None:
        """Give weights, by name, new recipes. A weight whose recipe is unchanged stays loaded."""
        changed = [weight for weight in self.parameters.sites if recipes.get(weight.name, AS_STORED) != weight.recipe]
        if not changed:
            return
        self.backend.synchronize()  # Stale residents are about to be overwritten from the copy stream.
        self.streamer.drop_ring()
        self.placement.invalidate()
        self.tracer.forget_times()
        self.allowance.forget_measurements()
        known_layouts: dict[Hashable, Layout] = {}
        try:
            for weight in changed:
                self.scope.checkpoint()
                weight.follow(recipes.get(weight.name, AS_STORED), known_layouts)
        finally:
            for weight in changed:
                self.workspace.mark_stale(weight)
                self.parameters.renew_placeholder(weight)
            self.residents.mark_stale([weight for weight in changed if weight in self.residents.rank])
            self._count_scratch()
            self.workspace.survey()

    def hold_tables(self, whole: bool) -> None:
        """Keep tables on the device, for code that reads them whole again and again."""
        self.parameters.holds_tables = whole
        self.placement.invalidate()
        self._count_scratch()
        self.workspace.survey()

    def pack(self, packing: Packing, scope: Scope) -> None:
        """Call before the first step. Casts that the recipes ask for may be made once, here."""
        packed = packed_weights(self.parameters.managed, packing, self.backend.device, self.name, scope)
        with self.arbiter.lock:
            self.parameters.pack(packed)
            self.residents.mark_stale(list(packed))
            self._count_scratch()

    def begin_run(self, workload: Hashable, activation_bytes: int) -> None:
        self.tracer.begin_run(new_workload=self.allowance.expect(workload, activation_bytes))

    def end_run(self) -> None:
        self.tracer.read_finished_steps(wait=True)
        self.host.end_run()

    def prepare(self) -> bool:
        """Take or give back memory as the allowance now says. Returns whether the placement changed."""
        self.parameters.require_unchanged_files()
        self.tracer.read_finished_steps()
        changed = self.placement.apply(self.backend.memory(), self.tracer.order, self.tracer.profile, self.scope)
        self.streamer.follow(self.placement.schedule() if self.tracer.order else [])
        return changed

    def free_vram(self) -> int:
        return self.residents.vbar.shed(self.arbiter.total_bytes)

    def free_ram(self) -> None:
        self.streamer.drop_ring()
        self.host.release()
        self.placement.invalidate()

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """One call of the whole model."""
        with self.arbiter.lock:
            if self.step_thread is not None:
                yield
                return
            replanned = self.prepare()
            before = self.backend.memory()
            trace = self.tracer.begin_step(bool(self.placement.crossing), replanned, self.host.staged_bytes() > 0)
            loading = not self.tracer.stats.steps and self._has_much_to_load()
            with self._serving(trace, LoadingProgress(self.scope, self.parameters.managed) if loading else None):
                self.streamer.prefetch()
                yield
            self.parameters.require_unchanged_files()
            self.tracer.end_step(trace)
            stats = self.tracer.stats
            stats.staged_bytes_per_step, stats.disk_bytes_per_step = self.host.staged_bytes(), self.host.disk_bytes()
            self.allowance.measure(before, self.backend.memory())
            self.placement.notice_refusals()

    @contextlib.contextmanager
    def part_of_step(self) -> Iterator[None]:
        """A layer called by itself, outside the model's forward. It teaches the planner nothing."""
        with self.arbiter.lock:
            self.parameters.require_unchanged_files()
            if not self.placement.is_current:
                self.prepare()
            with self._serving(StepTrace(), None):
                yield

    @contextlib.contextmanager
    def lending(self, weights: Sequence[Weight], keep_others: bool = False) -> Iterator[list[Lease]]:
        """Serve a placeholder's reader: through the streamer inside a step, else as copies of its own."""
        if self.step_thread == threading.get_ident():
            if self.before_reading_table is not None and any(map(self.parameters.is_looked_up, weights)):
                self.before_reading_table()
            managed = [weight for weight in weights if weight in self.residents.rank]
            lent = dict(zip(managed, self.server.lend(managed, keep_others), strict=True))
            yield [lent.get(weight) or private_lease(weight) for weight in weights]
        else:
            yield [private_lease(weight) for weight in weights]

    @contextlib.contextmanager
    def _serving(self, trace: StepTrace, progress: LoadingProgress | None) -> Iterator[None]:
        vbar, stats, check = self.residents.vbar, self.tracer.stats, self.scope.check
        self.copies_in_use.clear()
        self.server.trace, self.streamer.timed = trace, trace.times_layers
        self.server.on_use = progress or (None if check is None else lambda _: check())
        self.step_thread, vbar.running = threading.get_ident(), True
        # Autocast would keep every weight that it casts, outside the budget, until its block ends.
        caches_casts = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            with self.host.stepping():
                yield
        finally:
            torch.set_autocast_cache_enabled(caches_casts)
            self.step_thread, vbar.running, self.server.on_use = None, False, None
            self.server.release_lingering()
            stats.loaded_bytes += trace.loaded_bytes
            stats.peak_vram_bytes = max(stats.peak_vram_bytes, vbar.held_bytes + self.placement.scratch_bytes)

    def _new_allowance(self) -> Allowance:
        return Allowance(self.arbiter)

    def _count_scratch(self) -> None:
        on_device = (*self.parameters.managed, *self.parameters.small)
        self.placement.scratch_bytes = max((weight.scratch_bytes for weight in on_device), default=0)

    def _has_much_to_load(self) -> bool:
        rank, residents = self.residents.rank, self.placement.split.residents
        return not self.tracer.order or any(rank[weight] < residents for weight in self.placement.crossing)
