"""Reads at an offset of an open file, from many threads at once, through the page cache or past it."""

import contextlib
import ctypes
import os
import sys
import weakref
from collections.abc import Callable
from typing import NamedTuple

from ...system.native_calls import Call, address_of

# A read past the cache must start, end and land on whole sectors, and no disk's are larger.
SECTOR = 4096


class NativeRead(NamedTuple):
    call: Call
    count: Callable[[int], int]  # The bytes read, given the call's result. A read that failed has none, or fewer.


if sys.platform == "win32":
    from ...system.windows.kernel32 import READ_FILE, read_arguments
    from ...system.windows.kernel32 import read as _read
    from ...system.windows.kernel32 import reopened as _reopened

    _IS_SHARED = False  # Windows serializes the reads on one handle.
    _READ = address_of(READ_FILE)

    def _native_read(descriptor: int, offset: int, address: int, nbytes: int, keeping: object) -> NativeRead:
        arguments, position = read_arguments(descriptor, offset, address, nbytes)
        call = Call(_READ, arguments, (position, keeping))
        return NativeRead(call, lambda succeeded: position.count if ctypes.c_int(succeeded).value else 0)

else:
    _IS_SHARED = True
    _READ = address_of(ctypes.CDLL(None).pread)

    def _read(descriptor: int, offset: int, target: memoryview) -> int:
        return os.preadv(descriptor, [target], offset)

    def _reopened(descriptor: int, cached: bool) -> int:
        if sys.platform != "linux":
            raise OSError("only Linux and Windows read past the cache")
        # Opening by descriptor reaches the same file after a rename, and a spill file that never had a name.
        return os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | (0 if cached else os.O_DIRECT))

    def _native_read(descriptor: int, offset: int, address: int, nbytes: int, keeping: object) -> NativeRead:
        call = Call(_READ, (descriptor, address, nbytes, offset), keeping)
        return NativeRead(call, lambda count: ctypes.c_ssize_t(count).value)


def read_at(descriptor: int, offset: int, target: memoryview, cached: bool) -> int:
    if not (cached and _IS_SHARED):
        with contextlib.suppress(OSError):  # Not every file system has such reads. A real fault fails again below.
            own = _reopened(descriptor, cached)
            try:
                return _read(own, offset, target)
            finally:
                os.close(own)
    return _read(descriptor, offset, target)


class NativeReads:
    """Makes the reads of one file into calls for a `CallThread`. It keeps the descriptors that they need."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._own: dict[tuple[int, bool], int] = {}

    def __call__(
        self, reader: int, offset: int, address: int, nbytes: int, cached: bool, keeping: object
    ) -> NativeRead:
        """`reader` tells the threads apart. `keeping` must own the file's descriptor and the target."""
        key = 0 if _IS_SHARED else reader, cached
        if key not in self._own:
            self._own[key] = self._descriptor
            if not (cached and _IS_SHARED):
                with contextlib.suppress(OSError):
                    self._own[key] = _reopened(self._descriptor, cached)
                    weakref.finalize(self, os.close, self._own[key]).atexit = False
        return _native_read(self._own[key], offset, address, nbytes, keeping)
