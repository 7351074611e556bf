"""One pinned buffer of the `staged` route, and how a weight is cut to pass through such buffers."""

import ctypes
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ..backends.base import Piece
from ..file_map import FileSpan
from ..file_reads import SECTOR
from ..sizes import align_up
from ..weight import Source
from .locked_pages import LockedPages, anonymous_pages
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
    """Its memory is made by its first reader, so that readers pin the ring in parallel and only if it is used."""

    def __init__(self, locks: Locks, nbytes: int) -> None:
        self.last_use: Callable[[], object] = lambda: None  # Returns once the slot's last reader or copy has ended.
        self._locks = locks
        self._nbytes = nbytes
        self._locked = LockedPages(locks.backend, locks.tally)
        self._pages: torch.Tensor | None = None

    def fill(self, chunk: Chunk, cached: bool, label: str, last_use: Callable[[], object]) -> list[Piece]:
        """Runs on a reader thread."""
        last_use()
        self._locks.backend.push_range(f"spillway read {label}")
        try:
            if self._pages is None:
                try:
                    self._pages = anonymous_pages(self._nbytes)
                except OSError:  # The system has no memory to give, so the bytes cross from where they lie.
                    return [cut.piece for cut in chunk]
                self._pages[::SECTOR].zero_()  # Fault the pages in here, and not under the driver's lock.
                self._locks.pin(self._locked, self._pages)  # If refused, it still serves, by slower copies.
            return [_read(cut, self._pages, cached) for cut in chunk]
        finally:
            self._locks.backend.pop_range()

    def close(self) -> None:
        self.last_use()
        self._locked.close()
        self._pages = None


def _read(cut: Cut, pages: torch.Tensor, cached: bool) -> Piece:
    (offset, data), span, position = cut
    end = position + data.numel()
    if span is None:
        ctypes.memmove(pages.data_ptr() + position, data.data_ptr(), data.numel())
    else:
        lead = position % SECTOR
        sectors = pages.numpy().data[position - lead : align_up(end, SECTOR)]
        span.file_map.read_into(span.offset - lead, sectors, lead + data.numel(), cached)
    return Piece(offset, pages[position:end])
