"""One page-locked buffer of the `staged` route, and how a weight is cut to pass through such buffers."""

import ctypes
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ..backends.base import Piece
from ..base.sizes import align_up
from ..base.system_ram import anonymous_pages
from ..files.file_map import FileSpan
from ..files.file_reads import SECTOR
from ..weights.source import Source
from .locked_pages import LockedPages
from .locker import Locks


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


class StagingSlot:
    """Its first reader allocates it, so that the ring is locked in parallel, and only if it is used."""

    def __init__(self, locks: Locks, nbytes: int) -> None:
        self.last_use: Callable[[], object] = lambda: None  # Returns once the slot's last reader or copy has ended.
        self._locks = locks
        self._nbytes = nbytes
        self._locked = LockedPages(locks.backend, locks.tally)
        self._pages: torch.Tensor | None = None
        self._view = memoryview(b"")

    def fill(self, chunk: Chunk, cached: bool, label: str, last_use: Callable[[], object]) -> None:
        """Runs on a reader thread. It calls no torch op, since each would trade the GIL with the compute thread."""
        last_use()
        self._locks.backend.push_range(f"spillway read {label}")
        try:
            pages = self._allocate() if self._pages is None else self._pages
            for cut in chunk:
                if pages is not None:
                    self._read(cut, pages.data_ptr(), cached)
                elif cut.span is not None:
                    cut.span.file_map.require_sound(cut.span.offset, cut.piece.data.numel())
        finally:
            self._locks.backend.pop_range()

    def pieces(self, chunk: Chunk) -> list[Piece]:
        """Where a filled chunk is. If the system had no memory for this slot, that is where it always was."""
        if self._pages is None:
            return [cut.piece for cut in chunk]
        return [Piece(offset, self._pages[position : position + data.numel()]) for (offset, data), _, position in chunk]

    def close(self) -> None:
        self.last_use()
        self._locked.close()
        self._pages, self._view = None, memoryview(b"")

    def _allocate(self) -> torch.Tensor | None:
        try:
            pages = anonymous_pages(self._nbytes)
        except OSError:
            return None
        pages[::SECTOR].zero_()  # Fault the pages in here, and not under the driver's lock.
        self._locks.lock_private(self._locked, pages)  # If refused, it still serves, by slower copies.
        self._pages, self._view = pages, pages.numpy().data
        return pages

    def _read(self, cut: Cut, address: int, cached: bool) -> None:
        (_, data), span, position = cut
        if span is None:
            ctypes.memmove(address + position, data.data_ptr(), data.numel())
        else:
            lead = position % SECTOR
            sectors = self._view[position - lead : align_up(position + data.numel(), SECTOR)]
            span.file_map.read_into(span.offset - lead, sectors, lead + data.numel(), cached)
