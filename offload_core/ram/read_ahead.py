"""Reads what later models will need into the system's file cache, on one thread, while the device computes."""

import functools
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ...system.files import open_shared
from ...system.threads import BackgroundThread
from ..base.sizes import MIB
from ..files.file_reads import read_at
from ..weights.source import Source

logger = logging.getLogger(__name__)

_READ_BYTES = 16 * MIB

# Given a buffer to read into, it makes one read each time that it is advanced.
Reading = Callable[[memoryview], Iterator[None]]

_lock = threading.Lock()
_current: BackgroundThread | None = None


def start(readings: Iterable[Reading]) -> None:
    """These take the place of any that are under way. They are iterated on the reader's thread."""
    global _current
    with _lock:
        stop()
        stopped = threading.Event()
        thread = BackgroundThread("spillway-ahead", functools.partial(_read, readings, stopped), stopped.set)
        _current = thread
        thread.start()


def stop() -> None:
    """The running model needs the disk. At most one more read follows."""
    if current := _current:
        current.stop()


def finish() -> None:
    if current := _current:
        current.join()


def of_source(source: Source, when_read: Callable[[Source], object]) -> Reading:
    def reads(buffer: memoryview) -> Iterator[None]:
        for (_, data), span in zip(source.pieces, source.spans, strict=True):
            if span is not None:
                for done in range(0, data.numel(), len(buffer)):
                    nbytes = min(len(buffer), data.numel() - done)
                    span.file_map.read_into(span.offset + done, buffer[:nbytes], nbytes)
                    yield
        when_read(source)

    return reads


def of_file(path: Path, when_read: Callable[[Path], object]) -> Reading:
    def reads(buffer: memoryview) -> Iterator[None]:
        with open_shared(path) as file:
            for offset in range(0, path.stat().st_size, len(buffer)):
                read_at(file.fileno(), offset, buffer, cached=True)
                yield
        when_read(path)

    return reads


def _read(readings: Iterable[Reading], stopped: threading.Event) -> None:
    buffer = None
    try:
        for reading in readings:
            buffer = buffer or memoryview(bytearray(_READ_BYTES))
            if stopped.is_set() or any(stopped.is_set() for _ in reading(buffer)):
                return
    except Exception:  # If a file is at fault, the model that needs it reports the cause.
        logger.debug("Spillway: could not read ahead.", exc_info=True)
