"""A digest of all of a file's bytes. It is made once, and remembered for as long as the file cannot have changed."""

import contextlib
import hashlib
import logging
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from ..base.cache_folder import cache_folder
from ..base.scope import Scope
from ..base.sizes import MIB
from .file_map import FileMap
from .file_versions import FileVersion

logger = logging.getLogger(__name__)

Block = TypeVar("Block")

BLOCK_BYTES = 8 * MIB
_WORKERS = min(16, os.cpu_count() or 1)
_DIGEST_BYTES = hashlib.sha256().digest_size
# File times come from a clock that ticks every few milliseconds, so a second write this soon may leave them alone.
_SETTLING_NS = 50_000_000
_COARSE_TICK_NS = 10_000_000


def digest_of_blocks(blocks: Iterable[Block], read: Callable[[Block], memoryview], scope: Scope) -> bytes:
    """A SHA-256 of the blocks' own, which workers read and hash side by side."""
    whole, workers = hashlib.sha256(), ThreadPoolExecutor(_WORKERS, "spillway-hash")
    try:
        for digest in workers.map(lambda block: hashlib.sha256(read(block)).digest(), blocks):
            scope.checkpoint()
            whole.update(digest)
    finally:
        workers.shutdown(cancel_futures=True)
    return whole.digest()


def file_digest(file_map: FileMap, path: Path, version: FileVersion, scope: Scope) -> bytes:
    note = cache_folder() / "digests" / hashlib.sha256(os.fsencode(path)).hexdigest()[:32]
    heading = repr(tuple(version)).encode()
    with contextlib.suppress(OSError):
        noted = note.read_bytes()
        if noted[:-_DIGEST_BYTES] == heading:
            return noted[-_DIGEST_BYTES:]

    def read(offset: int) -> memoryview:
        block = memoryview(bytearray(min(BLOCK_BYTES, len(file_map) - offset)))
        file_map.read_into(offset, block, len(block))
        return block

    logger.info("Spillway: reading all of %s, to look it up in the cache.", path.name)
    is_telling = _tells_every_later_write(version)
    digest = digest_of_blocks(range(0, len(file_map), BLOCK_BYTES), read, scope)
    file_map.require_unchanged()
    if is_telling:
        with contextlib.suppress(OSError):  # A read-only cache still serves.
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_bytes(heading + digest)
    return digest


def _tells_every_later_write(version: FileVersion) -> bool:
    """Whether no other bytes can have this version from now on. It may wait a moment for that to be so."""
    # FAT, exFAT and the like keep no time of change. They give none, or a coarse one that programs can set.
    if version.changed_ns % _COARSE_TICK_NS == 0:
        return False
    time.sleep(min(_SETTLING_NS, max(0, version.changed_ns + _SETTLING_NS - time.time_ns())) / 1e9)
    return True
