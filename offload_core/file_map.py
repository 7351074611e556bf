"""Read-only maps of files, and finding the file behind a tensor."""

import math
import mmap
import sys
import threading
import warnings
import weakref
from collections.abc import Sequence
from typing import BinaryIO, NamedTuple

import torch

_open_maps: weakref.WeakSet["FileMap"] = weakref.WeakSet()
_maps_lock = threading.Lock()


# A weight shares its first and last page with its neighbours, and the driver locks an address only once.
# With three views of the file, one is always clear of both neighbours.
_LINK_VIEWS = 3


class LinkView:
    """A further map of a file's pages, for the driver alone."""

    def __init__(self, file: BinaryIO) -> None:
        self.map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.data = _read_only_tensor(self.map, torch.uint8)
        self.claimed: set[tuple[int, int]] = set()


class FileMap(mmap.mmap):
    """The map that a file's tensors point into.

    The driver never locks this one: any other code's copy of a tensor that straddles a locked edge would fail.
    """

    address: int
    _link_views: list[LinkView]

    @classmethod
    def of(cls, file: BinaryIO) -> "FileMap":
        file_map = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
        file_map.address = _read_only_tensor(file_map, torch.uint8).data_ptr()
        file_map._link_views = [LinkView(file) for _ in range(_LINK_VIEWS)]
        with _maps_lock:
            _open_maps.add(file_map)
        return file_map

    def claim(self, start: int, end: int) -> LinkView | None:
        """Find a view in which nobody has these pages. Give them back by discarding them from its `claimed`."""
        with _maps_lock:
            for view in self._link_views:
                if not any(low < end and start < high for low, high in view.claimed.copy()):
                    view.claimed.add((start, end))
                    return view
        return None

    def tensor(self, offset: int, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
        if not math.prod(shape):
            return torch.empty(shape, dtype=dtype)
        return _read_only_tensor(self, dtype, offset, math.prod(shape)).view(shape).detach()

    def leave_ram(self) -> None:
        """Stop counting the file's pages as this process's. The system may still cache them."""
        if sys.platform != "win32":
            for each in (self, *(view.map for view in self._link_views)):
                each.madvise(mmap.MADV_DONTNEED)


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


def _read_only_tensor(buffer: mmap.mmap, dtype: torch.dtype, offset: int = 0, count: int = -1) -> torch.Tensor:
    with warnings.catch_warnings(), torch.inference_mode(False):
        warnings.filterwarnings("ignore", message="The given buffer is not writable")
        return torch.frombuffer(buffer, dtype=dtype, offset=offset, count=count)
