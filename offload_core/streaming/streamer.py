"""Keeps the ring filled ahead of compute, across layer and step boundaries."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from ..backends import Backend
from ..planner.ring_layout import ring_offsets
from ..ram.host_memory import HostMemory
from ..weights.weight import Weight
from .ring import Ring, Slot


class Streamer:
    """Follows a schedule that repeats. A weight out of turn is fetched on demand: slower, never wrong.

    A copy is enqueued only after the layers that last read its place were enqueued, so events alone order the
    two streams, and the calling thread never waits for the device.
    """

    def __init__(self, backend: Backend, host: HostMemory) -> None:
        self.timed = False
        self._backend = backend
        self._host = host
        self._ring: Ring | None = None
        self._schedule: Sequence[Weight] = ()
        self._offsets: Sequence[int] = ()
        self._ahead: deque[Slot] = deque()
        self._cursor = 0  # The schedule's next entry to copy; those in `_ahead` come just before it.
        self._on_schedule = False

    @property
    def ring_bytes(self) -> int:
        return self._ring.nbytes if self._ring else 0

    def drop_ring(self) -> None:
        if self._ring is not None:
            self._backend.synchronize()
            self.follow(())
            self._ring = None

    def make_ring(self, nbytes: int, page_bytes: int) -> None:
        if nbytes != self.ring_bytes:
            self.drop_ring()
            self._ring = Ring(self._backend, self._host, nbytes, page_bytes) if nbytes else None

    def follow(self, schedule: Sequence[Weight]) -> None:
        """Take the order in which weights will stream. With none, all are fetched on demand."""
        if schedule != self._schedule:
            self._drop_ahead(len(self._ahead))
            self._schedule = schedule
            self._offsets = ring_offsets([weight.form.wire.nbytes for weight in schedule], self.ring_bytes)
            self._cursor = 0
            self._on_schedule = bool(schedule)

    def fetch(self, weight: Weight) -> Slot | None:
        """Make the compute stream wait for the weight. None means that slots in use leave it no room."""
        is_next = self._ahead and self._ahead[0].weight is weight
        slot = self._ahead.popleft() if is_next else self._skip_to(weight) or self._fetch_out_of_turn(weight)
        if slot is not None:
            self._backend.wait(slot.transfer.finished)
        return slot

    def release(self, slot: Slot) -> None:
        """Call once the slot's last reader is enqueued."""
        if self._ring is not None:
            self._ring.retire(slot, self._backend.record_event())
            self.prefetch()

    def prefetch(self) -> None:
        ring, ahead, schedule = self._ring, self._ahead, self._schedule
        while ring is not None and self._on_schedule and len(ahead) < len(schedule):
            weight, offset = schedule[self._cursor], self._offsets[self._cursor]
            if not (ring.is_free(offset, weight.form.wire.nbytes) and self._host.is_ready(weight)):
                return
            ahead.append(ring.fill(weight, offset, self.timed))
            self._cursor = (self._cursor + 1) % len(schedule)

    def _skip_to(self, weight: Weight) -> Slot | None:
        for skipped, slot in enumerate(self._ahead):
            if slot.weight is weight:
                self._drop_ahead(skipped)
                return self._ahead.popleft()
        return None

    def _fetch_out_of_turn(self, weight: Weight) -> Slot | None:
        if self._ring is None:
            return None
        self._drop_ahead(len(self._ahead))
        position = self._next_turn(weight)
        if position is not None and self._ring.is_free(self._offsets[position], weight.form.wire.nbytes):
            self._cursor = (position + 1) % len(self._schedule)
            self._on_schedule = True
            return self._ring.fill(weight, self._offsets[position], self.timed)
        # More strangers may follow, and each would throw away what was fetched ahead.
        self._on_schedule = False
        offset = self._ring.find_free(weight.form.wire.nbytes)
        return None if offset is None else self._ring.fill(weight, offset, self.timed)

    def _next_turn(self, weight: Weight) -> int | None:
        if weight not in self._schedule:
            return None
        later = self._schedule[self._cursor :]
        return self._cursor + later.index(weight) if weight in later else self._schedule.index(weight)

    def _drop_ahead(self, count: int) -> None:
        if self._ring is not None:
            for _ in range(count):
                self._ring.discard(self._ahead.popleft())


class Streamers(NamedTuple):
    """A model's two rings. Without one of their own, experts would throw away what the schedule has prefetched."""

    scheduled: Streamer
    on_demand: Streamer

    @property
    def ring_bytes(self) -> int:
        return self.scheduled.ring_bytes + self.on_demand.ring_bytes

    def drop_rings(self) -> None:
        self.scheduled.drop_ring()
        self.on_demand.drop_ring()
