"""The folder of encoded models: capped in size, shared by processes, and mended when a file is damaged."""

import contextlib
import errno
import logging
import os
import shutil
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import filelock
import torch

from ...system.files import make_writable_folder, patiently
from ..base.cache_folder import advice_when_full
from ..base.errors import CheckpointError, SpillError
from ..base.scope import Scope
from ..base.sizes import GIB, MIB, format_size, parse_size
from ..base.variables import variable, what_sets
from ..files.cache_entries import (
    delete,
    discard,
    format_version,
    is_partial,
    label_file,
    make_room_on_disk,
    own_files,
    weights_folder,
)
from ..files.file_map import FileMap
from ..files.unmapped import Extent
from . import cache_file
from .cache_mending import Mender, Remake

logger = logging.getLogger(__name__)

LIMIT_VARIABLE = "SPILLWAY_CACHE_LIMIT"
_DEFAULT_LIMIT = 64 * GIB
_SECONDS_BETWEEN_CANCEL_CHECKS = 0.2
_CHECKED_AT_ONCE = 16 * MIB

# Files that could be neither mended nor discarded, as in a folder that denies writing.
_condemned: set[Path] = set()


class CacheBusyError(RuntimeError):
    """A model is being written to the cache."""


class Contents(NamedTuple):
    """How to make one file of the cache, should it be missing."""

    label: str
    layers: Sequence[str]
    expected_bytes: Callable[[], int]
    make: Callable[[], Generator[tuple[str, torch.Tensor], None, None]]
    remake: Remake | None  # Without it nothing can be mended later, so the file is checked whole as it is opened.


def cached(key: str, contents: Contents, scope: Scope) -> dict[str, torch.Tensor]:
    """The contents on a read-only map, made first unless a sound file has them."""
    folder = weights_folder()
    path = folder / f"{key}-v{cache_file.VERSION}.safetensors"
    with contextlib.suppress(CheckpointError, OSError):
        return _open(path, contents, scope)
    try:
        make_writable_folder(folder)
        with _only_writer(scope):
            damage = None
            try:
                return _open(path, contents, scope)  # Another process may have made it meanwhile.
            except FileNotFoundError:
                pass
            except CheckpointError as error:
                if isinstance(error.__cause__, OSError):  # The system is short of something; the file may be sound.
                    raise
                damage = str(error).removesuffix(" Download it again.")
            if damage is not None:  # Only now has the error's traceback let go of the map, so that it can go at once.
                _discard(path, damage)
            _condemned.discard(path)
            _make(path, contents)
            return _open(path, contents, scope, is_new=True)
    except OSError as error:
        raise SpillError(
            f"Could not write the encoded weights to {folder}: {error.strerror or error}. {advice_when_full()}"
        ) from error


@contextlib.contextmanager
def no_writer() -> Iterator[None]:
    """Hold the cache's write lock, or raise at once: packing may take minutes."""
    make_writable_folder(weights_folder())
    try:
        with _writer_lock().acquire(timeout=0):
            yield
    except filelock.Timeout:
        raise CacheBusyError("A model is being packed or quantized. Try again when that has ended.") from None


def _writer_lock() -> filelock.BaseFileLock:
    return filelock.FileLock(weights_folder() / "writer.lock")


def _open(path: Path, contents: Contents, scope: Scope, is_new: bool = False) -> dict[str, torch.Tensor]:
    if path in _condemned and path.exists():
        raise CheckpointError(f"{path} is damaged.")
    remake = contents.remake
    tensors, file_map, data = cache_file.read(
        path, lambda extents: Mender(path, extents, remake, lambda: _condemn(path))
    )
    if remake is None and not is_new:
        _check_whole(path, file_map, data, scope)
    with contextlib.suppress(OSError):  # A read-only cache still serves.
        _note_use(path, contents)
    return tensors


def _check_whole(path: Path, file_map: FileMap, data: Extent, scope: Scope) -> None:
    assert file_map.checksums is not None
    end = data.offset + data.nbytes
    for offset in range(data.offset, end, _CHECKED_AT_ONCE):
        scope.checkpoint()
        sectors = memoryview(file_map)[offset : min(end, offset + _CHECKED_AT_ONCE)]
        if file_map.checksums.damaged(offset, sectors):
            raise CheckpointError(f"{path} is damaged: a checksum is wrong.")
    file_map.checksums.note_checked(*data)
    file_map.leave_ram()


def _condemn(path: Path) -> None:
    try:
        discard(path)
    except OSError:
        _condemned.add(path)


def _note_use(path: Path, contents: Contents) -> None:
    label = label_file(path)
    if label.exists():
        label.touch()
    else:
        label.write_text(contents.label, encoding="utf-8", errors="replace")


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
        discard(path)
    except PermissionError as error:
        raise SpillError(f"{damage} It is in use, or read-only. Close what uses it, and try again.") from error


def _make(path: Path, contents: Contents) -> None:
    folder, partial = path.parent, path.with_suffix(".partial")
    nbytes = cache_file.file_bytes(contents.layers, contents.expected_bytes())
    limit = _limit_that_allows(nbytes)
    _make_room(limit - nbytes)
    if (free := make_room_on_disk(folder, nbytes)) < nbytes:
        raise OSError(errno.ENOSPC, f"they take {format_size(nbytes)}, and its disk has only {format_size(free)} free")
    try:
        with contextlib.closing(contents.make()) as tensors:
            cache_file.write(partial, contents.layers, _with_room(folder, tensors))
        if not _make_room(limit - partial.stat().st_size, sparing=partial):
            logger.warning("Spillway: the cache exceeds %s for now, since its files are in use.", format_size(limit))
        patiently(os.replace, partial, path)
    finally:
        with contextlib.suppress(OSError):  # The next writer deletes it.
            partial.unlink(missing_ok=True)


def _with_room(folder: Path, tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Packed weights may come out larger than was expected, and other programs write to the disk too."""
    written = 0
    for name, tensor in tensors:
        written += tensor.nbytes
        make_room_on_disk(folder, tensor.nbytes + cache_file.file_bytes((), written) - written)
        yield name, tensor


def _limit_that_allows(nbytes: int) -> int:
    size = parse_size(variable(LIMIT_VARIABLE) or None, LIMIT_VARIABLE)
    limit = size.resolve(shutil.disk_usage(weights_folder()).total)
    limit = _DEFAULT_LIMIT if limit is None else limit
    if nbytes > limit:
        raise ValueError(
            f"The encoded weights do not fit in the cache, whose limit is {format_size(limit)}. "
            f"Set {what_sets(LIMIT_VARIABLE, 'Cache limit')} to {format_size(nbytes, round_up=True)} or more."
        )
    return limit


def _make_room(most_bytes: int, sparing: Path | None = None) -> bool:
    """Returns whether the other files now take no more than that."""
    sizes = {path: nbytes for path, nbytes in own_files().items() if path != sparing}
    held = sum(sizes.values())
    # There is one writer at a time, so a partial file is what a crash left.
    useless = [path for path in sizes if is_partial(path) or format_version(path) < cache_file.VERSION]
    for path in dict.fromkeys([*useless, *sizes]):
        if (held > most_bytes or path in useless) and delete(path):
            held -= sizes[path]
    return held <= most_bytes
