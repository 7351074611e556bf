"""Reserved host addresses whose pages are committed and returned, as a GPU's are."""

import ctypes
import weakref

import torch

from ...system import pages


class HostReservation:
    def __init__(self, nbytes: int) -> None:
        self._address = pages.reserve(nbytes)
        weakref.finalize(self, pages.release, self._address, nbytes).atexit = False

    def map(self, offset: int, nbytes: int) -> None:
        if not pages.commit(self._address + offset, nbytes):
            raise torch.OutOfMemoryError("The system is out of memory for weights.")

    def unmap(self, offset: int, nbytes: int) -> None:
        pages.decommit(self._address + offset, nbytes)

    def view(self, offset: int, nbytes: int) -> torch.Tensor:
        window = (ctypes.c_uint8 * nbytes).from_address(self._address + offset)
        window.__dict__["reservation"] = self
        return torch.frombuffer(window, dtype=torch.uint8)
