"""The `staged` route: reader threads fill a small ring of page-locked buffers ahead of the copy stream."""

import itertools
import os
import weakref
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch

from ...system.native_calls import CallThread
from ..backends.base import Event, Transfer
from ..base.sizes import KIB, MIB
from ..weights.source import Source
from .locker import Locks
from .staging_slot import Chunk, Filling, StagingSlot, cut_into_chunks

SMALLEST_RING = 64 * KIB
# Each chunk costs the compute thread time, so slots are large, but a full ring has two for every reader.
_FEWEST_SLOTS = 16
_SMALLEST_SLOT = 16 * KIB
_LARGEST_SLOT = 8 * MIB
# One thread reads the page cache far more slowly than the link carries. Two cores are left for Python and the driver.
READERS = min(16, max(4, (os.cpu_count() or 1) - 2))


@dataclass(eq=False)
class _Send:
    """One coming send of a source. `reads` are of its first chunks."""

    source: Source
    chunks: Sequence[Chunk]
    reads: deque[Filling] = field(default_factory=deque)
    started: int = 0


class Stager:
    """Only the compute thread calls it, and only that thread enqueues copies, so their order stays the ring's.

    A slot goes to its next reader as soon as its copy is enqueued. It is the reader that waits for that copy.
    The readers take chunks in turn, and run no Python but to allocate a slot or to check a cached file.
    """

    def __init__(self, locks: Locks, nbytes: int, is_locked: Callable[[Source], object]) -> None:
        """`nbytes` is a power of two, and at least `SMALLEST_RING`."""
        self.nbytes = nbytes
        self._backend = locks.backend
        self._is_locked = is_locked
        self._slot_bytes = min(_LARGEST_SLOT, max(_SMALLEST_SLOT, nbytes // _FEWEST_SLOTS))
        self._free = deque(StagingSlot(locks, self._slot_bytes) for _ in range(nbytes // self._slot_bytes))
        # Reading ahead leaves these free: for a weight out of turn, and so that a slot's copy has time to finish.
        self._spare_slots = len(self._free) // 4
        self._chunks: dict[Source, list[Chunk]] = {}
        self._sends: list[_Send] = []
        self._repeating: Collection[Source] = ()
        self._uncached: Collection[Source] = ()
        self._in_order = False
        self._readers: dict[int, CallThread] = {}
        self._turns = itertools.cycle(range(READERS))
        self._close_readers = weakref.finalize(self, _close, self._readers)
        self._close_readers.atexit = False

    def follow(
        self, order: Sequence[Source], repeating: Collection[Source], uncached: Collection[Source], in_order: bool
    ) -> None:
        """Take the coming sends. Unless `in_order`, their order is a guess, and a send passed over may still come."""
        self._repeating, self._uncached, self._in_order = repeating, uncached, in_order
        self._chunks = {source: self._chunks[source] for source in order if source in self._chunks}
        begun = {send.source: send for send in reversed(self._sends) if send.reads}
        sends = [begun.pop(source) if source in begun else self._new_send(source) for source in order]
        for send in set(self._sends).difference(sends):
            self._abandon(send)
        self._sends = sends
        self.read_ahead()

    def is_ready(self, source: Source) -> bool:
        """Whether `send` would not wait for a reader."""
        send = next((send for send in self._sends if send.source is source), None)
        return send is None or (send.started == len(send.chunks) and all(read.is_done() for read in send.reads))

    def send(self, source: Source, target: torch.Tensor, after: Sequence[Event], timed: bool) -> list[Transfer]:
        """Enqueue the copies a few chunks at a time, so a weight may be larger than the ring."""
        send = self._take_send(source)
        transfers: list[Transfer] = []
        try:
            while send.reads or send.started < len(send.chunks):
                self._start_reads(send, leaving=0)
                self.read_ahead()
                batch = list(itertools.islice(send.reads, self._spare_slots))
                for read in reversed(batch):  # The last ends last, so this thread wakes once.
                    read.finish()
                pieces = [piece for read in batch for piece in read.slot.pieces(read.chunk)]
                transfers.append(self._backend.copy(target, pieces, () if transfers else after, timed))
                copied = self._backend.copies_so_far()
                for read in batch:
                    read.slot.last_use = copied
                    self._free.append(send.reads.popleft().slot)
        finally:
            self._abandon(send)
        return transfers

    def read_ahead(self) -> None:
        index = 0
        while index < len(self._sends):
            send = self._sends[index]
            if self._is_locked(send.source):
                self._abandon(self._sends.pop(index))
                continue
            self._start_reads(send, leaving=self._spare_slots)
            if send.started < len(send.chunks):
                return
            index += 1

    def close(self) -> None:
        self.follow((), (), (), in_order=False)
        self._close_readers()
        for slot in self._free:
            slot.close()

    def _new_send(self, source: Source) -> _Send:
        if source not in self._chunks:
            self._chunks[source] = cut_into_chunks(source, self._slot_bytes)
        return _Send(source, self._chunks[source])

    def _take_send(self, source: Source) -> _Send:
        index = next((index for index, send in enumerate(self._sends) if send.source is source), None)
        if index is None:
            return self._new_send(source)
        send = self._sends.pop(index)
        if self._in_order and index:
            skipped, self._sends = self._sends[:index], self._sends[index:]
            for each in skipped:
                self._abandon(each)
            self._sends += skipped
        if source in self._repeating:
            self._sends.append(self._new_send(source))
        return send

    def _start_reads(self, send: _Send, leaving: int) -> None:
        source = send.source
        while send.started < len(send.chunks) and len(self._free) > leaving:
            if (turn := next(self._turns)) not in self._readers:
                self._readers[turn] = CallThread(f"spillway-read_{turn}")
            chunk, cached = send.chunks[send.started], source not in self._uncached
            send.reads.append(Filling(self._free[0], chunk, self._readers[turn], turn, cached))
            self._free.popleft()
            send.started += 1

    def _abandon(self, send: _Send) -> None:
        send.started = 0
        while send.reads:
            (read := send.reads.popleft()).abandon()
            self._free.append(read.slot)


def _close(readers: dict[int, CallThread]) -> None:
    for reader in readers.values():
        reader.close()
    readers.clear()
