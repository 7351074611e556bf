"""Maps of checkpoints and spill files, and finding the file behind a tensor."""

import contextlib
import math
import mmap
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import torch

from ...system.pages import is_in_ram, leave_working_set
from ..base.errors import CheckpointError
from ..base.sizes import align_up
from .bus_errors import Guard
from .checksums import Checksums
from .file_reads import SECTOR, NativeReads, read_at
from .file_versions import FileWatch

_LOAD_AGAIN = "Load it again; in ComfyUI, queue the job again."

_open_maps: weakref.WeakSet["FileMap"] = weakref.WeakSet()
_maps_lock = threading.Lock()


# A weight shares its first and last page with its neighbours, and the driver locks an address only once.
# With three views of the file, one is always clear of both neighbours.
_LINK_VIEWS = 3


class LinkView:
    """A second map of a file, whose pages CUDA registers. No tensor of the model points into it."""

    def __init__(self, descriptor: int, nbytes: int) -> None:
        self.map = mmap.mmap(descriptor, nbytes, access=mmap.ACCESS_READ)
        self.data = _tensor_on(self.map, torch.uint8)
        self.guard = Guard(self.map, self.data.data_ptr())
        self.claimed: set[tuple[int, int]] = set()


class FileMap(mmap.mmap):
    """The map that a file's tensors point into.

    Touching it is always safe, but yields other bytes if the file has changed. So call `require_unchanged` afterwards.
    The driver never locks this map: any other code's copy of a tensor that straddles a locked edge would fail.
    """

    address: int
    path: Path | None
    watch: FileWatch | None  # A spill file has none, since its tensors may be written.
    checksums: Checksums | None  # Only files of the cache have them.
    complaint: str | None  # Why the file can no longer be used, once that is known.
    native_reads: NativeReads  # Only of bytes that are `is_sound`.
    _descriptor: int
    _guard: Guard | None
    _link_views: list[LinkView]

    @classmethod
    def of(cls, file: IO[bytes], path: Path | None, replaceable: bool = False) -> "FileMap":
        """A file at `path` is mapped read-only. A spill file has no path, and its tensors may be written.

        A `replaceable` file goes on serving when another one takes its path.
        """
        descriptor = os.dup(file.fileno())
        try:
            # The watch comes first, so that it sees any change to the length that is mapped.
            watch = None if path is None else FileWatch(descriptor, path.absolute(), replaceable)
            file_map = cls(descriptor, 0, access=mmap.ACCESS_WRITE if path is None else mmap.ACCESS_READ)
        except BaseException as error:
            os.close(descriptor)
            if isinstance(error, ValueError):  # It has been emptied.
                raise changed_error(path) from None
            raise
        weakref.finalize(file_map, os.close, descriptor).atexit = False
        file_map.address = _tensor_on(file_map, torch.uint8).data_ptr()
        file_map.path, file_map.watch = path and path.absolute(), watch
        file_map.checksums = file_map.complaint = None
        file_map._descriptor, file_map.native_reads = descriptor, NativeReads(descriptor)
        file_map._guard = None if path is None else Guard(file_map, file_map.address)
        file_map._link_views = []
        with _maps_lock:
            _open_maps.add(file_map)
        return file_map

    def require_unchanged(self) -> None:
        """Raise unless all that was read so far came from the file as it was opened. Moving or deleting it is fine."""
        if self.watch is None or self._guard is None:
            return
        if self.complaint is not None:
            raise CheckpointError(self.complaint)
        if self.watch.has_changed():
            raise changed_error(self.path)
        if self._guard.has_faulted or any(view.guard.has_faulted for view in self._link_views):
            raise CheckpointError(f"{self.path} could not be read. Check its disk. {_LOAD_AGAIN}")

    @property
    def disk(self) -> int:
        return os.fstat(self._descriptor).st_dev

    def is_same_file(self, descriptor: int) -> bool:
        return os.path.sameopenfile(descriptor, self._descriptor)

    def read_into(self, offset: int, target: memoryview, needed: int, cached: bool = True) -> None:
        """Fill the target, of which only the first `needed` bytes must lie inside the file."""
        checksums = self.checksums
        if checksums is None or checksums.are_checked(offset, needed):
            self._read(offset, target, needed, cached)
            return
        done, end = 0, min(len(target), align_up(offset + needed, SECTOR) - offset)
        while done < end:
            lead, whole = (offset + done) % SECTOR, (end - done) // SECTOR * SECTOR
            if whole and not lead:
                self._check(checksums, offset + done, target[done : done + whole], cached)
                done += whole
            else:
                sector, count = memoryview(bytearray(SECTOR)), min(SECTOR - lead, end - done)
                self._check(checksums, offset + done - lead, sector, cached=True)
                target[done : done + count] = sector[lead : lead + count]
                done += count

    def is_sound(self, offset: int, nbytes: int) -> bool:
        """Whether nothing is left to check of these bytes."""
        return self.checksums is None or self.checksums.are_checked(offset, nbytes)

    def require_sound(self, offset: int, nbytes: int, through: LinkView | None = None) -> None:
        """Check a cached file's bytes against their checksums, once, and mend them. Call before using the map."""
        checksums = self.checksums
        if checksums is not None and not checksums.are_checked(offset, nbytes):
            low, high = offset - offset % SECTOR, align_up(offset + nbytes, SECTOR)
            self._check(checksums, low, memoryview(self if through is None else through.map)[low:high], cached=None)

    def _check(self, checksums: Checksums, offset: int, sectors: memoryview, cached: bool | None) -> None:
        """The sectors are read first, unless `cached` is None: then they lie on a map."""
        for is_mended in (False, True):
            if cached is not None:
                self._read(offset, sectors, len(sectors), cached)
            damaged = checksums.damaged(offset, sectors)
            if not damaged:
                checksums.note_checked(offset, len(sectors))
                return
            self.require_unchanged()
            if not is_mended:
                checksums.mend(self, damaged)
        raise CheckpointError(f"{self.path} reads back wrong after it was mended. Check its disk.")

    def _read(self, offset: int, target: memoryview, needed: int, cached: bool) -> None:
        done = 0
        while done < needed:
            count = read_at(self._descriptor, offset + done, target[done:], cached)
            if not count:
                raise changed_error(self.path)
            done += count

    def claim(self, start: int, end: int) -> LinkView | None:
        """Find a view in which nobody has these pages. Give them back by discarding them from its `claimed`."""
        with _maps_lock:
            for index in range(_LINK_VIEWS):
                if index == len(self._link_views):
                    self._link_views.append(LinkView(self._descriptor, len(self)))
                view = self._link_views[index]
                if not any(low < end and start < high for low, high in view.claimed.copy()):
                    view.claimed.add((start, end))
                    return view
        return None

    def tensor(self, offset: int, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
        if not math.prod(shape):
            return torch.empty(shape, dtype=dtype)
        return _tensor_on(self, dtype, offset, math.prod(shape)).view(shape).detach()

    def is_cached(self, offset: int) -> bool:
        return is_in_ram(self.address + offset)

    def drop_from_cache(self, offset: int, nbytes: int) -> None:
        """Only Linux can. The pages that these bytes share with their neighbours stay."""
        start, end = align_up(offset, mmap.PAGESIZE), (offset + nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
        if sys.platform == "linux" and start < end:
            for each in (self, *(view.map for view in self._link_views)):  # It keeps any page that is mapped.
                each.madvise(mmap.MADV_DONTNEED, start, end - start)
            os.posix_fadvise(self._descriptor, start, end - start, os.POSIX_FADV_DONTNEED)

    def leave_ram(self) -> None:
        """Stop counting the file's pages as this process's. The system may still cache them."""
        leave_working_set(self.address, len(self))
        if sys.platform != "win32":
            for each in (self, *(view.map for view in self._link_views)):
                each.madvise(mmap.MADV_DONTNEED)


class FileSpan(NamedTuple):
    """A place in a mapped file."""

    file_map: FileMap
    offset: int


def changed_error(path: str | os.PathLike[str] | None) -> CheckpointError:
    return CheckpointError(f"{path or 'A spill file'} has been changed or replaced since it was loaded. {_LOAD_AGAIN}")


@contextlib.contextmanager
def reading(files: Collection[FileMap]) -> Iterator[None]:
    """Wrap code that touches these maps. If a file has changed, that is the error, whatever its bytes have caused."""
    for file_map in files:
        file_map.require_unchanged()
    try:
        yield
    except Exception:
        for file_map in files:
            file_map.require_unchanged()
        raise
    for file_map in files:
        file_map.require_unchanged()


def locate(tensor: torch.Tensor) -> FileSpan | None:
    """Find where a plain tensor starts in a mapped file, if it lies in one."""
    address = tensor.data_ptr()
    with _maps_lock:
        for file_map in _open_maps:
            if 0 <= address - file_map.address < len(file_map):
                return FileSpan(file_map, address - file_map.address)
    return None


def files_of(tensors: Iterable[torch.Tensor]) -> set[FileMap]:
    """The maps that these plain tensors lie in."""
    return {span.file_map for span in map(locate, tensors) if span is not None}


def require_sound(tensors: Iterable[torch.Tensor]) -> None:
    """Check those of these plain tensors that lie in the cache. A `Source` does that itself."""
    for tensor in tensors:
        if type(tensor) is torch.Tensor and (span := locate(tensor)) is not None:
            span.file_map.require_sound(span.offset, tensor.nbytes)


def mapped_paths() -> set[Path]:
    with _maps_lock:
        return {file_map.path for file_map in _open_maps if file_map.path is not None}


def _tensor_on(buffer: mmap.mmap, dtype: torch.dtype, offset: int = 0, count: int = -1) -> torch.Tensor:
    with warnings.catch_warnings(), torch.inference_mode(False):
        warnings.filterwarnings("ignore", message="The given buffer is not writable")
        return torch.frombuffer(buffer, dtype=dtype, offset=offset, count=count)
