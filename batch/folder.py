"""The output folder: its files, its manifest and its lock."""

import contextlib
import json
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import filelock

from .work import BatchError, Output, Row

MANIFEST = "manifest.jsonl"
_VERSION = 1
_LOCK, _UNFINISHED = ".spillway.lock", ".spillway.part"
_NOT_IN_NAMES = re.compile(r'[<>:"/\\|?*]|\.{2,}')
_LONGEST_PREFIX_BYTES = 100


class OutputFolder:
    """A file gets its name only when it is whole, and a row is recorded only after all its files."""

    def __init__(self, path: Path, manifest: BinaryIO) -> None:
        self._path = path
        self._manifest = manifest
        self.done: set[str] = set()
        manifest.seek(0)
        line = b"\n"
        for line in manifest:
            self._recall(line)
        if not line.endswith(b"\n"):
            manifest.write(b"\n")

    def record(self, row: Row) -> None:
        files = {_file_name(row, output, index): output.content for index, output in enumerate(row.outputs, 1)}
        for name, content in files.items():
            with (self._path / _UNFINISHED).open("wb") as file:
                _write_through(file, content)
            (self._path / _UNFINISHED).replace(self._path / name)
        entry = {
            "version": _VERSION,
            "row": row.number,
            "key": row.key,
            "values": row.values,
            "files": list(files),
            "error": row.error,
            "seconds": round(row.seconds, 3),
            "finished": round(time.time(), 3),
        }
        _write_through(self._manifest, json.dumps(entry, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")

    def _recall(self, line: bytes) -> None:
        try:
            entry = json.loads(line)
        except ValueError:  # Cut short by a crash, so its row runs again.
            return
        match entry:
            case {"version": int(version), "key": str(key), "files": list(names)} if version == _VERSION:
                if names and all((self._path / str(name)).is_file() for name in names):
                    self.done.add(key)
            case _:
                raise BatchError(
                    f"{self._path / MANIFEST} was written by another program or a newer Spillway. Choose another --out."
                )


@contextlib.contextmanager
def output_folder(path: Path) -> Iterator[OutputFolder]:
    if path.is_file():
        raise BatchError(f"{path} is a file. --out names a folder.")
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise BatchError(f"Another batch is writing to {path}.") from None
    with lock, (path / MANIFEST).open("a+b") as manifest:
        try:
            yield OutputFolder(path, manifest)
        finally:
            (path / _UNFINISHED).unlink(missing_ok=True)


def _file_name(row: Row, output: Output, index: int) -> str:
    """It begins with a number, so no text makes it a path, a hidden file or one of Windows' devices."""
    prefix = _NOT_IN_NAMES.sub("_", "".join(filter(str.isprintable, output.prefix))).strip(" _.")
    prefix = prefix.encode()[:_LONGEST_PREFIX_BYTES].decode(errors="ignore")
    return f"{row.number:05}_{prefix}_{row.key[:8]}_{index}{output.suffix}"


def _write_through(file: BinaryIO, content: bytes) -> None:
    file.write(content)
    file.flush()
    os.fsync(file.fileno())
