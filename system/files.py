"""Opening, renaming and deleting files, so that Windows does what other systems do."""

import ntpath
import os
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import IO, BinaryIO, TypeVar

Result = TypeVar("Result")

_LONGEST_PATH = 247  # Windows' limit for a folder, unless its setting for long paths is on. A file may have 12 more.
_IS_HELD = (5, 32, 33, 145)  # Windows' errors: access denied, file in use, part of it locked, folder not yet empty.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 0.25
PATIENCE_SECONDS = 15.0

if sys.platform == "win32":
    from .windows import kernel32

    def reachable(path: Path, adding: int = 0) -> Path:
        """The same place, in a form that has no limit on its length if it, with `adding` more characters, needs one."""
        whole = ntpath.abspath(path)
        return path if len(whole.encode("utf-16-le", "surrogatepass")) // 2 + adding <= _LONGEST_PATH else _long(whole)

    def open_shared(path: Path) -> BinaryIO:
        """Open a file for reading. Others may move or delete it meanwhile."""
        return os.fdopen(kernel32.open_for_reading(reachable(path)), "rb")

    def changed_ns(descriptor: int, stat: os.stat_result) -> int:
        """The system's own time of the file's last change. Here `st_ctime` is the time of creation."""
        return kernel32.changed_ns(descriptor)

    def unnamed_file(folder: Path, suffix: str = "") -> IO[bytes]:
        """A new file that goes when it is closed. Refused, `tempfile` would try two thousand million other names."""
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_BINARY | os.O_NOINHERIT | os.O_TEMPORARY
        return os.fdopen(os.open(reachable(folder / f"{uuid.uuid4().hex}{suffix}"), flags), "w+b")

    def _long(whole: str) -> Path:
        if whole.startswith(("\\\\?\\", "\\\\.\\")):
            return Path(whole)
        return Path(f"\\\\?\\UNC{whole[1:]}" if whole.startswith("\\\\") else f"\\\\?\\{whole}")

else:

    def reachable(path: Path, adding: int = 0) -> Path:
        return path

    def open_shared(path: Path) -> BinaryIO:
        return path.open("rb")

    def changed_ns(descriptor: int, stat: os.stat_result) -> int:
        return stat.st_ctime_ns

    def unnamed_file(folder: Path, suffix: str = "") -> IO[bytes]:
        return tempfile.TemporaryFile(dir=folder, suffix=suffix)


def make_writable_folder(folder: Path) -> None:
    """Raises at once if it denies writing. On Windows, a lock there would only seem to be held by someone else."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        unnamed_file(folder).close()
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(folder)) from None


def patiently(change: Callable[..., Result], *paths: Path) -> Result:
    """Rename or delete. On Windows a virus scanner or the indexer holds each new file for a while, so it waits."""
    deadline, pause = time.monotonic() + PATIENCE_SECONDS, _FIRST_PAUSE_SECONDS
    while True:
        try:
            return change(*paths)
        except OSError as error:
            if getattr(error, "winerror", None) not in _IS_HELD or time.monotonic() > deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
