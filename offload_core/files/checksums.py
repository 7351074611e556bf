"""A checksum for each 4 KB sector of a file, so that any reader can check just what it has read."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .file_reads import SECTOR

Sums = NDArray[np.uint64]

SUM_BYTES = 8
# They are odd, so a change to any one word changes the sum, and they differ, so the words' order counts.
_FACTORS = np.array([pow(0x9E3779B97F4A7C15, 1 + index, 1 << 64) for index in range(SECTOR // 8)], dtype=np.uint64)


def sector_sums(data: Any) -> Sums:
    """The checksums of a buffer of whole sectors. It is one call that drops the GIL, and far faster than a CRC."""
    sums: Sums = np.einsum("ij,j->i", np.frombuffer(data, dtype="<u8").reshape(-1, len(_FACTORS)), _FACTORS)
    return sums


class Checksums:
    """The checksums of a file's sectors from the offset `start`, and which this process has yet to check.

    `mend` is given the file's map and the offsets of damaged sectors. It writes the right bytes there, or raises.
    """

    def __init__(self, start: int, sums: Sums, mend: Callable[[Any, list[int]], None]) -> None:
        self.mend = mend
        self._start = start
        self._sums = sums
        self._is_checked = bytearray(len(sums))

    def are_checked(self, offset: int, nbytes: int) -> bool:
        first, end = (offset - self._start) // SECTOR, -(-(offset - self._start + nbytes) // SECTOR)
        return self._is_checked.find(0, first, end) < 0

    def damaged(self, offset: int, data: memoryview) -> list[int]:
        """The offsets of those among these whole sectors that differ from what was written."""
        first, count = (offset - self._start) // SECTOR, len(data) // SECTOR
        differing = np.flatnonzero(sector_sums(data) != self._sums[first : first + count])
        return [offset + int(index) * SECTOR for index in differing]

    def note_checked(self, offset: int, nbytes: int) -> None:
        first, count = (offset - self._start) // SECTOR, nbytes // SECTOR
        self._is_checked[first : first + count] = b"\1" * count
