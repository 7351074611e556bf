"""Owns every change to a model's weights: new recipes, packing, writes, block state and rearranged modules."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence

import torch

from ..base.layout import Layout
from ..model.parameters import Parameters
from ..model.sites import NamedTensors, Site
from ..model.states import States
from ..model.tables import LookedUp
from ..model.workspace import Workspace
from ..ram.host_memory import HostMemory
from ..streaming.tracer import Tracer
from ..vram.residents import Residents
from ..weights.form import Storage
from ..weights.recipe import AS_STORED, Recipe
from ..weights.weight import Weight
from .placement import Placement
from .turn import Turn


class Changes:
    """Callers must have the model's turn. `write`, `before_access` and `store_states` need none, and never wait."""

    def __init__(
        self,
        root: torch.nn.Module,
        turn: Turn,
        parameters: Parameters,
        states: States,
        residents: Residents,
        workspace: Workspace,
        host: HostMemory,
        placement: Placement,
        tracer: Tracer,
    ) -> None:
        self.count = 0  # How often other code has changed the module's weights.
        self.follows_inputs = False
        self.after_survey: Callable[[torch.nn.Module], None] = lambda _: None
        self._root = weakref.ref(root)
        self._turn = turn
        self._parameters = parameters
        self._states = states
        self._residents = residents
        self._workspace = workspace
        self._host = host
        self._placement = placement
        self._tracer = tracer
        self._recipes_for_inputs: dict[Weight, Recipe] = {}

    def set_recipes(self, recipes: Mapping[str, Recipe]) -> None:
        """Give weights, by name, new recipes. A weight whose recipe is unchanged stays loaded."""
        self.take_up()
        self.follows_inputs = any(recipe.for_input for recipe in recipes.values())
        wanted = {weight: recipes.get(weight.name, AS_STORED) for weight in self._parameters.sites}
        if changed := {weight: recipe for weight, recipe in wanted.items() if recipe != weight.recipe}:
            self._placement.allowance.forget_measurements()
            self._follow(changed)

    def set_storage(self, storage: Mapping[Weight, Storage | None]) -> None:
        self._placement.stop_streaming()
        for weight, new in storage.items():
            weight.store_in(new)
        self._renew([*storage])

    def follow_input(self, layer: NamedTensors, given: object) -> None:
        """Before a layer runs, patch its weight in its input's type, if the recipe guessed another."""
        for weight in self._parameters.sites.weights_in(layer).values():
            recipe = (weight.detour or weight).recipe
            if recipe.for_input and isinstance(given, torch.Tensor) and given.dtype != recipe.input_dtype:
                self._recipes_for_inputs[weight] = recipe.for_input(given.dtype)
                self.before_access(weight)
                weight.follow_at_once(self._recipes_for_inputs[weight])
                self._workspace.small.refresh(weight)

    def hold_tables(self, whole: bool) -> None:
        """Keep tables on the device, for code that reads them whole again and again."""
        tables = self._parameters.of_kind(LookedUp).values()
        if any(table.is_held != whole for table in tables):
            for table in tables:
                table.is_held = whole
            self._placement.invalidate()
            self._renew([])

    def set_oversized(self, weights: Sequence[Weight]) -> None:
        """Have just these weights read from RAM, and never copied to the device."""
        if set(weights) != self._parameters.oversized.keys():
            self._placement.stop_streaming()
            self._parameters.set_oversized(weights)
            self.follow_weights()
            self._renew([])

    def before_access(self, weight: Weight) -> None:
        if weight in self._workspace.small:
            self._workspace.writes.collect([weight])

    def write(self, weight: Weight, values: torch.Tensor | Weight, is_served: bool) -> None:
        self._workspace.writes.make(weight, values, is_served)
        with self._turn.if_free() as has_turn:
            if has_turn:
                self.take_up(thorough=False)  # At once, so that many writes stay within `ram`.

    def store_states(self, tensors: list[tuple[Site, torch.Tensor]]) -> None:
        if tensors:
            self._placement.require_room_to_stream(max(tensor.nbytes for _, tensor in tensors))
            self._states.store(tensors, self._turn.scope)

    def take_up(self, thorough: bool = True) -> None:
        """Adopt the writes and rearrangements that other code has made to the module.

        `thorough` also compares version counters and parameter dicts, which finds those that passed no placeholder.
        """
        written, root = self._workspace.writes.take_up(thorough), self._root()
        try:
            if self._recipes_for_inputs:
                recipes, self._recipes_for_inputs = self._recipes_for_inputs, {}
                self._follow(recipes)
            is_rearranged = any(written.values()) or (thorough and self._parameters.sites.have_been_rearranged())
            if root is not None and is_rearranged:
                self._survey(root)
            is_other_set = self._states.current() != self._residents.states or is_rearranged
        finally:
            if written:
                self.count += 1
                self._placement.stop_streaming()
                self._renew([*written])
        if (is_other_set and self.follow_weights()) or written:
            self._placement.spill_if_too_large(self._turn.scope)

    def take_up_for_step(self, thorough: bool = True) -> None:
        """Also store the state that blocks have assigned. If that is refused, the budget can still be raised."""
        self.take_up(thorough)
        if assigned := self._states.assigned():
            self.store_states(assigned)
            self.take_up(thorough=False)

    def follow_weights(self) -> bool:
        """Give places in the VBAR to the weights and state that the module has now. Returns whether those differ."""
        before, now = self._residents.weights, [*self._parameters.large, *self._states.current()]
        self._host.weights = [*now, *self._parameters.of_kind(LookedUp)]
        if self._residents.are(now):
            return False
        self._placement.stop_streaming()
        self._tracer.replace(before, now)
        self._residents.set_weights(now)
        for weight in set(before).difference(now):
            weight.source.locked = None
        self._renew([])
        return True

    def rest(self) -> None:
        """Until the next step, the parameters show the plain module's values, on the host."""
        if not self._parameters.sites.at_rest:
            self.take_up()
            self._parameters.sites.set_resting(True)
            self._parameters.locked_copy.drop()

    def _follow(self, recipes: Mapping[Weight, Recipe]) -> None:
        self._placement.stop_streaming()
        self._tracer.forget_times()
        known_layouts: dict[Hashable, Layout] = {}
        try:
            for weight, recipe in recipes.items():
                self._turn.scope.checkpoint()
                weight.follow(recipe, known_layouts)
        finally:
            for weight in recipes:
                self._workspace.small.forget(weight)
            self._renew([*recipes])

    def _survey(self, root: torch.nn.Module) -> None:
        """Swapping a module that has no parameters, as many nodes do for each run, changes no weight."""
        parameters, before = self._parameters, self._parameters.sites.arrangement()
        parameters.survey(root, self._placement.allowance.budget.ram, self._turn.scope)
        self._states.survey(root)
        self.count += parameters.sites.arrangement() != before
        for weight in parameters.sites:
            parameters.renew_placeholder(weight)
        self.follow_weights()
        self._renew([])
        self._placement.invalidate()  # So that new buffers go to the device.
        self.after_survey(root)
        self._placement.spill_if_too_large(self._turn.scope)

    def _renew(self, changed: Sequence[Weight]) -> None:
        for weight in changed:
            if weight in self._parameters.sites.placeholders:
                self._parameters.renew_placeholder(weight)
        self._residents.mark_stale([weight for weight in changed if weight in self._residents.rank])
        self._parameters.find_files()
        self._placement.count_scratch()
        self._workspace.survey()
