"""Builds the owners that run one offloaded module, and is what that module's placeholders and forwards hold."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch

from ..base.scope import Scope
from ..base.sizes import Size
from ..model.parameters import Parameters
from ..model.states import States
from ..model.tables import LookedUp
from ..model.workspace import Workspace
from ..ram.host_memory import HostMemory
from ..streaming.serving import WeightServer
from ..streaming.streamer import Streamer, Streamers
from ..streaming.tracer import Tracer
from ..vram.allowance import Allowance
from ..vram.arbiter import arbiter_for
from ..vram.residents import Residents
from ..vram.shared_budget import SharedBudget
from ..weights.lease import Lease
from ..weights.placeholder import write_through
from ..weights.weight import Weight
from .changes import Changes
from .placement import Placement
from .steps import Steps
from .turn import Turn


class Engine:
    """Steps, weights and plans change through `turn`, `steps`, `changes` and `placement`."""

    def __init__(
        self, root: torch.nn.Module, device: torch.device, name: str, ram: Size, shared: SharedBudget, scope: Scope
    ) -> None:
        self.name = name
        self.before_waking: Callable[[], None] = lambda: None
        self.application_begins_steps = False
        self.arbiter = arbiter = arbiter_for(device)
        self.backend = backend = arbiter.backend
        self.turn = turn = Turn()
        self.parameters = parameters = Parameters(root, device, weakref.ref(self), ram, scope)
        self.host = host = HostMemory(backend, turn.lock, [*parameters.large, *parameters.of_kind(LookedUp)])
        self.states = states = States(root, device, weakref.ref(self), host)
        self.streamers = streamers = Streamers(Streamer(backend, host), Streamer(backend, host))
        self.workspace = workspace = Workspace(root, device, parameters, states, streamers)
        self.residents = residents = Residents(parameters.large, device, workspace)
        self.server = server = WeightServer(backend, residents, streamers, host)
        self.tracer = tracer = Tracer(backend, residents.rank)
        self.placement = Placement(name, Allowance(arbiter, shared), parameters, residents, workspace, streamers, host)
        self.changes = Changes(root, turn, parameters, states, residents, workspace, host, self.placement, tracer)
        self.steps = Steps(backend, turn, parameters, self.changes, self.placement, host, server, tracer)
        turn.set_busy, turn.progress = residents.set_busy, server.progress

    @property
    def is_released(self) -> bool:
        return self.steps.have_ended

    @contextlib.contextmanager
    def between_steps(self) -> Iterator[None]:
        """Waits until another thread's step has ended."""
        with self.turn.awaited():
            if self.is_released:
                raise RuntimeError(f"{self.name} has been released.")
            if self.turn.step_thread is not None:
                raise RuntimeError(f"{self.name} cannot be changed from inside its own forward.")
            yield

    def weights_of(self, module: torch.nn.Module) -> list[Weight]:
        """The module's own weights and block state, without its children's."""
        return [*self.parameters.weights_of(module), *self.states.of(module)]

    def free_ram(self) -> None:
        self.changes.follow_weights()
        self.placement.free_ram()
        for file_map in self.parameters.files.union(*(state.files for state in self.residents.states)):
            file_map.leave_ram()

    def release(self) -> None:
        """Leave the module with real parameters again, even if a shared resource's `release` raises."""
        try:
            self.workspace.writes.take_up(thorough=True)
            self.placement.free_vram()
        finally:
            self.host.release()
            self.states.give_back()
            self.changes.follow_weights()
            self.parameters.give_back()
            self.steps.have_ended = True

    def before_copying(self) -> None:
        """Load the buffers: a copy's weights are on the device, so its buffers must be."""
        if not self.parameters.sites.at_rest:
            self.workspace.load_buffers()

    def before_access(self, weight: Weight) -> None:
        self.changes.before_access(weight)

    def write(self, weight: Weight, values: torch.Tensor | Weight, is_served: bool) -> None:
        (write_through if self.is_released else self.changes.write)(weight, values, is_served)

    def lend(self, weights: Sequence[Weight], keep_others: bool) -> list[Lease]:
        """Serve a placeholder's reader: through the streamer inside a step, else as copies of its own."""
        lent: dict[Weight, Lease] = {}
        if self.turn.is_own_step:
            for weight in weights:
                self.parameters.kind_of(weight).before_reading_whole(weight, self.name)
            lent |= self.server.lend([weight for weight in weights if weight in self.residents.rank], keep_others)
        return [lent.get(weight) or Lease(weight.read()) for weight in weights]
