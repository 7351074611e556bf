"""Runs one module's steps: prepares its memory before each, serves its weights, and learns from it after."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import torch

from . import interrupts
from .allowance import Allowance, Budget
from .arbiter import Priority, arbiter_for
from .encodings.base import Packing
from .encodings.packing import packed_weights
from .expert_banks import warn_of_whole_read
from .file_map import reading
from .layout import Layout
from .loading_progress import LoadingProgress
from .parameters import Parameters
from .placeholder import private_lease, write_through
from .placement import Placement
from .ram.host_memory import HostMemory
from .recipe import AS_STORED, Recipe
from .residents import Residents
from .scope import UNWATCHED, Scope
from .serving import Lease, WeightServer
from .shared_budget import SharedBudget
from .sites import Site, TensorTable
from .sizes import Size, align_up
from .states import States
from .streamer import Streamer, Streamers
from .subclassing import exposing
from .trace import StepTrace
from .tracer import Tracer
from .weight import Weight
from .workspace import Workspace

# A thread that has waited this long, twice, while another's step got no further may be what that step waits for.
_STALLED_SECONDS = 1.0


class Engine:
    """Callers hold `exclusively()`, except for `pack`, `store_states`, `weights_of`, the steps and a lender's calls.

    `turn` keeps other threads from this model for a whole step. It is taken before the arbiter's lock.
    """

    def __init__(
        self, root: torch.nn.Module, device: torch.device, name: str, ram: Size, shared: SharedBudget, scope: Scope
    ) -> None:
        self.name = name
        self.turn = threading.RLock()
        self.step_thread: int | None = None
        self.runs = 0
        self.is_released = False
        self.changes = 0  # How often other code has changed the module or its weights.
        self.before_reading_table: Callable[[], None] | None = None
        self.before_waking: Callable[[], None] = lambda: None
        self.after_survey: Callable[[Engine, torch.nn.Module], None] = lambda *_: None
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
        self.follows_inputs = False
        self._recipes_for_inputs: dict[Weight, Recipe] = {}
        self._scopes: list[Scope] = []
        self._root = weakref.ref(root)
        self._count_scratch()

    @property
    def scope(self) -> Scope:
        """Those of all the runs and calls under way."""
        return functools.reduce(lambda outer, inner: inner.within(outer), [*self._scopes], UNWATCHED)

    @contextlib.contextmanager
    def exclusively(self) -> Iterator[None]:
        """Waits until another thread's step has ended."""
        with interrupts.held_back():
            while not self.turn.acquire(timeout=_STALLED_SECONDS):
                interrupts.deliver()
            try:
                with self.arbiter.lock:
                    yield
            finally:
                self.turn.release()

    @contextlib.contextmanager
    def watched_by(self, scope: Scope) -> Iterator[None]:
        self._scopes.append(scope)
        try:
            yield
        finally:
            self._scopes.remove(scope)

    def set_budget(self, budget: Budget) -> None:
        """A budget that is too small, or whose spill fails, is refused, and the old one stays."""
        self.take_up_changes()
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
        self.take_up_changes()
        self.follows_inputs = any(recipe.for_input for recipe in recipes.values())
        wanted = {weight: recipes.get(weight.name, AS_STORED) for weight in self.parameters.sites}
        if changed := {weight: recipe for weight, recipe in wanted.items() if recipe != weight.recipe}:
            self.allowance.forget_measurements()
            self._follow(changed)

    def follow_input(self, table: TensorTable, given: object) -> None:
        """Call before a layer runs. Only its input tells in which type to patch it, and the recipes were a guess."""
        for name in table:
            weight = self.parameters.sites.weight_at.get((id(table), name))
            recipe = AS_STORED if weight is None else (weight.detour or weight).recipe
            if weight and recipe.for_input and isinstance(given, torch.Tensor) and given.dtype != recipe.input_dtype:
                self._recipes_for_inputs[weight] = recipe.for_input(given.dtype)
                self.before_access(weight)
                weight.follow_at_once(self._recipes_for_inputs[weight])
                self.workspace.small.refresh(weight)

    def take_up_changes(self, thorough: bool = True) -> None:
        """Take up what other code has done to the module. `thorough` also looks for what nobody has told of."""
        written, root = self.workspace.writes.take_up(thorough), self._root()
        try:
            if self._recipes_for_inputs:
                recipes, self._recipes_for_inputs = self._recipes_for_inputs, {}
                self._follow(recipes)
            if root is not None and (
                any(written.values()) or (thorough and self.parameters.sites.have_been_rearranged())
            ):
                self._survey(root)
        finally:
            if written:
                self.changes += 1
                self._stop_streaming()
                self._renew([*written])
                self.parameters.find_files()
        if written:
            self._spill_if_too_large()

    def rest(self) -> None:
        """Until the next step, the parameters show the plain module's values, on the host."""
        if not self.parameters.sites.at_rest:
            self.take_up_changes()
            self.parameters.sites.set_resting(True)

    def before_copying(self) -> None:
        """A copy's weights are on the device, so its buffers must be."""
        if not self.parameters.sites.at_rest:
            self.workspace.load_buffers()

    def before_access(self, weight: Weight) -> None:
        if weight in self.workspace.small:
            self.workspace.writes.collect([weight])

    def write(self, weight: Weight, values: torch.Tensor | Weight, is_served: bool) -> None:
        """It never waits for a step, which then serves the new values by copies."""
        if self.is_released:
            write_through(weight, values, is_served)
            return
        self.workspace.writes.make(weight, values, is_served)
        if self.step_thread is None and self.turn.acquire(blocking=False):
            try:
                with self.arbiter.lock:
                    self.take_up_changes(thorough=False)  # At once, so that many writes stay within `ram`.
            finally:
                self.turn.release()

    def hold_tables(self, whole: bool) -> None:
        """Keep tables on the device, for code that reads them whole again and again."""
        self.parameters.holds_tables = whole
        self.placement.invalidate()
        self._count_scratch()
        self.workspace.survey()

    def pack(self, packing: Packing, scope: Scope) -> None:
        """Call before the first step. Casts that the recipes ask for may be made once, here."""
        packed = packed_weights(self.parameters.managed, packing, self.backend.device, self.name, scope)
        with self.exclusively():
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
        self._stop_streaming()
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
        self.backend.mark().synchronize()
        self.tracer.read_finished_steps(wait=True)
        self.host.end_run()

    def prepare(self) -> bool:
        """Take or give back memory as the allowance now says. Returns whether the placement changed."""
        self.parameters.require_unchanged_files()
        self.tracer.read_finished_steps()
        self.take_up_changes()
        self._take_up_states()
        self.parameters.sites.set_resting(False)
        changed = self.placement.apply(self.backend.memory(), self.tracer.order, self.tracer.profile, self.scope)
        self.streamers.scheduled.follow(self.placement.schedule() if self.tracer.order else [])
        return changed

    def free_vram(self) -> int:
        return self.residents.vbar.shed(self.arbiter.total_bytes)

    def free_ram(self) -> None:
        self.streamers.drop_rings()
        self.host.release()
        self.placement.invalidate()

    def step(self) -> contextlib.AbstractContextManager[None]:
        """One call of the whole model."""
        return self._in_turn(self._whole_step)

    def part_of_step(self, only: TensorTable | None = None) -> contextlib.AbstractContextManager[None]:
        """A call outside the model's forward, perhaps of `only` one layer. It teaches the planner nothing."""
        return self._in_turn(functools.partial(self._partial_step, only))

    @contextlib.contextmanager
    def taking_turn(self) -> Iterator[bool]:
        """False means that another thread's step may be waiting for this one, which must then run beside it."""
        with interrupts.held_back():
            has_turn = self._take_turn()
            try:
                yield has_turn
            finally:
                if has_turn:
                    self.turn.release()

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
    def _in_turn(self, steps: Callable[[], contextlib.AbstractContextManager[None]]) -> Iterator[None]:
        """Only a step's beginning and end hold the arbiter's lock: the model's code may wait for another model."""
        if self.step_thread == threading.get_ident():
            yield
            return
        with self.taking_turn() as has_turn, contextlib.ExitStack() as ending:
            if has_turn and not self.is_released:
                ending.enter_context(self.arbiter.lock)
                ending.enter_context(steps())
                self.arbiter.lock.release()
                ending.callback(self.arbiter.lock.acquire)
            yield

    def _take_turn(self) -> bool:
        seen = None
        while not self.turn.acquire(timeout=_STALLED_SECONDS):
            interrupts.deliver()
            progress = self.tracer.stats.steps, id(self.server.trace), len(self.server.trace.order)
            if self.step_thread is not None and progress == seen:
                return False
            seen = progress
        return True

    @contextlib.contextmanager
    def _whole_step(self) -> Iterator[None]:
        replanned = self.prepare()
        before = self.backend.memory()
        trace = self.tracer.begin_step(self.placement.uses_link, replanned, self.host.staged_bytes() > 0)
        loading = not self.tracer.stats.steps and self._has_much_to_load()
        with self._serving(trace, LoadingProgress(self.scope, self.residents.scheduled) if loading else None):
            self.streamers.scheduled.prefetch()
            yield
        self.tracer.end_step(trace)
        stats = self.tracer.stats
        stats.staged_bytes_per_step, stats.disk_bytes_per_step = self.host.staged_bytes(), self.host.disk_bytes()
        self.allowance.measure(before, self.backend.memory())
        self.placement.notice_refusals()

    @contextlib.contextmanager
    def _partial_step(self, only: TensorTable | None) -> Iterator[None]:
        self.take_up_changes(thorough=only is None or self.parameters.sites.has_changed_in(only))
        self._take_up_states()
        if self.parameters.sites.at_rest or not self.placement.is_current:
            self.prepare()
        with self._serving(StepTrace(), None):
            yield

    @contextlib.contextmanager
    def _serving(self, trace: StepTrace, progress: LoadingProgress | None) -> Iterator[None]:
        vbar, stats, check = self.residents.vbar, self.tracer.stats, self.scope.check
        self.server.trace = trace
        self.streamers.scheduled.timed = self.streamers.experts.timed = trace.times_layers
        self.server.on_use = progress or (None if check is None else lambda _: check())
        self.step_thread, vbar.running = threading.get_ident(), True
        # Autocast would keep every weight that it casts, outside the budget, until its block ends.
        caches_casts = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            with reading(self.parameters.files), self.host.stepping(), exposing(self.backend.device):
                yield
                # The device reads a file's pages later than it is told to. A run waits for that only at its end.
                if not self.runs and self.parameters.files and (trace.streamed_bytes or trace.loaded_bytes):
                    wait = self.backend.copies_so_far() if trace.started is None else self.backend.mark().synchronize
                    wait()
        finally:
            torch.set_autocast_cache_enabled(caches_casts)
            self.step_thread, vbar.running, self.server.on_use = None, False, None
            self.server.release_lingering()
            stats.loaded_bytes += trace.loaded_bytes
            stats.peak_vram_bytes = max(stats.peak_vram_bytes, vbar.held_bytes + self.placement.scratch_bytes)

    def _stop_streaming(self) -> None:
        """Call before weights change. The copy stream may then overwrite what enqueued layers would read."""
        self.backend.synchronize()
        self.streamers.drop_rings()
        self.placement.invalidate()
        self.placement.crossing, self.server.trace = (), StepTrace()

    def _follow(self, recipes: Mapping[Weight, Recipe]) -> None:
        self._stop_streaming()
        self.tracer.forget_times()
        known_layouts: dict[Hashable, Layout] = {}
        try:
            for weight, recipe in recipes.items():
                self.scope.checkpoint()
                weight.follow(recipe, known_layouts)
        finally:
            for weight in recipes:
                self.workspace.small.forget(weight)
            self._renew([*recipes])

    def _survey(self, root: torch.nn.Module) -> None:
        """Swapping a module that has no parameters, as many nodes do for each run, leaves the plan as it is."""
        parameters, managed, before = self.parameters, self.parameters.managed, self.parameters.sites.arrangement()
        parameters.survey(root, self.allowance.budget.ram, self.scope)
        self.states.survey(root)
        for weight in parameters.sites:
            parameters.renew_placeholder(weight)
        if has_changed := parameters.sites.arrangement() != before or parameters.managed != managed:
            self.changes += 1
            self._stop_streaming()
            self.tracer.replace(managed, parameters.managed)
            self.residents.set_weights(parameters.managed, parameters.experts)
            self.host.weights = [*self.residents.by_rank, *parameters.tables]
            self._count_scratch()
        self.workspace.survey()
        self.placement.invalidate()  # So that new buffers go to the device.
        self.after_survey(self, root)
        if has_changed:
            self._spill_if_too_large()

    def _renew(self, changed: Sequence[Weight]) -> None:
        for weight in changed:
            if weight in self.parameters.sites:
                self.parameters.renew_placeholder(weight)
        self.residents.mark_stale([weight for weight in changed if weight in self.residents.rank])
        self._count_scratch()
        self.workspace.survey()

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
