"""Host bytes that the device can copy from without the CPU: in the file's own map, or in a pinned copy."""

import ctypes
import mmap
import sys
import weakref
from collections.abc import Callable, Sequence

import torch

from .backends import Backend
from .backends.base import Piece
from .file_map import FileSpan
from .sizes import align_up

_PAGE = mmap.PAGESIZE


class LockedPieces:
    """Pieces that stay locked until `close` is called or this object is dropped."""

    def __init__(self, backend: Backend) -> None:
        self.pieces: list[Piece] = []
        self._backend = backend
        self._undo: list[Callable[[], None]] = []
        self.close = weakref.finalize(self, _run_all, self._undo)
        self.close.atexit = False

    def add_mapped(self, piece: Piece, span: FileSpan) -> bool:
        """Lock a piece where it lies in its file. False means that the driver refused."""
        start, end = span.offset, span.offset + piece.data.numel()
        low, high = start - start % _PAGE, align_up(end, _PAGE)
        backend, view = self._backend, span.file_map.claim(low, high)
        if view is None:
            return False
        self._undo.append(lambda: view.claimed.discard((low, high)))
        # Fault the pages in here, in parallel with other workers, and not under the driver's lock.
        view.data[low:high:_PAGE].max()
        if not backend.register(view.data.data_ptr() + low, high - low, read_only=True):
            return False
        self._undo.append(lambda: backend.unregister(view.data.data_ptr() + low))
        self.pieces.append(Piece(piece.offset, view.data[start:end]))
        return True

    def add_pinned(self, pieces: Sequence[Piece]) -> bool:
        """Copy neighbouring pieces into one locked buffer. False means that the system or the driver refused."""
        start, end = pieces[0].offset, pieces[-1].offset + pieces[-1].data.numel()
        try:
            buffer = anonymous_pages(end - start)
        except OSError:
            return False
        for offset, data in pieces:
            ctypes.memmove(buffer.data_ptr() + offset - start, data.data_ptr(), data.numel())
        backend = self._backend
        if not backend.register(buffer.data_ptr(), buffer.numel(), read_only=False):
            return False
        self._undo.append(lambda: backend.unregister(buffer.data_ptr()))
        self.pieces.append(Piece(start, buffer[: end - start]))
        return True


def anonymous_pages(nbytes: int) -> torch.Tensor:
    """Whole pages that go back to the system with their tensor. torch's pinned pool rounds up and keeps them."""
    if sys.platform == "linux":
        pages = mmap.mmap(-1, align_up(nbytes, _PAGE), flags=mmap.MAP_PRIVATE)
        pages.madvise(mmap.MADV_HUGEPAGE)
    else:
        pages = mmap.mmap(-1, align_up(nbytes, _PAGE))
    with torch.inference_mode(False):
        return torch.frombuffer(pages, dtype=torch.uint8)


def _run_all(actions: list[Callable[[], None]]) -> None:
    while actions:
        actions.pop()()
