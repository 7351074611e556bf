"""The buffer that streamed weights pass through, and who is using which part of it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..backends import Backend
from ..backends.base import Event, Transfer
from ..ram.host_memory import HostMemory
from ..weights.weight import Weight


@dataclass(eq=False, slots=True)
class Window:
    """The range of the ring that one weight is copied into, and the tensors that view it."""

    offset: int
    end: int
    memory: torch.Tensor
    tensors: Sequence[torch.Tensor]


@dataclass(eq=False, slots=True)
class Slot:
    """A window that is in use, with the copy that fills it."""

    weight: Weight
    window: Window
    transfer: Transfer


class Ring:
    def __init__(self, backend: Backend, host: HostMemory, nbytes: int, page_bytes: int) -> None:
        self.nbytes = nbytes
        self._host = host
        self._memory = backend.reserve(nbytes, page_bytes).commit(0, nbytes)
        self._occupied: list[Slot] = []
        self._last_reads: list[tuple[Window, Event]] = []
        self._windows: dict[Weight, Window] = {}
        self._head = 0

    def is_free(self, offset: int, nbytes: int) -> bool:
        end = offset + nbytes
        for slot in self._occupied:  # The oldest is the likeliest to be in the way. A generator would be slower.
            window = slot.window
            if offset < window.end and window.offset < end:
                return False
        return end <= self.nbytes

    def find_free(self, nbytes: int) -> int | None:
        """Prefer the place after the last one filled: its readers finished longest ago."""
        candidates = (self._head, 0, *(slot.window.end for slot in self._occupied))
        return next((offset for offset in candidates if self.is_free(offset, nbytes)), None)

    def fill(self, weight: Weight, offset: int, timed: bool) -> Slot:
        """Copy a weight into a free place, once the layers that last read there have run."""
        window = self._window(weight, offset)
        overwritten, untouched, end = [], [], window.end
        for read in self._last_reads:
            if read[0].offset < end and offset < read[0].end:
                overwritten.append(read[1])
            else:
                untouched.append(read)
        slot = Slot(weight, window, self._host.send(weight, window.memory, overwritten, timed))
        # The copy stream runs in order, so an event that it has waited for once can be forgotten.
        self._last_reads = untouched
        self._occupied.append(slot)
        self._head = window.end
        return slot

    def retire(self, slot: Slot, last_read: Event) -> None:
        self._occupied.remove(slot)
        self._last_reads.append((slot.window, last_read))

    def discard(self, slot: Slot) -> None:
        """Give up a slot that nobody read."""
        self._occupied.remove(slot)

    def _window(self, weight: Weight, offset: int) -> Window:
        window = self._windows.get(weight)
        if window is None or window.offset != offset:
            end = offset + weight.form.wire.nbytes
            with torch.inference_mode(False):
                memory = self._memory[offset:end]
            window = self._windows[weight] = Window(offset, end, memory, weight.form.arrived_in(memory))
        return window
