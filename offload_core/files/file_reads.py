"""Reads at an offset of an open file, from many threads at once, through the page cache or past it."""

import contextlib
import os
import sys

# A read past the cache must start, end and land on whole sectors, and no disk's are larger.
SECTOR = 4096

if sys.platform == "win32":
    import ctypes
    import msvcrt

    _GENERIC_READ, _SHARE_READ_WRITE_DELETE, _NO_BUFFERING = 0x80000000, 0x07, 0x20000000
    _INVALID_HANDLE = ctypes.c_void_p(-1).value
    _kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel32.ReOpenFile.argtypes = [ctypes.c_void_p, ctypes.c_uint32, ctypes.c_uint32, ctypes.c_uint32]
    _kernel32.ReOpenFile.restype = ctypes.c_void_p

    def _read(descriptor: int, offset: int, target: memoryview, cached: bool) -> int:
        # Windows serializes the reads on one handle, so each read has its own.
        flags = 0 if cached else _NO_BUFFERING
        handle = _kernel32.ReOpenFile(msvcrt.get_osfhandle(descriptor), _GENERIC_READ, _SHARE_READ_WRITE_DELETE, flags)
        if handle == _INVALID_HANDLE:
            raise ctypes.WinError(ctypes.get_last_error())
        with os.fdopen(msvcrt.open_osfhandle(handle, os.O_RDONLY), "rb", buffering=0) as file:
            file.seek(offset)
            return file.readinto(target) or 0

else:

    def _read(descriptor: int, offset: int, target: memoryview, cached: bool) -> int:
        if cached or sys.platform != "linux":
            return os.preadv(descriptor, [target], offset)
        # Opening by descriptor reaches the same file after a rename, and a spill file that never had a name.
        uncached = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_DIRECT)
        try:
            return os.preadv(uncached, [target], offset)
        finally:
            os.close(uncached)


def read_at(descriptor: int, offset: int, target: memoryview, cached: bool) -> int:
    if not cached:
        with contextlib.suppress(OSError):  # Not every file system has such reads. A real fault fails again below.
            return _read(descriptor, offset, target, cached=False)
    return _read(descriptor, offset, target, cached=True)
