"""What the machine can do without the engine, and what a process holds of its RAM."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from spillway.offload_core.base.sizes import GIB, MIB
from spillway.offload_core.base.system_ram import anonymous_pages
from spillway.offload_core.files.file_reads import read_at

_BLOCK = 8 * MIB
_BUFFERS = 32


def read_bytes_per_second(path: Path, cached: bool) -> float:
    """The best rate, over several counts of threads, at which a file is read into a ring like the staging ring."""
    blocks = max(1, min(path.stat().st_size, (8 if cached else 3) * GIB) // _BLOCK)
    buffers = [anonymous_pages(_BLOCK).zero_().numpy().data for _ in range(_BUFFERS)]
    rates = []
    with path.open("rb") as file:

        def read(index: int) -> int:
            return read_at(file.fileno(), index * _BLOCK, buffers[index % _BUFFERS], cached)

        for threads in (8, 16, os.cpu_count()) if cached else (4, 16):
            with ThreadPoolExecutor(threads) as readers:
                started = time.perf_counter()
                nbytes = sum(readers.map(read, range(blocks)))
                rates.append(nbytes / (time.perf_counter() - started))
    return max(rates)


def resident_ram() -> int:
    return psutil.Process().memory_info().rss


class PeakGrowth:
    """How far a reading rises while the `with` block runs."""

    def __init__(self, reading: Callable[[], int]) -> None:
        self.nbytes = 0
        self._reading = reading
        self.start = reading()
        self._ended = threading.Event()
        self._sampler = threading.Thread(target=self._sample)

    def __enter__(self) -> "PeakGrowth":
        self._sampler.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._ended.set()
        self._sampler.join()

    def _sample(self) -> None:
        ended = False
        while not ended:
            ended = self._ended.wait(0.01)
            self.nbytes = max(self.nbytes, self._reading() - self.start)
