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
from .expert_banks import warn_of_whole_read
from .layout import Layout
from .loading_progress import LoadingProgress
from .parameters import Parameters, Site
from .placeholder import private_lease
from .placement import Placement
from .ram.host_memory import HostMemory
from .recipe import AS_STORED, Recipe
from .residents import Residents
from .scope import UNWATCHED, Scope
from .serving import Lease, WeightServer
from .shared_budget import SharedBudget
from .sizes import Size, align_up
from .states import States
from .streamer import Streamer, Streamers
from .trace import StepTrace
from .tracer import Tracer
from .weight import Weight
from .workspace import Workspace


class Engine:
    """Callers hold `arbiter.lock`, except for `pack`, `store_states`, `weights_of`, `step` and `lending`."""

    def __init__(
        self, root: torch.nn.Module, device: torch.device, name: str, ram: Size, shared: SharedBudget, scope: Scope
    ) -> None:
        self.name = name
        self.scope = UNWATCHED
        self.step_thread: int | None = None
        self.before_reading_table: Callable[[], None] | None = None
        self.arbiter = arbiter_for(device)
        self.backend = self.arbiter.backend
        self.parameters = Parameters(root, device, weakref.ref(self), ram, scope)
        self.host = HostMemory(self.backend, self.arbiter.lock, [*self.parameters.managed, *self.parameters.tables])
        self.states = States(root, device, weakref.ref(self), self.host)
        self.streamers = Streamers(Streamer(self.backend, self.host), Streamer(self.backend, self.host))
        self.workspace = Workspace(root, device, self.parameters, self.states, self.streamers)
        self.residents = Residents(self.parameters.managed, self.parameters.experts, device, self.workspace)
        self.allowance = Allowance(self.arbiter, shared)
        self.placement = Placement(self.allowance, self.residents, self.workspace, self.streamers, self.host)
        self.server = WeightServer(self.backend, self.residents, self.streamers, self.host)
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
        self.plan_states_in()
        previous_ram, self.host.share.budget = self.host.share.budget, self.parameters.ram_beside_tables(budget.ram)
        previous, self.allowance.budget = self.allowance.budget, budget
        try:
            self.allowance.check(self.name, self.placement.least_bytes)
            self._spill_if_too_large()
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
        self.streamers.drop_rings()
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

    def store_states(self, tensors: list[tuple[Site, torch.Tensor]]) -> None:
        if tensors:
            ring_bytes = align_up(max(tensor.nbytes for _, tensor in tensors), self.residents.vbar.page_bytes)
            self.allowance.check_cap(self.name, self.placement.fixed_bytes + ring_bytes)
            self.states.store(tensors, self.scope)

    def plan_states_in(self) -> bool:
        """Returns whether they have changed. Nothing here holds on to those that have left."""
        states, before = self.states.current(), self.residents.states
        if states == before:
            return False
        self.backend.synchronize()  # New state may take the very place of the old.
        self.streamers.drop_rings()
        self.placement.invalidate()
        self.placement.crossing, self.server.trace = (), StepTrace()
        self.tracer.replace(before, states)
        self.residents.set_states(states)
        self.host.weights = [*self.residents.by_rank, *self.parameters.tables]
        self.workspace.survey()
        for weight in set(before).difference(states):
            weight.origin.locked = None
        return True

    def weights_of(self, module: torch.nn.Module) -> list[Weight]:
        """Its own and its state, without its children's."""
        return [*self.parameters.weights_of(module), *self.states.of(module)]

    def begin_run(self, workload: Hashable, activation_bytes: int) -> None:
        self.tracer.begin_run(new_workload=self.allowance.expect(workload, activation_bytes))

    def end_run(self) -> None:
        self.tracer.read_finished_steps(wait=True)
        self.host.end_run()

    def prepare(self) -> bool:
        """Take or give back memory as the allowance now says. Returns whether the placement changed."""
        self.parameters.require_unchanged_files()
        self.tracer.read_finished_steps()
        self._take_up_states()
        changed = self.placement.apply(self.backend.memory(), self.tracer.order, self.tracer.profile, self.scope)
        self.streamers.scheduled.follow(self.placement.schedule() if self.tracer.order else [])
        return changed

    def free_vram(self) -> int:
        return self.residents.vbar.shed(self.arbiter.total_bytes)

    def free_ram(self) -> None:
        self.streamers.drop_rings()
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
            trace = self.tracer.begin_step(self.placement.uses_link, replanned, self.host.staged_bytes() > 0)
            loading = not self.tracer.stats.steps and self._has_much_to_load()
            with self._serving(trace, LoadingProgress(self.scope, self.residents.scheduled) if loading else None):
                self.streamers.scheduled.prefetch()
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
            self._take_up_states()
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
            if not self.parameters.stacks.keys().isdisjoint(weights):
                warn_of_whole_read(self.name)
            managed = [weight for weight in weights if weight in self.residents.rank]
            lent = dict(zip(managed, self.server.lend(managed, keep_others), strict=True))
            yield [lent.get(weight) or private_lease(weight) for weight in weights]
        else:
            yield [private_lease(weight) for weight in weights]

    @contextlib.contextmanager
    def _serving(self, trace: StepTrace, progress: LoadingProgress | None) -> Iterator[None]:
        vbar, stats, check = self.residents.vbar, self.tracer.stats, self.scope.check
        self.copies_in_use.clear()
        self.server.trace = trace
        self.streamers.scheduled.timed = self.streamers.experts.timed = trace.times_layers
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

    def _take_up_states(self) -> None:
        self.store_states(self.states.assigned())
        if self.plan_states_in():
            self._spill_if_too_large()

    def _spill_if_too_large(self) -> None:
        if self.host.private_bytes and not self.host.room().holds_private:
            self.free_ram()
            self.parameters.spill(self.residents.states, self.scope)

    def _count_scratch(self) -> None:
        on_device = (*self.parameters.managed, *self.parameters.small)
        self.placement.scratch_bytes = max((weight.scratch_bytes for weight in on_device), default=0)

    def _has_much_to_load(self) -> bool:
        rank, residents = self.residents.rank, self.placement.split.residents
        return any(not self.tracer.order or rank[weight] < residents for weight in self.placement.crossing)
