"""The `direct` and `pinned` routes: worker threads page-lock the streamed weights while the first step runs."""

import contextlib
import ctypes
import itertools
import logging
import os
import weakref
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import torch

from ..backends import Backend
from ..backends.base import Piece
from ..base.errors import CheckpointError
from ..base.sizes import KIB
from ..base.system_ram import anonymous_pages
from ..files.file_map import FileSpan
from ..weights.source import Source
from .locked_pages import PAGE, LockedPages, Tally

logger = logging.getLogger(__name__)

# Smaller tensors, such as scales, are locked together and cross in one copy.
_SMALLEST_DIRECT = 32 * KIB
_WORKERS = min(8, max(2, (os.cpu_count() or 1) // 2))


def locked_size(source: Source) -> int:
    """The most RAM that locking it takes: each piece may begin and end part of the way through a page."""
    return source.nbytes + 2 * PAGE * len(source.pieces)


class _Locked(NamedTuple):
    pages: LockedPages
    pieces: list[Piece]
    stands_in: bool  # Whether it holds a private copy only because `direct` was refused.


class Locks:
    """Locks sources on worker threads, and remembers what the driver refused. It keeps no model alive."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.tally = Tally()
        self.may_lock = True  # False if the user has forbidden it.
        self.allow_direct = True
        self.allow_copies = True
        self.refused_span: FileSpan | None = None  # Where `direct` was refused, until it is accepted again.
        self.direct_works = False
        self._first_refusal = iter([True])  # Of all the workers that are refused together, one gets this.
        self._first_direct_refusal = iter([True])

    def lock_private(self, locked: LockedPages, pages: torch.Tensor) -> bool:
        return self.may_lock and (locked.lock_private(pages) or self._note_refusal())

    def accepts_direct_again(self) -> bool:
        """Ask the driver for one page of what it refused."""
        span, probe = self.refused_span, LockedPages(self.backend, self.tally)
        with contextlib.suppress(OSError, CheckpointError):
            if span is not None and probe.lock_in_file(span, 1) is not None:
                self.refused_span = None
        probe.close()
        return self.refused_span is None

    def lock(self, source: Source) -> _Locked | None:
        self.backend.push_range(f"spillway lock {source.name}")
        pages, pieces, stands_in = LockedPages(self.backend, self.tally), [], False
        try:
            parts = zip(source.pieces, source.spans, strict=True)
            for suits_direct, group in itertools.groupby(parts, key=self._suits_direct):
                neighbours, in_place = list(group), suits_direct and self.refused_span is None
                for run in ([part] for part in neighbours) if in_place else [neighbours]:
                    piece = self._in_file(pages, *run[0]) if in_place else None
                    if piece is None:
                        stands_in |= suits_direct and self.refused_span is not None
                        piece = self._copied(pages, run)
                    if piece is None:
                        return None
                    pieces.append(piece)
            return _Locked(pages, pieces, stands_in)
        except Exception:
            # The weight stays staged. If the file is at fault, that read reports the cause to the step.
            logger.debug("Spillway: could not lock %s.", source.name, exc_info=True)
            return None
        finally:
            self.backend.pop_range()

    def _suits_direct(self, part: tuple[Piece, FileSpan | None]) -> bool:
        return self.allow_direct and part[1] is not None and part[0].data.numel() >= _SMALLEST_DIRECT

    def _in_file(self, locked: LockedPages, piece: Piece, span: FileSpan | None) -> Piece | None:
        try:
            data = None if span is None else locked.lock_in_file(span, piece.data.numel())
        except OSError:
            self.direct_works, self.refused_span = False, span
            if next(self._first_direct_refusal, False):
                logger.info(
                    "Spillway: the driver will not read the model's file in place, so it takes the pinned route."
                )
            return None
        self.direct_works = self.refused_span is None
        return None if data is None else Piece(piece.offset, data)

    def _copied(self, locked: LockedPages, parts: Sequence[tuple[Piece, FileSpan | None]]) -> Piece | None:
        if not self.allow_copies:
            return None
        start, nbytes = parts[0][0].offset, parts[-1][0].offset + parts[-1][0].data.numel() - parts[0][0].offset
        try:
            pages = anonymous_pages(nbytes)
        except OSError:
            self._note_refusal()
            return None
        for (offset, data), span in parts:
            target = pages[offset - start : offset - start + data.numel()]
            if span is None:
                ctypes.memmove(target.data_ptr(), data.data_ptr(), data.numel())
            else:
                span.file_map.read_into(span.offset, target.numpy().data, data.numel())
        return Piece(start, pages[:nbytes]) if self.lock_private(locked, pages) else None

    def _note_refusal(self) -> bool:
        self.allow_copies = False
        if next(self._first_refusal, False):
            logger.warning("Spillway: no more RAM can be locked, so the remaining weights stream more slowly.")
        return False


class Locker:
    """Starts and cancels the jobs that lock and unlock sources."""

    def __init__(self, locks: Locks) -> None:
        self._locks = locks
        self._wanted: Collection[Source] = ()
        self._jobs: dict[Source, Future[_Locked | None]] = {}
        self._ready: dict[Source, list[Piece]] = {}  # Asking a job takes two locks, and every layer asks.
        self._unlocking: list[Future[None]] = []
        self._calls_waited, self._calls_to_wait = 0, 1
        self._workers = ThreadPoolExecutor(_WORKERS, thread_name_prefix="spillway-lock")
        weakref.finalize(self, self._workers.shutdown, wait=False, cancel_futures=True)

    def want(self, sources: Collection[Source]) -> None:
        """Say what `start` may lock, in the order of use. All else is unlocked, in the background."""
        self._wanted = sources
        self._drop([source for source in self._jobs if source not in sources])

    def retry_direct(self) -> bool:
        """Call between steps. Returns whether the driver has relented; the copies that stood in are then dropped."""
        if self._locks.refused_span is None:
            return False
        self._calls_waited += 1
        if self._calls_waited < self._calls_to_wait or not self._locks.accepts_direct_again():
            return False
        # A driver that takes one page and then refuses the weights again would have them copied again and again.
        self._calls_waited, self._calls_to_wait = 0, 8 * self._calls_to_wait
        results = {source: job.result() for source, job in self._jobs.items() if job.done()}
        self._drop([source for source, locked in results.items() if locked is None or locked.stands_in])
        self.finish_unlocking()
        return True

    def start(self, source: Source) -> None:
        if source in self._wanted and source not in self._jobs:
            # Until those pages are unlocked, the budget has no room for these.
            self._unlocking = [job for job in self._unlocking if not job.done()]
            if not self._unlocking:
                # Locking in place is faster than staging, so it runs ahead. Making locked copies is slower.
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

    def route_of(self, source: Source) -> str:
        if self.pieces(source) is None:
            return "staged"
        locked = self._jobs[source].result() if source in self._jobs else None
        return "direct" if locked is not None and locked.pages.has_file_pages else "pinned"

    def cancel_waiting(self) -> None:
        self._jobs = {source: job for source, job in self._jobs.items() if not job.cancel()}

    def forget_refusals(self) -> None:
        """Try again at the next run, by when others may have unlocked their memory."""
        self._jobs = {source: job for source, job in self._jobs.items() if not job.done() or job.result()}
        self._locks.allow_copies = True

    def finish_locking(self) -> None:
        wait(self._jobs.values())

    def after_unlocking(self, action: Callable[[], None]) -> None:
        """Run it on a worker, once what is being unlocked now has been. `finish_unlocking` waits for it too."""
        earlier = [*self._unlocking]

        def run() -> None:
            wait(earlier)
            action()

        self._unlocking.append(self._workers.submit(run))

    def finish_unlocking(self) -> None:
        wait(self._unlocking)
        self._unlocking = []

    def _drop(self, sources: Sequence[Source]) -> None:
        for source in sources:
            job = self._jobs.pop(source)
            self._ready.pop(source, None)
            if not job.cancel():
                self._unlocking.append(self._workers.submit(_unlock, job))


def _unlock(job: Future[_Locked | None]) -> None:
    locked = job.result()
    if locked is not None:
        locked.pages.close()
        locked.pieces.clear()
