"""Shows the cache to its user, and empties it."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from ..files.cache_entries import delete, is_partial, label_file, last_used, own_files, weights_folder
from ..files.file_map import mapped_paths
from . import cache


class Entry(NamedTuple):
    label: str
    nbytes: int
    last_used: float  # Seconds since 1970.
    in_use: bool  # By this process.


def entries() -> list[Entry]:
    """The most recently used first."""
    found, mapped = [], mapped_paths()
    for path, nbytes in own_files().items():
        with contextlib.suppress(FileNotFoundError):  # A writer may be making room.
            if not is_partial(path):
                found.append(Entry(_label(path), nbytes, last_used(path) / 1e9, path in mapped))
    return sorted(found, key=lambda entry: entry.last_used, reverse=True)


def clear() -> None:
    """Delete all but what this process has loaded. Raises `CacheBusyError` while a model is being written."""
    if weights_folder().is_dir():
        with cache.no_writer():
            for path in {*own_files()} - mapped_paths():
                delete(path)


def _label(path: Path) -> str:
    label = label_file(path)
    return label.read_text(encoding="utf-8", errors="replace") if label.exists() else path.name
