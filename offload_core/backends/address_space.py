"""Ranges of device addresses that cost memory only where they are committed."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Protocol

import torch

from ..base.sizes import ALIGNMENT, align_up
from .paged_bytes import PagedBytes

logger = logging.getLogger(__name__)

# Mapping costs time per page and rounding costs memory per page; this many keeps both small.
_PAGES_WANTED = 128


class AddressSpace(Protocol):
    @property
    def committed_bytes(self) -> int: ...

    def cost(self, offset: int, nbytes: int) -> int:
        """The memory that committing this range would add."""

    def commit(self, offset: int, nbytes: int) -> torch.Tensor:
        """Back the range with memory and return it as bytes. Raises torch.OutOfMemoryError."""

    def decommit(self, offset: int, nbytes: int) -> None:
        """Give back a committed range. Nothing enqueued may still use it."""


class Reservation(Protocol):
    """Addresses reserved from an operating system or driver. They are freed with their last tensor."""

    def map(self, offset: int, nbytes: int) -> None: ...

    def unmap(self, offset: int, nbytes: int) -> None: ...

    def view(self, offset: int, nbytes: int) -> torch.Tensor: ...


class PagedSpace:
    """Counts the users of each page, since neighbouring ranges share the page between them."""

    def __init__(self, reservation: Reservation, page_bytes: int, paged: PagedBytes) -> None:
        self.page_bytes = page_bytes
        self._reservation = reservation
        self._users: Counter[int] = Counter()
        self._note_committed = paged.account_for(reservation)

    @property
    def committed_bytes(self) -> int:
        return len(self._users) * self.page_bytes

    def cost(self, offset: int, nbytes: int) -> int:
        return self.page_bytes * sum(page not in self._users for page in self._pages(offset, nbytes))

    def commit(self, offset: int, nbytes: int) -> torch.Tensor:
        taken = []
        try:
            for page in self._pages(offset, nbytes):
                if page not in self._users:
                    self._reservation.map(page, self.page_bytes)
                self._users[page] += 1
                taken.append(page)
            with torch.inference_mode(False):
                return self._reservation.view(offset, nbytes)
        except BaseException:
            for page in taken:
                self._leave(page)
            raise
        finally:
            self._note_committed(self.committed_bytes)

    def decommit(self, offset: int, nbytes: int) -> None:
        for page in self._pages(offset, nbytes):
            self._leave(page)
        self._note_committed(self.committed_bytes)

    def _leave(self, page: int) -> None:
        self._users[page] -= 1
        if not self._users[page]:
            del self._users[page]
            self._reservation.unmap(page, self.page_bytes)

    def _pages(self, offset: int, nbytes: int) -> range:
        return range(offset - offset % self.page_bytes, offset + nbytes, self.page_bytes)


class PlainSpace:
    """One torch buffer for each committed range, where a device has no virtual memory calls."""

    def __init__(self, device: torch.device, on_allocated: Callable[[torch.Tensor], None] | None = None) -> None:
        self.committed_bytes = 0
        self._device = device
        self._on_allocated = on_allocated

    def cost(self, offset: int, nbytes: int) -> int:
        return align_up(nbytes, ALIGNMENT)

    def commit(self, offset: int, nbytes: int) -> torch.Tensor:
        with torch.inference_mode(False):
            buffer = aligned_bytes(nbytes, self._device)
        if self._on_allocated is not None:
            self._on_allocated(buffer)
        self.committed_bytes += self.cost(offset, nbytes)
        return buffer

    def decommit(self, offset: int, nbytes: int) -> None:
        self.committed_bytes -= self.cost(offset, nbytes)


def aligned_bytes(nbytes: int, device: torch.device) -> torch.Tensor:
    if device.type != "cpu":
        return torch.empty(nbytes, dtype=torch.uint8, device=device)
    # torch aligns host memory to 64 bytes only.
    padded = torch.empty(nbytes + ALIGNMENT, dtype=torch.uint8, device=device)
    return padded.narrow(0, -padded.data_ptr() % ALIGNMENT, nbytes)


def page_size(nbytes: int, smallest: int, largest: int) -> int:
    return max(smallest, min(largest, 1 << max(0, (nbytes // _PAGES_WANTED).bit_length() - 1)))


def paged_or_plain(
    reserve: Callable[[int], Reservation], nbytes: int, page_bytes: int, paged: PagedBytes, plain: AddressSpace
) -> AddressSpace:
    try:
        return PagedSpace(reserve(align_up(max(nbytes, 1), page_bytes)), page_bytes, paged)
    except OSError as error:
        logger.warning("Spillway: could not reserve addresses (%s), so weights use plain buffers.", error)
        return plain
