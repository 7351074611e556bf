"""Reads at an offset of an open file, from many threads at once, through the page cache or past it."""

import contextlib
import os
import sys

# A read past the cache must start, end and land on whole sectors, and no disk's are larger.
SECTOR = 4096

if sys.platform == "win32":
    from ...system.windows.kernel32 import read_at as _read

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
