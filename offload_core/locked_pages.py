"""Host bytes that the device can copy from without the CPU: in the file's own map, or in a pinned copy."""

import ctypes
import itertools
import mmap
import sys
import threading
import weakref
from collections.abc import Callable, Sequence

import torch

from .backends import Backend
from .backends.base import Piece
from .file_map import FileMap, FileSpan
from .sizes import align_up

_PAGE = mmap.PAGESIZE


class _Chunk:
    """Whole pages of a file, registered with the driver for as long as anyone uses them."""

    def __init__(self, backend: Backend, file_map: FileMap, start: int, end: int) -> None:
        self._backend = backend
        self._file_map = file_map
        self._pages = file_map.link_view[start:end]
        self._nbytes = end - start
        self._users = 0
        self._lock = threading.RLock()

    def acquire(self) -> bool:
        with self._lock:
            if not self._users:
                # Fault the pages in here, in parallel with other workers, and not under the driver's lock.
                self._pages[::_PAGE].max()
                if not self._backend.register(self._pages.data_ptr(), self._nbytes, read_only=True):
                    return False
            self._users += 1
            return True

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._backend.unregister(self._pages.data_ptr())


_chunks: weakref.WeakValueDictionary[tuple[Backend, int, int], _Chunk] = weakref.WeakValueDictionary()
_chunks_lock = threading.Lock()


def _chunk(backend: Backend, file_map: FileMap, start: int, end: int) -> _Chunk:
    with _chunks_lock:
        return _chunks.setdefault((backend, file_map.address + start, end), _Chunk(backend, file_map, start, end))


def chunk_edges(start: int, end: int) -> list[int]:
    """Page boundaries that cut a range into its own pages and the pages that it may share with neighbours.

    The driver refuses to register a page twice, and refuses a copy that spans two registrations.
    """
    return sorted({start - start % _PAGE, align_up(start, _PAGE), end - end % _PAGE, align_up(end, _PAGE)})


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
        cuts = list(itertools.pairwise(chunk_edges(start, end)))
        for low, high in cuts:
            chunk = _chunk(self._backend, span.file_map, low, high)
            if not chunk.acquire():
                return False
            self._undo.append(chunk.release)
        for low, high in cuts:
            first, last = max(low, start), min(high, end)
            self.pieces.append(Piece(piece.offset + first - start, span.file_map.link_view[first:last]))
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
