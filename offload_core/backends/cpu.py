"""The CPU as a device: paged memory, the calling thread as compute stream, and a worker as copy stream."""

import ctypes
import mmap
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch.utils.dlpack import from_dlpack

from ...system.native_calls import Gate
from ..base.sizes import MIB
from .address_space import AddressSpace, page_size, paged_or_plain
from .base import Backend, Event, Piece, Transfer, Wait
from .host_pages import HostReservation

_LARGEST_PAGE = 2 * MIB


class CopyEvent:
    def __init__(self, reached: Future[float]) -> None:
        self._reached = reached

    def query(self) -> bool:
        return self._reached.done()

    def synchronize(self) -> None:
        self._reached.result()

    def elapsed_time(self, end_event: "CopyEvent", /) -> float:
        return (end_event._reached.result() - self._reached.result()) * 1000


class CpuBackend(Backend):
    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self.copy_stream = ThreadPoolExecutor(max_workers=1, thread_name_prefix="spillway-copy")

    def page_bytes(self, nbytes: int) -> int:
        return page_size(nbytes, mmap.PAGESIZE, _LARGEST_PAGE)

    def reserve(self, nbytes: int, page_bytes: int) -> AddressSpace:
        return paged_or_plain(HostReservation, nbytes, page_bytes, self.paged, super().reserve(nbytes, page_bytes))

    def view_of_host(self, pages: torch.Tensor) -> torch.Tensor:
        return from_dlpack(pages)  # A storage of its own, as on a GPU.

    def copy(self, target: torch.Tensor, pieces: Sequence[Piece], after: Sequence[Event], timed: bool) -> Transfer:
        # Compute runs on the caller's thread, so the events in `after` have already passed.
        started = self._record() if timed else None
        return Transfer(started, CopyEvent(self.copy_stream.submit(_move, target, pieces)))

    def copies_so_far(self) -> Wait:
        gate = Gate()
        calls = gate.calls
        self.copy_stream.submit(gate.open)
        return Wait(gate, calls)

    def synchronize(self) -> None:
        self._record().synchronize()

    def _record(self) -> CopyEvent:
        return CopyEvent(self.copy_stream.submit(time.perf_counter))


def _move(target: torch.Tensor, pieces: Sequence[Piece]) -> float:
    # One core and no GIL, so that copies leave torch's threads to compute.
    for offset, data in pieces:
        ctypes.memmove(target.data_ptr() + offset, data.data_ptr(), data.numel())
    return time.perf_counter()
