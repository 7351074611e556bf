"""The `direct` and `pinned` routes: locks streamed weights on worker threads, behind the first step."""

import ctypes
import itertools
import logging
import os
import weakref
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import torch

from ..backends import Backend
from ..backends.base import Piece
from ..file_map import FileSpan
from ..sizes import KIB
from ..source import Source
from .locked_pages import PAGE, LockedPages, Tally, anonymous_pages

logger = logging.getLogger(__name__)

# Smaller tensors, such as scales, are pinned together and cross in one copy.
_SMALLEST_DIRECT = 32 * KIB
_WORKERS = min(8, max(2, (os.cpu_count() or 1) // 2))


def locked_size(source: Source) -> int:
    """The most that it takes: each piece may begin and end part of the way through a page."""
    return source.nbytes + 2 * PAGE * len(source.pieces)


class _Locked(NamedTuple):
    pages: LockedPages
    pieces: list[Piece]


class Locks:
    """The workers' half: what the driver has allowed so far. It leads to no model, so a job keeps none alive."""

    def __init__(self, backend: Backend, allow_direct: bool) -> None:
        self.backend = backend
        self.tally = Tally()
        self.allow_direct = allow_direct
        self.allow_pinned = True
        self.direct_works = False
        self._first_refusal = iter([True])  # Of all the workers that are refused together, one gets this.

    def pin(self, locked: LockedPages, pages: torch.Tensor) -> bool:
        return locked.pin(pages) or self._refuse_pins()

    def lock(self, source: Source) -> _Locked | None:
        self.backend.push_range(f"spillway lock {source.name}")
        locked = _Locked(LockedPages(self.backend, self.tally), [])
        try:
            parts = zip(source.pieces, source.spans, strict=True)
            for in_place, group in itertools.groupby(parts, key=self._suits_direct):
                neighbours = list(group)
                for run in ([part] for part in neighbours) if in_place else [neighbours]:
                    piece = (in_place and self._in_file(locked.pages, *run[0])) or self._copied(locked.pages, run)
                    if piece is None:
                        return None
                    locked.pieces.append(piece)
            return locked
        except Exception:
            # The weight stays staged. If the file is at fault, that read reports the cause to the step.
            logger.debug("Spillway: could not lock %s.", source.name, exc_info=True)
            return None
        finally:
            self.backend.pop_range()

    def _suits_direct(self, part: tuple[Piece, FileSpan | None]) -> bool:
        return self.allow_direct and part[1] is not None and part[0].data.numel() >= _SMALLEST_DIRECT

    def _in_file(self, locked: LockedPages, piece: Piece, span: FileSpan | None) -> Piece | None:
        data = None if span is None else locked.lock_in_file(span, piece.data.numel())
        self.direct_works = data is not None
        if data is not None:
            return Piece(piece.offset, data)
        if self.allow_direct:
            self.allow_direct = False
            logger.info("Spillway: the driver will not read the model's file in place, so pinned copies are used.")
        return None

    def _copied(self, locked: LockedPages, parts: Sequence[tuple[Piece, FileSpan | None]]) -> Piece | None:
        if not self.allow_pinned:
            return None
        start, nbytes = parts[0][0].offset, parts[-1][0].offset + parts[-1][0].data.numel() - parts[0][0].offset
        try:
            pages = anonymous_pages(nbytes)
        except OSError:
            self._refuse_pins()
            return None
        for (offset, data), span in parts:
            target = pages[offset - start : offset - start + data.numel()]
            if span is None:
                ctypes.memmove(target.data_ptr(), data.data_ptr(), data.numel())
            else:
                span.file_map.read_into(span.offset, target.numpy().data, data.numel())
        return Piece(start, pages[:nbytes]) if self.pin(locked, pages) else None

    def _refuse_pins(self) -> bool:
        self.allow_pinned = False
        if next(self._first_refusal, False):
            logger.warning("Spillway: no more memory can be pinned, so the remaining weights stream more slowly.")
        return False


class Locker:
    def __init__(self, locks: Locks) -> None:
        self._locks = locks
        self._wanted: Collection[Source] = ()
        self._jobs: dict[Source, Future[_Locked | None]] = {}
        self._ready: dict[Source, list[Piece]] = {}  # Asking a job takes two locks, and every layer asks.
        self._unlocking: list[Future[None]] = []
        self._workers = ThreadPoolExecutor(_WORKERS, thread_name_prefix="spillway-lock")
        weakref.finalize(self, self._workers.shutdown, wait=False, cancel_futures=True)

    def want(self, sources: Collection[Source]) -> None:
        """Say what `start` may lock, in the order of use. All else is unlocked, in the background."""
        self._wanted = sources
        for source in [source for source in self._jobs if source not in sources]:
            job = self._jobs.pop(source)
            self._ready.pop(source, None)
            if not job.cancel():
                self._unlocking.append(self._workers.submit(_unlock, job))

    def start(self, source: Source) -> None:
        if source in self._wanted and source not in self._jobs:
            # Until those pages are unlocked, the budget has no room for these.
            self._unlocking = [job for job in self._unlocking if not job.done()]
            if not self._unlocking:
                # Locking in place is faster than staging, so it runs ahead. Making pinned copies is slower.
                for each in self._wanted if self._locks.direct_works else [source]:
                    if each not in self._jobs:
                        self._jobs[each] = self._workers.submit(self._locks.lock, each)

    def pieces(self, source: Source) -> list[Piece] | None:
        """The source's locked bytes, if they are ready."""
        pieces = self._ready.get(source)
        if pieces is None and source.locked is not None:
            return source.pieces
        if pieces is None and (job := self._jobs.get(source)) and job.done() and (locked := job.result()):
            pieces = self._ready[source] = locked.pieces
        return pieces

    def cancel_waiting(self) -> None:
        self._jobs = {source: job for source, job in self._jobs.items() if not job.cancel()}

    def forget_refusals(self) -> None:
        """Whoever held the pinned memory may have let go of it by the next run."""
        self._jobs = {source: job for source, job in self._jobs.items() if not job.done() or job.result()}
        self._locks.allow_pinned = True

    def finish_locking(self) -> None:
        wait(self._jobs.values())

    def finish_unlocking(self) -> None:
        wait(self._unlocking)
        self._unlocking = []


def _unlock(job: Future[_Locked | None]) -> None:
    locked = job.result()
    if locked is not None:
        locked.pages.close()
        locked.pieces.clear()
