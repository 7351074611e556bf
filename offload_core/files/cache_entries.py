"""The encoded models in the cache's folder, and deleting old ones to make room."""

import contextlib
import os
import re
import shutil
import uuid
from pathlib import Path

from ...system.files import patiently
from ..base.cache_folder import cache_folder
from .file_map import mapped_paths

# Nothing else in the folder is ever deleted.
_OWN_FILE = re.compile(r"[0-9a-f]{32}-v\d+\.(safetensors|partial)")


def weights_folder() -> Path:
    return cache_folder().absolute() / "weights"


def own_files() -> dict[Path, int]:
    """The cache's files and their sizes, the least recently used first."""
    found = []
    for path in weights_folder().glob("*"):
        with contextlib.suppress(FileNotFoundError):  # Another process may be making room.
            if _OWN_FILE.fullmatch(path.name):
                found.append((last_used(path), path, path.stat().st_size))
    return {path: nbytes for _, path, nbytes in sorted(found)}


def format_version(path: Path) -> int:
    return int(path.stem.rpartition("-v")[2])


def is_partial(path: Path) -> bool:
    return path.suffix == ".partial"


def label_file(path: Path) -> Path:
    """The file that names an entry. Its date is the last use: touching the entry would look like a change."""
    return path.with_suffix(".label")


def last_used(path: Path) -> int:
    try:
        return 0 if is_partial(path) else label_file(path).stat().st_mtime_ns
    except FileNotFoundError:
        return 0


def discard(path: Path) -> None:
    """Delete an entry whose name is needed again. Raises if it keeps that name."""
    _delete_partial(patiently(_set_aside, path))


def delete(path: Path) -> bool:
    """False means that its bytes are still there: Windows keeps a file that is mapped."""
    try:
        aside = path if is_partial(path) else _set_aside(path)
        for each in (label_file(path), path.with_suffix(".checked")):  # Version 1 had the last.
            each.unlink(missing_ok=True)
    except PermissionError:
        return not path.exists()
    return _delete_partial(aside)


def _set_aside(path: Path) -> Path:
    """On Windows a mapped file keeps its name even when it is deleted, and can then be neither opened nor replaced.

    It can be renamed. What stays behind looks like a partial file, so a later writer deletes it.
    """
    aside = path.with_name(f"{uuid.uuid4().hex}-v{format_version(path)}.partial")
    with contextlib.suppress(FileNotFoundError):
        path.rename(aside)
    return aside


def _delete_partial(path: Path) -> bool:
    with contextlib.suppress(PermissionError):
        path.unlink(missing_ok=True)
    return not os.path.lexists(path)


def make_room_on_disk(folder: Path, nbytes: int) -> int:
    """Delete old entries until the folder's disk has this much free, unless they would not suffice.

    Returns what is free then.
    """
    free = shutil.disk_usage(folder).free
    if free >= nbytes or not weights_folder().is_dir() or weights_folder().stat().st_dev != folder.stat().st_dev:
        return free
    mapped = mapped_paths()  # Deleting those would free nothing.
    spare = {path: size for path, size in own_files().items() if not (is_partial(path) or path in mapped)}
    if free + sum(spare.values()) >= nbytes:
        for path, size in spare.items():
            # Some file systems report freed space only later.
            if free < nbytes and delete(path):
                free += size
    return free
