"""Hands a layer its weight, from the VBAR or the ring. This is the path that every layer pays for."""

from collections.abc import Callable, Sequence

from ..backends import Backend
from ..backends.base import Transfer
from ..base import interrupts
from ..base.layout import plain_parts
from ..ram.host_memory import HostMemory
from ..vram.residents import Residents
from ..vram.vbar import Allocation
from ..weights.form import Tensors
from ..weights.lease import Lease
from ..weights.weight import Weight
from .ring import Slot
from .streamer import Streamer, Streamers
from .trace import LayerEvents, StepTrace


class _Held(Lease):
    """A lease on a resident's allocation, or on a slot of a ring."""

    __slots__ = ("allocation", "events", "slot", "streamer")

    def __init__(self, streamer: Streamer) -> None:
        self.memory = None
        self.streamer = streamer
        self.allocation: Allocation | None = None
        self.slot: Slot | None = None
        self.events: LayerEvents | None = None


class WeightServer:
    def __init__(self, backend: Backend, residents: Residents, streamers: Streamers, host: HostMemory) -> None:
        self._trace = StepTrace()
        self._steps_begun = 0
        self._on_use: Callable[[Weight], None] | None = None
        self._check: Callable[[], None] | None = None
        self._backend = backend
        self._residents = residents
        self._streamers = streamers
        self._host = host
        self._lingering: dict[Weight, _Held] = {}

    @property
    def scheduled(self) -> list[Weight]:
        return self._residents.scheduled

    def begin(
        self, trace: StepTrace, on_use: Callable[[Weight], None] | None, check: Callable[[], None] | None
    ) -> None:
        """Before each weight is served, `on_use` is called or, without that, `check`."""
        self._trace, self._on_use, self._check = trace, on_use, check
        self._steps_begun += 1
        self._streamers.scheduled.timed = self._streamers.on_demand.timed = trace.times_layers

    def end(self) -> None:
        self._release_lingering()
        self._trace, self._on_use, self._check = StepTrace(), None, None

    def progress(self) -> object:
        """Safe from any thread."""
        return self._steps_begun, len(self._trace.order)

    def prefetch(self) -> None:
        self._streamers.scheduled.prefetch()

    def acquire(self, weight: Weight, beside_lingering: bool = False) -> _Held:
        if self._lingering and not beside_lingering:
            self._release_lingering()
        if interrupts.pending:
            interrupts.deliver()
        if self._on_use is not None:
            self._on_use(weight)
        elif self._check is not None:
            self._check()
        residents, form = self._residents, weight.form
        on_demand = weight in residents.uses
        lease = _Held(self._streamers.on_demand if on_demand else self._streamers.scheduled)
        if weight.detour is not None:
            lease.tensor = weight.read()
            return lease
        if on_demand:
            residents.uses[weight] += 1
        else:
            self._trace.order.append(weight)
        if self._trace.times_layers and self._trace.is_a_loop:  # Its events would grow without bound.
            self._trace.stop_timing_layers()
            self._streamers.scheduled.timed = self._streamers.on_demand.timed = False
        if self._trace.times_layers:
            wanted = self._backend.record_event(timed=True)
            lease.events = LayerEvents(wanted, wanted, wanted)
            (self._trace.on_demand_events if on_demand else self._trace.events).append(lease.events)
        allocation = residents.allocations[weight]
        signature = residents.vbar.fault(allocation)
        try:
            if signature is None:
                resident = self._stream(weight, lease)
                lease.tensor = form.finished(resident) if form.finish else resident[0]
                self._trace.streamed_bytes += form.wire.data_bytes
                return lease
            lease.allocation, lease.memory = allocation, allocation.memory
            if allocation.view is None or signature != residents.signatures.get(weight):
                allocation.view = self._load(weight, lease)
                residents.signatures[weight] = signature
                self._trace.loaded_bytes += weight.form.resident.data_bytes
            lease.tensor = form.finished(allocation.view) if form.finish else allocation.view[0]
            return lease
        except BaseException:
            self.release(lease)
            raise

    def release(self, lease: _Held) -> None:
        if lease.events is not None:
            lease.events.released = self._backend.record_event(timed=True)
        if lease.allocation is not None:
            self._residents.vbar.unpin(lease.allocation)
        if lease.slot is not None:
            lease.streamer.release(lease.slot)

    def lend(self, weights: Sequence[Weight], keep_others: bool) -> dict[Weight, Lease]:
        """Serve weights that are read outside their layer's forward.

        No call tells when such a reader is done, so the leases linger until another weight is asked for.
        """
        if not keep_others:
            self._release_lingering(keeping=weights)
        for weight in weights:
            if weight.detour is not None and weight in self._lingering:
                self.release(self._lingering.pop(weight))
            if weight not in self._lingering:
                self._lingering[weight] = self.acquire(weight, beside_lingering=True)
        return {weight: self._lingering[weight] for weight in weights}

    def _release_lingering(self, keeping: Sequence[Weight] = ()) -> None:
        for weight in [weight for weight in self._lingering if weight not in keeping]:
            self.release(self._lingering.pop(weight))

    def _stream(self, weight: Weight, lease: _Held) -> Tensors:
        slot = lease.slot = lease.streamer.fetch(weight)
        if slot is None:
            return weight.form.settled(weight.form.copied_to(weight.device))
        if lease.events is not None:
            self._note_arrival(weight, lease.events, slot.transfer)
        if lease.memory is None:
            lease.memory = slot.window.memory
        return weight.form.settled(slot.window.tensors) if weight.form.settle else slot.window.tensors

    def _load(self, weight: Weight, lease: _Held) -> Tensors:
        memory = lease.memory
        assert memory is not None
        if weight.form.settle:
            held = weight.form.resident.view(memory)
            for resident, settled in zip(held, self._stream(weight, lease), strict=True):
                for target, part in zip(plain_parts(resident), plain_parts(settled), strict=True):
                    target.copy_(part.detach())
            if lease.slot is not None:
                lease.streamer.release(lease.slot)
                lease.slot = None
            return weight.form.ready(held)
        transfer = self._host.send(weight, memory, (), timed=lease.events is not None)
        self._backend.wait(transfer.finished)
        if lease.events is not None:
            self._note_arrival(weight, lease.events, transfer)
        return weight.form.arrived_in(memory)

    def _note_arrival(self, weight: Weight, events: LayerEvents, transfer: Transfer) -> None:
        events.arrived = self._backend.record_event(timed=True)
        self._trace.transfers.append((weight.form.wire.data_bytes, transfer))
