"""One page-locked buffer of the `staged` route, and how a weight is cut to pass through such buffers."""

import ctypes
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ...system.native_calls import Call, CallThread, PythonCall, address_of
from ..backends.base import Piece, Wait
from ..base.sizes import align_up
from ..base.system_ram import anonymous_pages
from ..files.file_map import FileSpan
from ..files.file_reads import SECTOR, NativeRead
from ..weights.source import Source
from .locked_pages import LockedPages
from .locker import Locks

_COPY = address_of(ctypes.memmove)


class Cut(NamedTuple):
    """Part of a piece, and its `position` in a slot. That lies as far into a sector as its bytes do in their file."""

    piece: Piece
    span: FileSpan | None
    position: int


Chunk = Sequence[Cut]


def cut_into_chunks(source: Source, slot_bytes: int) -> list[Chunk]:
    chunks: list[list[Cut]] = []
    used = slot_bytes
    for (offset, data), span in zip(source.pieces, source.spans, strict=True):
        done = 0
        while done < data.numel():
            if used == slot_bytes:
                chunks.append([])
                used = 0
            rest = span and FileSpan(span.file_map, span.offset + done)
            position = used + (rest.offset % SECTOR if rest else 0)
            nbytes = min(data.numel() - done, slot_bytes - position)
            chunks[-1].append(Cut(Piece(offset + done, data[done : done + nbytes]), rest, position))
            used = align_up(position + nbytes, SECTOR)
            done += nbytes
    return list(chunks)


class Filling:
    """A chunk on its way into a slot."""

    def __init__(self, slot: "StagingSlot", chunk: Chunk, reader: CallThread, number: int, cached: bool) -> None:
        self.slot, self.chunk = slot, chunk
        self._fill = functools.partial(slot.fill, chunk, cached)
        native = slot.native_reads(chunk, number, cached)
        self._in_python = PythonCall(self._fill) if native is None else None
        self._reads, self._first = native or [], len(slot.last_use.calls)
        own = [self._in_python.call] if self._in_python else [read.call for read, _ in self._reads]
        self._calls = reader.submit([*slot.last_use.calls, *own])
        self.is_done = self._calls.finished.is_open

    def finish(self) -> None:
        """Whatever has failed is read again here, which either succeeds or names the cause."""
        self._calls.finished()
        results = (
            read.count(self._calls.result(index)) < needed
            for index, (read, needed) in enumerate(self._reads, self._first)
        )
        if any(results) or (self._in_python and self._in_python.error):
            self._fill()

    def abandon(self) -> None:
        self.slot.last_use = Wait(self._calls.finished, self._calls.finished.calls)


class StagingSlot:
    """Its first reader allocates it, so that the ring is locked in parallel, and only if it is used."""

    def __init__(self, locks: Locks, nbytes: int) -> None:
        self.last_use = Wait(lambda: None, ())  # For the slot's last reader or copy.
        self._locks = locks
        self._nbytes = nbytes
        self._locked = LockedPages(locks.backend, locks.tally)
        self._pages: torch.Tensor | None = None
        self._view = memoryview(b"")

    def native_reads(self, chunk: Chunk, reader: int, cached: bool) -> list[tuple[NativeRead, int]] | None:
        """Each with the bytes that it must read. None if the chunk needs `fill`: to allocate, or to check it."""
        if (pages := self._pages) is None:
            return None
        reads = []
        for (_, data), span, position in chunk:
            address, nbytes = pages.data_ptr() + position, data.numel()
            if span is None:
                reads.append(
                    (NativeRead(Call(_COPY, (address, data.data_ptr(), nbytes), (pages, data)), lambda _: 0), 0)
                )
                continue
            if not span.file_map.is_sound(span.offset, nbytes):
                return None
            lead, file_map = position % SECTOR, span.file_map
            place = span.offset - lead, address - lead, align_up(lead + nbytes, SECTOR)
            reads.append((file_map.native_reads(reader, *place, cached, (pages, file_map)), lead + nbytes))
        return reads

    def fill(self, chunk: Chunk, cached: bool) -> None:
        """It calls no torch op once the slot is allocated, since each would trade the GIL with the compute thread."""
        pages = self._allocate() if self._pages is None else self._pages
        for cut in chunk:
            if pages is not None:
                self._read(cut, pages.data_ptr(), cached)
            elif cut.span is not None:
                cut.span.file_map.require_sound(cut.span.offset, cut.piece.data.numel())

    def pieces(self, chunk: Chunk) -> list[Piece]:
        """Where a filled chunk is. If the system had no memory for this slot, that is where it always was."""
        if self._pages is None:
            return [cut.piece for cut in chunk]
        return [Piece(offset, self._pages[position : position + data.numel()]) for (offset, data), _, position in chunk]

    def close(self) -> None:
        self.last_use.sleep()
        self._locked.close()
        self._pages, self._view = None, memoryview(b"")

    def _allocate(self) -> torch.Tensor | None:
        try:
            pages = anonymous_pages(self._nbytes)
        except OSError:
            return None
        pages[::SECTOR].zero_()  # Fault the pages in here, and not under the driver's lock.
        self._locks.lock_private(self._locked, pages)  # If refused, it still serves, by slower copies.
        self._view, self._pages = pages.numpy().data, pages
        return pages

    def _read(self, cut: Cut, address: int, cached: bool) -> None:
        (_, data), span, position = cut
        if span is None:
            ctypes.memmove(address + position, data.data_ptr(), data.numel())
        else:
            lead = position % SECTOR
            sectors = self._view[position - lead : align_up(position + data.numel(), SECTOR)]
            span.file_map.read_into(span.offset - lead, sectors, lead + data.numel(), cached)
