"""Page-locked host memory, from which CUDA copies without the CPU: a file's mapped pages, or private ones."""

import mmap
import threading
import weakref
from collections.abc import Callable

import torch

from ...system.pages import leave_working_set
from ..backends import Backend
from ..base.sizes import align_up
from ..files.file_map import FileSpan, reading

PAGE = mmap.PAGESIZE

_tallies: weakref.WeakSet["Tally"] = weakref.WeakSet()
_tallies_lock = threading.Lock()


class Tally:
    """Counts the bytes that one model has locked. Any thread may change it, so each change is one dict operation."""

    def __init__(self) -> None:
        self._ranges: dict[object, tuple[int, bool]] = {}
        with _tallies_lock:
            _tallies.add(self)

    def add(self, nbytes: int, in_file: bool) -> Callable[[], object]:
        """Returns the call that takes the bytes off again."""
        key = object()
        self._ranges[key] = nbytes, in_file
        return lambda: self._ranges.pop(key)

    def nbytes(self, in_files_only: bool = False) -> int:
        return sum(nbytes for nbytes, in_file in self._ranges.copy().values() if in_file or not in_files_only)


def locked_by_all_models(in_files_only: bool = False) -> int:
    with _tallies_lock:
        tallies = list(_tallies)
    return sum(tally.nbytes(in_files_only) for tally in tallies)


class LockedPages:
    """Pages that stay locked until `close` is called or this object is dropped."""

    def __init__(self, backend: Backend, tally: Tally) -> None:
        self._backend = backend
        self._tally = tally
        self.has_file_pages = False
        self._undo: list[Callable[[], object]] = []
        self.close = weakref.finalize(self, _run_all, self._undo)
        self.close.atexit = False

    def lock_in_file(self, span: FileSpan, nbytes: int) -> torch.Tensor | None:
        """Return a locked view of a file's bytes. Raises `OSError` if the system or the driver refuses.

        None means that other weights have these pages in every view.
        """
        start, end = span.offset, span.offset + nbytes
        low, high = start - start % PAGE, align_up(end, PAGE)
        view = span.file_map.claim(low, high)
        if view is None:
            return None
        self._undo.append(lambda: view.claimed.discard((low, high)))
        pages = view.data[low:high]
        self._undo.append(lambda: leave_working_set(pages.data_ptr(), pages.numel()))
        # Fault the pages in here, in parallel with other workers, and not under the driver's lock.
        with reading([span.file_map]):
            span.file_map.require_sound(start, nbytes, through=view)
            pages[::PAGE].max()
        if not self._register(pages, high - low, in_file=True):
            raise OSError("the driver refused")
        self.has_file_pages = True
        return view.data[start:end]

    def lock_private(self, pages: torch.Tensor) -> bool:
        """Lock what `anonymous_pages` gave. False means that the driver refused."""
        return self._register(pages, pages.numel(), in_file=False)

    def _register(self, pages: torch.Tensor, nbytes: int, in_file: bool) -> bool:
        backend = self._backend
        if not backend.register(pages.data_ptr(), nbytes, read_only=in_file):
            return False
        self._undo.append(self._tally.add(nbytes, in_file))
        self._undo.append(lambda: backend.unregister(pages.data_ptr()))
        return True


def _run_all(actions: list[Callable[[], object]]) -> None:
    while actions:
        actions.pop()()
