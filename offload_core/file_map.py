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
_open_maps_lock = threading.Lock()


class FileMap(mmap.mmap):
    """The map that a file's tensors point into.

    The driver gets a second map of the same pages, `link_view`. If it locked parts of this one, any
    other code's copy of a tensor that straddles a locked edge would fail.
    """

    address: int
    link_view: torch.Tensor
    _link_map: mmap.mmap

    @classmethod
    def of(cls, file: BinaryIO) -> "FileMap":
        file_map = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
        file_map.address = _read_only_tensor(file_map, torch.uint8).data_ptr()
        file_map._link_map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        file_map.link_view = _read_only_tensor(file_map._link_map, torch.uint8)
        with _open_maps_lock:
            _open_maps.add(file_map)
        return file_map

    def tensor(self, offset: int, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
        if not math.prod(shape):
            return torch.empty(shape, dtype=dtype)
        return _read_only_tensor(self, dtype, offset, math.prod(shape)).view(shape).detach()

    def leave_ram(self) -> None:
        """Stop counting the file's pages as this process's. The system may still cache them."""
        if sys.platform != "win32":
            self.madvise(mmap.MADV_DONTNEED)
            self._link_map.madvise(mmap.MADV_DONTNEED)


class FileSpan(NamedTuple):
    file_map: FileMap
    offset: int


def locate(tensor: torch.Tensor) -> FileSpan | None:
    """Find where a plain tensor starts in a mapped file, if it lies in one."""
    address = tensor.data_ptr()
    with _open_maps_lock:
        for file_map in _open_maps:
            if 0 <= address - file_map.address < len(file_map):
                return FileSpan(file_map, address - file_map.address)
    return None


def _read_only_tensor(buffer: mmap.mmap, dtype: torch.dtype, offset: int = 0, count: int = -1) -> torch.Tensor:
    with warnings.catch_warnings(), torch.inference_mode(False):
        warnings.filterwarnings("ignore", message="The given buffer is not writable")
        return torch.frombuffer(buffer, dtype=dtype, offset=offset, count=count)
