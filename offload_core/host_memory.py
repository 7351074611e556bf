"""Chooses each weight's route to the link, and readies it on worker threads ahead of its first use."""

import itertools
import logging
import os
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import psutil
import torch

from .backends import Backend
from .backends.base import Event, Piece, Transfer
from .file_map import FileSpan, locate
from .locked_pages import LockedPieces
from .sizes import AUTO, GIB, KIB, Size
from .weight import Source, Weight

logger = logging.getLogger(__name__)

ROUTE_VARIABLE = "SPILLWAY_HOST_ROUTE"
ROUTES = ("direct", "pinned")
# Smaller tensors, such as scales, are pinned together and cross in one copy.
_SMALLEST_DIRECT = 32 * KIB
_SYSTEM_HEADROOM = 2 * GIB
# Windows refuses to lock more than about half of the RAM.
_WINDOWS_LOCKABLE_SHARE = 0.4

_workers = ThreadPoolExecutor(max_workers=4, thread_name_prefix="spillway-read")


class _Locking(NamedTuple):
    job: Future[LockedPieces | None]
    direct: bool


class _Locker:
    """The workers' half. It holds no weights, so a queued job keeps no model alive."""

    def __init__(self, backend: Backend, allow_direct: bool) -> None:
        self.backend = backend
        self.allow_direct = allow_direct
        self.allow_pinned = True

    def direct_span(self, piece: Piece) -> FileSpan | None:
        return locate(piece.data) if self.allow_direct and piece.data.numel() >= _SMALLEST_DIRECT else None

    def lock(self, source: Source, label: str, streams: bool) -> LockedPieces | None:
        self.backend.push_range(f"spillway read {label}")
        locked = LockedPieces(self.backend)
        try:
            spans = [(piece, self.direct_span(piece)) for piece in source.pieces]
            for span, group in itertools.groupby(spans, key=lambda pair: pair[1]):
                pieces = [piece for piece, _ in group]
                if span is not None and len(pieces) == 1 and self._map(locked, pieces[0], span):
                    continue
                # What crosses only once is quicker to copy as it is than to pin.
                worth_pinning = streams or span is None
                if not (worth_pinning and self._pin(locked, pieces)):
                    locked.close()
                    return None
            return locked
        finally:
            self.backend.pop_range()

    def _map(self, locked: LockedPieces, piece: Piece, span: FileSpan) -> bool:
        if locked.add_mapped(piece, span):
            return True
        if self.allow_direct:
            self.allow_direct = False
            logger.info("Spillway: the driver will not read the model's file in place, so pinned copies are used.")
        return False

    def _pin(self, locked: LockedPieces, pieces: Sequence[Piece]) -> bool:
        if self.allow_pinned and locked.add_pinned(pieces):
            return True
        if self.allow_pinned:
            self.allow_pinned = False
            logger.warning("Spillway: no more memory can be pinned, so the remaining weights stream more slowly.")
        return False


class HostMemory:
    """Only the thread that holds the arbiter's lock calls this; workers see nothing but their own job."""

    def __init__(self, backend: Backend) -> None:
        route = os.environ.get(ROUTE_VARIABLE, "").strip().lower() or ROUTES[0]
        if route not in ROUTES:
            raise ValueError(f"{ROUTE_VARIABLE}: {route!r} is not one of {', '.join(ROUTES)}.")
        self.ram: Size = AUTO
        self.locked_bytes = 0
        self._locker = _Locker(backend, allow_direct=route == "direct")
        self._locking: dict[Source, _Locking] = {}
        self._streaming: set[Source] = set()
        self._being_unlocked: dict[Source, Future[None]] = {}

    def prepare(self, weights: Sequence[Weight], streamed: set[Weight]) -> None:
        """Start locking the weights that will cross the link, in the order given, as far as the RAM budget goes."""
        self._streaming = {source for weight in streamed for source in weight.sources}
        sources = [(source, weight.name) for weight in weights for source in weight.sources]
        wanted, room = set(), self._limit()
        for source, _ in sorted(sources, key=lambda pair: pair[0] not in self._streaming):
            if source.nbytes <= room and (source in self._streaming or self._is_direct(source)):
                wanted.add(source)
                room -= source.nbytes
        # Unlocking stalls the driver, so what is no longer needed waits for the run's end if there is room.
        surplus = [source for source in self._locking if source not in wanted]
        if sum(source.nbytes for source in surplus) > room:
            self._unlock(surplus)
            self._finish_closing()
        # Pages that are still being unlocked cannot be locked again.
        wait([job for source, job in self._being_unlocked.items() if source in wanted])
        if self._locker.allow_pinned:
            self._unlock([source for source in self._streaming if self._was_refused(source)])
        for source, label in sources:
            if source in wanted and source not in self._locking:
                job = _workers.submit(self._locker.lock, source, label, source in self._streaming)
                self._locking[source] = _Locking(job, self._is_direct(source))
                self.locked_bytes += source.nbytes

    def is_ready(self, weight: Weight) -> bool:
        """Whether no worker is still busy with the weight."""
        return all(self._locking[source].job.done() for source in weight.sources if source in self._locking)

    def send(self, weight: Weight, target: torch.Tensor, after: Sequence[Event], timed: bool) -> Transfer:
        """Enqueue the copy of a weight's wire into device memory."""
        pieces, backend = self._pieces(weight), self._locker.backend
        backend.push_range(f"spillway copy {weight.name}")
        try:
            return backend.copy(target, pieces, after, timed)
        finally:
            backend.pop_range()

    def trim(self) -> None:
        """Unlock, in the background, all that does not stream."""
        self._unlock([source for source in self._locking if source not in self._streaming])

    def release(self) -> None:
        self._streaming = set()
        self.trim()
        self._finish_closing()

    def _pieces(self, weight: Weight) -> list[Piece]:
        """The weight's bytes, locked where they are ready. A span of the file is worth waiting for; a copy is not."""
        pieces = []
        for source in weight.sources:
            locking, locked = self._locking.get(source), None
            if locking is not None and (locking.direct or locking.job.done()):
                job = locking.job
                if job.cancel():
                    job = Future()
                    job.set_result(self._locker.lock(source, weight.name, source in self._streaming))
                    self._locking[source] = _Locking(job, direct=True)
                locked = job.result()
            pieces += (locked or source).pieces
        return pieces

    def _unlock(self, sources: Iterable[Source]) -> None:
        self._being_unlocked = {source: job for source, job in self._being_unlocked.items() if not job.done()}
        for source in sources:
            job = self._locking.pop(source).job
            self.locked_bytes -= source.nbytes
            if not job.cancel():
                self._being_unlocked[source] = _workers.submit(_close, job)

    def _finish_closing(self) -> None:
        wait(self._being_unlocked.values())
        self._being_unlocked.clear()

    def _was_refused(self, source: Source) -> bool:
        locking = self._locking.get(source)
        return locking is not None and locking.job.done() and locking.job.result() is None

    def _is_direct(self, source: Source) -> bool:
        return any(self._locker.direct_span(piece) for piece in source.pieces)

    def _limit(self) -> int:
        ram = psutil.virtual_memory()
        limit = self.ram.resolve(ram.total)
        if limit is None:
            locked = sum(source.nbytes for source, locking in self._locking.items() if locking.job.done())
            limit = min(ram.total, ram.available + locked) - _SYSTEM_HEADROOM
        return min(limit, int(ram.total * _WINDOWS_LOCKABLE_SHARE)) if sys.platform == "win32" else limit


def _close(job: Future[LockedPieces | None]) -> None:
    locked = job.result()
    if locked is not None:
        locked.close()
