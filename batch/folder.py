"""The output folder: its files, its manifest and its lock."""

import contextlib
import functools
import itertools
import json
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import filelock

from ..system.files import make_writable_folder, patiently, reachable
from .sources import fingerprint
from .work import BatchError, Output, Row

MANIFEST = "manifest.jsonl"
_VERSION = 1
_LOCK, _UNFINISHED = ".spillway.lock", ".spillway.part"
_NOT_IN_NAMES = re.compile(r'[<>:"/\\|?*]|\.{2,}')
_LONGEST_PREFIX_BYTES = 100
_LONGEST_NAME = _LONGEST_PREFIX_BYTES + 40


class OutputFolder:
    """A file gets its name only when it is whole, and a row is recorded only after all its files."""

    def __init__(self, path: Path, manifest: BinaryIO) -> None:
        self._path = path
        self._manifest = manifest
        self.done: set[str] = set()
        self.outdated: dict[str, str] = {}  # By key, a model or picture that has changed since that row ran.
        self._made_from: dict[str, int] = {}  # By each recorded file's name, a hash of its sources.
        self._fingerprint = functools.lru_cache(fingerprint)  # Rows share their models.
        manifest.seek(0)
        line = b"\n"
        for line in manifest:
            self._recall(line)
        if not line.endswith(b"\n"):
            manifest.write(b"\n")

    def record(self, row: Row) -> None:
        files = dict(self._named(row))
        for name, content in files.items():
            with (self._path / _UNFINISHED).open("wb") as file:
                _write_through(file, content)
            patiently(os.replace, self._path / _UNFINISHED, self._path / name)
        entry = {
            "version": _VERSION,
            "row": row.number,
            "key": row.key,
            "values": row.values,
            "files": list(files),
            "sources": row.sources,
            "error": row.error,
            "seconds": round(row.seconds, 3),
            "finished": round(time.time(), 3),
        }
        _write_through(self._manifest, json.dumps(entry, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")

    def _named(self, row: Row) -> Iterator[tuple[str, bytes]]:
        """What an earlier model or picture gave cannot be made again, so the count goes past it."""
        counts = itertools.count(1)
        for output in row.outputs:
            names = (_file_name(row, output, count) for count in counts)
            yield next(name for name in names if self._may_write(name, row)), output.content

    def _may_write(self, name: str, row: Row) -> bool:
        return self._made_from.get(name) in (None, _hash_of(row.sources)) or not (self._path / name).exists()

    def _recall(self, line: bytes) -> None:
        try:
            entry = json.loads(line)
        except ValueError:  # Cut short by a crash, so its row runs again.
            return
        match entry:
            case {"version": int(version), "key": str(key), "files": list(names)} if version == _VERSION:
                if names:  # A row's last result is the one that counts.
                    self._judge(key, names, sources := entry.get("sources", {}))
                    self._made_from |= dict.fromkeys(map(str, names), _hash_of(sources))
            case _:
                raise BatchError(
                    f"{self._path / MANIFEST} was written by another program or a newer Spillway. Choose another --out."
                )

    def _judge(self, key: str, names: list[object], sources: dict[str, str]) -> None:
        self.done.discard(key)
        self.outdated.pop(key, None)
        # A source that is gone has not changed: it may have been moved away, or be on the workers alone.
        if changed := [path for path, then in sources.items() if self._fingerprint(Path(path)) not in (then, None)]:
            self.outdated[key] = changed[0]
        elif all((self._path / str(name)).is_file() for name in names):
            self.done.add(key)


@contextlib.contextmanager
def output_folder(path: Path) -> Iterator[OutputFolder]:
    path = reachable(path, adding=_LONGEST_NAME)
    if path.is_file():
        raise BatchError(f"{path} is a file. --out names a folder.")
    make_writable_folder(path)
    try:
        lock = filelock.FileLock(path / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise BatchError(f"Another batch is writing to {path}.") from None
    with lock, (path / MANIFEST).open("a+b") as manifest:
        try:
            yield OutputFolder(path, manifest)
        finally:
            with contextlib.suppress(FileNotFoundError):
                patiently(os.unlink, path / _UNFINISHED)


def _hash_of(sources: dict[str, str]) -> int:
    """A long manifest's paths would take far more RAM than its keys."""
    return hash(frozenset(sources.items()))


def _file_name(row: Row, output: Output, index: int) -> str:
    """It begins with a number, so no text makes it a path, a hidden file or one of Windows' devices."""
    prefix = _NOT_IN_NAMES.sub("_", "".join(filter(str.isprintable, output.prefix))).strip(" _.")
    prefix = prefix.encode()[:_LONGEST_PREFIX_BYTES].decode(errors="ignore")
    return f"{row.number:05}_{prefix}_{row.key[:8]}_{index}{output.suffix}"


def _write_through(file: BinaryIO, content: bytes) -> None:
    file.write(content)
    file.flush()
    os.fsync(file.fileno())
