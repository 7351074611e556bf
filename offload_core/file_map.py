"""Maps of checkpoints and spill files, and finding the file behind a tensor."""

import ctypes
import math
import mmap
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple

import torch

from .errors import CheckpointError
from .file_reads import read_at

_open_maps: weakref.WeakSet["FileMap"] = weakref.WeakSet()
_maps_lock = threading.Lock()


# A weight shares its first and last page with its neighbours, and the driver locks an address only once.
# With three views of the file, one is always clear of both neighbours.
_LINK_VIEWS = 3


class LinkView:
    """A further map of a file's pages, for the driver alone."""

    def __init__(self, descriptor: int) -> None:
        self.map = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
        self.data = _tensor_on(self.map, torch.uint8)
        self.claimed: set[tuple[int, int]] = set()


def file_version(path: str | os.PathLike[str]) -> tuple[int, ...] | None:
    """Differs once the file at this path has been written or replaced. None means that there is no file."""
    try:
        stat = Path(path).stat()
    except OSError:
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


class FileMap(mmap.mmap):
    """The map that a file's tensors point into.

    The driver never locks this one: any other code's copy of a tensor that straddles a locked edge would fail.
    """

    address: int
    _descriptor: int
    _path: Path | None
    _path_version: tuple[int, ...] | None
    _written_at: int
    _link_views: list[LinkView]

    @classmethod
    def of(cls, file: IO[bytes], path: Path | None, replaceable: bool = False) -> "FileMap":
        """A file at `path` is mapped read-only. A spill file has no path, and its tensors may be written.

        `replaceable` says that whatever takes the file's place has the same contents.
        """
        file_map = cls(file.fileno(), 0, access=mmap.ACCESS_WRITE if path is None else mmap.ACCESS_READ)
        file_map.address = _tensor_on(file_map, torch.uint8).data_ptr()
        file_map._descriptor = os.dup(file.fileno())
        weakref.finalize(file_map, os.close, file_map._descriptor).atexit = False
        file_map._path = path and path.absolute()
        file_map._path_version = file_version(path) if path and not replaceable else None
        file_map._written_at = os.fstat(file.fileno()).st_mtime_ns
        file_map._link_views = []
        with _maps_lock:
            _open_maps.add(file_map)
        return file_map

    @property
    def identity(self) -> tuple[int, int] | None:
        """Its size and date, which survive a move. A spill file has none, since its tensors may be written."""
        return None if self._path is None else (len(self), self._written_at)

    def require_unchanged(self) -> None:
        """Call before touching the map: a page that the file no longer has would kill the process.

        A file that was only moved or deleted is still whole.
        """
        if self._path is None:
            return
        opened = os.fstat(self._descriptor)
        rewritten = (opened.st_size, opened.st_mtime_ns) != (len(self), self._written_at)
        if rewritten or (self._path_version and file_version(self._path) not in (None, self._path_version)):
            raise self._changed()

    def read_into(self, offset: int, target: memoryview, needed: int, cached: bool = True) -> None:
        """Fill the target, of which only the first `needed` bytes must lie inside the file."""
        done = 0
        while done < needed:
            count = read_at(self._descriptor, offset + done, target[done:], cached)
            if not count:
                raise self._changed()
            done += count

    def claim(self, start: int, end: int) -> LinkView | None:
        """Find a view in which nobody has these pages. Give them back by discarding them from its `claimed`."""
        with _maps_lock:
            for index in range(_LINK_VIEWS):
                if index == len(self._link_views):
                    self._link_views.append(LinkView(self._descriptor))
                view = self._link_views[index]
                if not any(low < end and start < high for low, high in view.claimed.copy()):
                    view.claimed.add((start, end))
                    return view
        return None

    def tensor(self, offset: int, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
        if not math.prod(shape):
            return torch.empty(shape, dtype=dtype)
        return _tensor_on(self, dtype, offset, math.prod(shape)).view(shape).detach()

    def leave_ram(self) -> None:
        """Stop counting the file's pages as this process's. The system may still cache them."""
        leave_working_set(self.address, len(self))
        if sys.platform != "win32":
            for each in (self, *(view.map for view in self._link_views)):
                each.madvise(mmap.MADV_DONTNEED)

    def _changed(self) -> CheckpointError:
        return CheckpointError(
            f"{self._path or 'A spill file'} has been changed or replaced since it was loaded. "
            "Load it again; in ComfyUI, queue the job again."
        )


class FileSpan(NamedTuple):
    file_map: FileMap
    offset: int


def locate(tensor: torch.Tensor) -> FileSpan | None:
    """Find where a plain tensor starts in a mapped file, if it lies in one."""
    address = tensor.data_ptr()
    with _maps_lock:
        for file_map in _open_maps:
            if 0 <= address - file_map.address < len(file_map):
                return FileSpan(file_map, address - file_map.address)
    return None


def mapped_paths() -> set[Path]:
    with _maps_lock:
        return {file_map._path for file_map in _open_maps if file_map._path is not None}


def leave_working_set(address: int, nbytes: int) -> None:
    """Windows counts a file's mapped pages as in use. Unlocking pages that are not locked hands them to its cache."""
    if sys.platform == "win32":
        ctypes.windll.kernel32.VirtualUnlock(ctypes.c_void_p(address), ctypes.c_size_t(nbytes))


def _tensor_on(buffer: mmap.mmap, dtype: torch.dtype, offset: int = 0, count: int = -1) -> torch.Tensor:
    with warnings.catch_warnings(), torch.inference_mode(False):
        warnings.filterwarnings("ignore", message="The given buffer is not writable")
        return torch.frombuffer(buffer, dtype=dtype, offset=offset, count=count)
