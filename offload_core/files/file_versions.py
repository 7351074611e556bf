"""Tells from a file's size and times whether its bytes may have changed."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...system.files import changed_ns, open_shared, reachable


class FileVersion(NamedTuple):
    inode: int
    size: int
    written_ns: int  # The date that users see. Programs may set it, and copies often keep it.
    changed_ns: int  # The system sets it at every write, and also at a move or a change of permissions.


def _opened_version(descriptor: int, stat: os.stat_result) -> FileVersion:
    return FileVersion(stat.st_ino, stat.st_size, stat.st_mtime_ns, changed_ns(descriptor, stat))


def file_version(path: str | os.PathLike[str]) -> FileVersion | None:
    """Differs once the file at this path has been written or replaced. None means that there is no file."""
    try:
        with open_shared(Path(path)) as file:
            return _opened_version(file.fileno(), os.fstat(file.fileno()))
    except OSError:
        return None


class _Reading(NamedTuple):
    version: FileVersion
    links: int
    inode_at_path: int | None


class FileWatch:
    """Follows an open file. Moving or deleting it is no change, nor is replacing it if it is `replaceable`."""

    def __init__(self, descriptor: int, path: Path, replaceable: bool) -> None:
        self._descriptor = descriptor
        self._path = reachable(path)
        self._replaceable = replaceable
        self._lock = threading.RLock()
        self._first = self._last = self._steady_reading()
        self._has_changed = False

    @property
    def version(self) -> FileVersion:
        """As the file was opened."""
        return self._first.version

    def has_changed(self) -> bool:
        """Safe from any thread. Once true, it stays so."""
        if not self._has_changed and self._reading() != self._last:
            with self._lock:
                now = self._steady_reading()
                self._has_changed |= not self._is_harmless(self._last, now)
                self._last = now
        return self._has_changed

    @contextlib.contextmanager
    def expecting_a_write(self) -> Iterator[None]:
        """For mending a file of the cache."""
        with self._lock:
            yield
            self._last = self._steady_reading()

    def _is_harmless(self, before: _Reading, now: _Reading) -> bool:
        if (now.version.size, now.version.written_ns) != (before.version.size, before.version.written_ns):
            return False
        own = self._first.inode_at_path
        if now.inode_at_path not in (own, None) and not self._replaceable:
            return False
        # A write may keep the date, but not the time of change. Only a move or a deletion excuses a new one.
        has_left = now.links < before.links or before.inode_at_path == own != now.inode_at_path
        return has_left or now.version.changed_ns == before.version.changed_ns

    def _reading(self) -> _Reading:
        stat = os.fstat(self._descriptor)
        version, links = _opened_version(self._descriptor, stat), stat.st_nlink
        try:
            # Windows lists a deleted file until it is closed, but with no inode.
            return _Reading(version, links, self._path.stat().st_ino or None)
        except OSError:
            return _Reading(version, links, None)

    def _steady_reading(self) -> _Reading:
        """A reading takes several calls, and a move may fall between them. The next reading then has all of it."""
        first, second = self._reading(), self._reading()
        return second if first == second else self._reading()
