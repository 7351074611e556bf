"""Times the link and a disk."""

import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import IO

import torch

from ..backends import Backend
from ..backends.base import Piece
from ..base.scope import Scope
from ..base.sizes import MIB, format_size
from ..base.system_ram import anonymous_pages
from ..files.file_reads import read_at
from ..ram.locked_pages import LockedPages, Tally

_LINK_BYTES, _COPIES = 64 * MIB, 4
_READERS, _READ_BYTES, _READING_SECONDS = 4, 8 * MIB, 2.0
DISK_BYTES = 256 * MIB


def time_link(backend: Backend, may_lock: bool) -> str:
    pages = anonymous_pages(_LINK_BYTES)
    pages.view(torch.int32).copy_(torch.arange(_LINK_BYTES // 4, dtype=torch.int32, device="cpu"))
    target = torch.zeros_like(pages, device=backend.device)
    backend.synchronize()
    with contextlib.closing(LockedPages(backend, Tally())) as locked:
        is_locked = may_lock and locked.lock_private(pages)
        seconds = []
        for _ in range(_COPIES):
            started = time.perf_counter()
            backend.copy(target, [Piece(0, pages)], (), timed=False).finished.synchronize()
            seconds.append(time.perf_counter() - started)
    if not torch.equal(target.cpu(), pages):
        raise ArithmeticError("other bytes arrived than were sent")
    return f"{_LINK_BYTES / min(seconds) / 1e9:.1f} GB/s from {'locked' if is_locked else 'unlocked'} RAM"


def fill_with_noise(file: IO[bytes], scope: Scope) -> None:
    """Random bytes, since a disk may compress any others."""
    block = os.urandom(_READ_BYTES)
    for _ in range(DISK_BYTES // _READ_BYTES):
        scope.checkpoint()
        file.write(block)
    file.flush()
    os.fsync(file.fileno())


def time_disk(file: IO[bytes]) -> str:
    """Read as the `staged` route reads from disk, for two seconds at most."""
    offsets, started = range(0, os.fstat(file.fileno()).st_size, _READ_BYTES), time.perf_counter()

    def read(first: int) -> int:
        target, nbytes = anonymous_pages(_READ_BYTES).numpy().data, 0
        for offset in offsets[first::_READERS]:
            if time.perf_counter() < started + _READING_SECONDS:
                nbytes += read_at(file.fileno(), offset, target, cached=False)
        return nbytes

    with ThreadPoolExecutor(_READERS, "spillway-read") as readers:
        nbytes = sum(readers.map(read, range(_READERS)))
    return f"{nbytes / (time.perf_counter() - started) / 1e9:.2f} GB/s over {format_size(nbytes)}"
