"""The folder of encoded models: capped in size, shared by processes, and mended when a file is damaged."""

import contextlib
import errno
import logging
import os
import re
import shutil
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import filelock
import torch

from ..cache_folder import CACHE_VARIABLE, cache_folder
from ..errors import CheckpointError, SpillError
from ..file_map import file_version
from ..scope import Scope
from ..sizes import GIB, format_size, parse_size
from . import cache_file

logger = logging.getLogger(__name__)

LIMIT_VARIABLE = "SPILLWAY_CACHE_LIMIT"
_DEFAULT_LIMIT = 64 * GIB
_SECONDS_BETWEEN_CANCEL_CHECKS = 0.2
# Nothing else in the folder is ever deleted.
_OWN_FILE = re.compile(r"[0-9a-f]{32}-v\d+\.(safetensors|partial)")


class CacheBusyError(RuntimeError):
    """A model is being written to the cache."""


class Contents(NamedTuple):
    label: str
    layers: Sequence[str]
    expected_bytes: Callable[[], int]
    make: Callable[[], Generator[tuple[str, torch.Tensor], None, None]]


def cached(key: str, contents: Contents, scope: Scope) -> dict[str, torch.Tensor]:
    """The contents on a read-only map, made first unless a sound file has them."""
    folder = weights_folder()
    path = folder / f"{key}-v{cache_file.VERSION}.safetensors"
    with contextlib.suppress(CheckpointError, OSError):
        return _open(path, scope)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _only_writer(scope):
            try:
                return _open(path, scope)  # Another process may have made it meanwhile.
            except FileNotFoundError:
                pass
            except CheckpointError as error:
                if isinstance(error.__cause__, OSError):  # The system is short of something; the file may be sound.
                    raise
                _discard(path, str(error).removesuffix(" Download it again."))
            _make(path, contents)
            return _open(path, scope)
    except OSError as error:
        raise SpillError(
            f"Could not write the encoded weights to {folder}: {error.strerror or error}. "
            f"Make room there, or set {CACHE_VARIABLE} to another folder."
        ) from error


def weights_folder() -> Path:
    return cache_folder().absolute() / "weights"


def own_files() -> list[Path]:
    return [path for path in weights_folder().glob("*") if _OWN_FILE.fullmatch(path.name)]


def label_file(path: Path) -> Path:
    return path.with_suffix(".label")


def last_used(path: Path) -> int:
    receipt = _receipt(path)
    return receipt.stat().st_mtime_ns if path.suffix != ".partial" and receipt.exists() else 0


def delete(path: Path) -> bool:
    """False means that it is still there: Windows keeps a file that is mapped."""
    try:
        for each in (path, _receipt(path), label_file(path)):
            each.unlink(missing_ok=True)
    except PermissionError:
        return not path.exists()
    return True


@contextlib.contextmanager
def no_writer() -> Iterator[None]:
    """It waits for nobody, since packing may take minutes."""
    try:
        with _writer_lock().acquire(timeout=0):
            yield
    except filelock.Timeout:
        raise CacheBusyError("A model is being packed or quantized. Try again when that has ended.") from None


def _writer_lock() -> filelock.BaseFileLock:
    return filelock.FileLock(weights_folder() / "writer.lock")


def _receipt(path: Path) -> Path:
    """Says which state of the file is known to be sound. Its date is the file's last use.

    Touching the file itself would look like a change to the processes that have it mapped.
    """
    return path.with_suffix(".checked")


def _open(path: Path, scope: Scope) -> dict[str, torch.Tensor]:
    version, checked = repr(file_version(path)).encode(), b""
    with contextlib.suppress(OSError):
        checked = _receipt(path).read_bytes()
    tensors = cache_file.read(path, verify=checked != version, scope=scope)
    with contextlib.suppress(OSError):  # A read-only cache still serves.
        _receipt(path).write_bytes(version)
    return tensors


@contextlib.contextmanager
def _only_writer(scope: Scope) -> Iterator[None]:
    lock = _writer_lock()
    while not lock.is_locked:
        scope.checkpoint()
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(timeout=_SECONDS_BETWEEN_CANCEL_CHECKS)
    try:
        yield
    finally:
        lock.release()


def _discard(path: Path, damage: str) -> None:
    logger.warning("Spillway: rebuilding a file in the cache. %s", damage)
    try:
        path.unlink(missing_ok=True)
    except PermissionError as error:
        raise SpillError(f"{damage} It is in use, or read-only. Close what uses it, and try again.") from error


def _make(path: Path, contents: Contents) -> None:
    folder, partial = path.parent, path.with_suffix(".partial")
    nbytes = contents.expected_bytes() + cache_file.header_bytes(contents.layers)
    limit = _limit_that_allows(nbytes)
    _make_room(limit - nbytes)
    if (free := shutil.disk_usage(folder).free) < nbytes:
        raise OSError(errno.ENOSPC, f"they take {format_size(nbytes)}, and its disk has only {format_size(free)} free")
    try:
        with contextlib.closing(contents.make()) as tensors:
            cache_file.write(partial, contents.layers, tensors)
        # Packed weights may come out larger than was expected.
        if not _make_room(limit - partial.stat().st_size, sparing=partial):
            logger.warning("Spillway: the cache exceeds %s for now, since its files are in use.", format_size(limit))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    label_file(path).write_text(contents.label, encoding="utf-8", errors="replace")
    _receipt(path).write_bytes(repr(file_version(path)).encode())


def _limit_that_allows(nbytes: int) -> int:
    size = parse_size(os.environ.get(LIMIT_VARIABLE) or None, LIMIT_VARIABLE)
    limit = size.resolve(shutil.disk_usage(weights_folder()).total)
    limit = _DEFAULT_LIMIT if limit is None else limit
    if nbytes > limit:
        raise ValueError(
            f"The encoded weights do not fit in the cache, whose limit is {format_size(limit)}. "
            f"Set {LIMIT_VARIABLE} to {format_size(nbytes, round_up=True)} or more."
        )
    return limit


def _make_room(most_bytes: int, sparing: Path | None = None) -> bool:
    """Returns whether the other files now take no more than that."""
    sizes = {path: path.stat().st_size for path in own_files() if path != sparing}
    held = sum(sizes.values())
    for path in sorted(sizes, key=last_used):
        # There is one writer at a time, so a partial file is what a crash left.
        if (held > most_bytes or path.suffix == ".partial") and delete(path):
            held -= sizes[path]
    return held <= most_bytes
