"""Hands a layer its weight, from the VBAR or the ring. This is the path that every layer pays for."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from . import interrupts
from .backends import Backend
from .backends.base import Transfer
from .layout import PLAIN_TYPES, plain_parts
from .ram.host_memory import HostMemory
from .residents import Residents
from .ring import Slot
from .streamer import Streamer, Streamers
from .trace import Marks, StepTrace
from .vbar import Allocation
from .weight import Weight


class Lease:
    """A weight on the device. Its memory, unless that is None, is the engine's and is taken back on release."""

    __slots__ = ("allocation", "marks", "memory", "slot", "streamer", "tensor")
    streamer: Streamer
    tensor: torch.Tensor

    def __init__(self) -> None:
        self.memory: torch.Tensor | None = None
        self.allocation: Allocation | None = None
        self.slot: Slot | None = None
        self.marks: Marks | None = None

    def outlast(self, result: Any) -> Any:
        """Copy whatever in a result is a view of the lent memory."""
        if type(result) is torch.Tensor:
            return self._copy_if_lent(result)
        return tree_map_only(torch.Tensor, self._copy_if_lent, result)

    def _copy_if_lent(self, tensor: torch.Tensor) -> torch.Tensor:
        memory, plain = self.memory, type(tensor) in PLAIN_TYPES
        if memory is not None and plain and 0 <= tensor.data_ptr() - memory.data_ptr() < memory.numel():
            return tensor.clone()
        return tensor


class WeightServer:
    def __init__(self, backend: Backend, residents: Residents, streamers: Streamers, host: HostMemory) -> None:
        self.trace = StepTrace()
        self.on_use: Callable[[Weight], None] | None = None
        self._backend = backend
        self._residents = residents
        self._streamers = streamers
        self._host = host
        self._lingering: dict[Weight, Lease] = {}

    def acquire(self, weight: Weight, beside_lingering: bool = False) -> Lease:
        if self._lingering and not beside_lingering:
            self.release_lingering()
        if interrupts.pending:
            interrupts.deliver()
        if self.on_use is not None:
            self.on_use(weight)
        lease, residents = Lease(), self._residents
        if weight.detour is not None:
            lease.tensor = weight.read()
            return lease
        if is_expert := weight in residents.uses:
            residents.uses[weight] += 1
        else:
            self.trace.order.append(weight)
        lease.streamer = self._streamers.experts if is_expert else self._streamers.scheduled
        if self.trace.times_layers:
            wanted = self._backend.mark(timed=True)
            lease.marks = Marks(wanted, wanted, wanted)
            (self.trace.expert_marks if is_expert else self.trace.marks).append(lease.marks)
        allocation = residents.allocations[weight]
        signature = residents.vbar.fault(allocation)
        try:
            if signature is None:
                lease.tensor = weight.finished(self._stream(weight, lease))
                self.trace.streamed_bytes += weight.wire.data_bytes
                return lease
            lease.allocation, lease.memory = allocation, allocation.memory
            if allocation.view is None or signature != residents.signatures.get(weight):
                allocation.view = self._load(weight, lease)
                residents.signatures[weight] = signature
                self.trace.loaded_bytes += weight.layout.data_bytes
            lease.tensor = weight.finished(allocation.view) if weight.needs_finishing else allocation.view[0]
            return lease
        except BaseException:
            self.release(lease)
            raise

    def release(self, lease: Lease) -> None:
        if lease.marks is not None:
            lease.marks.released = self._backend.mark(timed=True)
        if lease.allocation is not None:
            self._residents.vbar.unpin(lease.allocation)
        if lease.slot is not None:
            lease.streamer.release(lease.slot)

    def lend(self, weights: Sequence[Weight], keep_others: bool) -> list[Lease]:
        """Serve weights that are read outside their layer's forward.

        No call tells when such a reader is done, so the leases linger until another weight is asked for.
        """
        if not keep_others:
            self.release_lingering(keeping=weights)
        for weight in weights:
            if weight.detour is not None and weight in self._lingering:
                self.release(self._lingering.pop(weight))
            if weight not in self._lingering:
                self._lingering[weight] = self.acquire(weight, beside_lingering=True)
        return [self._lingering[weight] for weight in weights]

    def release_lingering(self, keeping: Sequence[Weight] = ()) -> None:
        for weight in [weight for weight in self._lingering if weight not in keeping]:
            self.release(self._lingering.pop(weight))

    def _stream(self, weight: Weight, lease: Lease) -> Sequence[torch.Tensor]:
        slot = lease.slot = lease.streamer.fetch(weight)
        if slot is None:
            return weight.settled(weight.copy_of_wire())
        if lease.marks is not None:
            self._note_arrival(weight, lease.marks, slot.transfer)
        if lease.memory is None:
            lease.memory = slot.window.memory
        return weight.settled(slot.window.tensors)

    def _load(self, weight: Weight, lease: Lease) -> list[torch.Tensor]:
        memory = lease.memory
        assert memory is not None
        if weight.needs_settling:
            resting = weight.layout.view(memory)
            for resident, settled in zip(resting, self._stream(weight, lease), strict=True):
                for target, part in zip(plain_parts(resident), plain_parts(settled), strict=True):
                    target.copy_(part.detach())
            return resting if weight.needs_finishing else [weight.as_parameter(resting[0])]
        transfer = self._host.send(weight, memory, (), timed=lease.marks is not None)
        self._backend.wait(transfer.finished)
        if lease.marks is not None:
            self._note_arrival(weight, lease.marks, transfer)
        return weight.arrived_in(memory)

    def _note_arrival(self, weight: Weight, marks: Marks, transfer: Transfer) -> None:
        marks.arrived = self._backend.mark(timed=True)
        self.trace.transfers.append((weight.wire.data_bytes, transfer))
