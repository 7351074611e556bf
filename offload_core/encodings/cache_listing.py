"""Shows the cache to its user, and empties it."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from ..file_map import mapped_paths
from . import cache


class Entry(NamedTuple):
    label: str
    nbytes: int
    last_used: float  # Seconds since 1970.
    in_use: bool  # By this process.


def entries() -> list[Entry]:
    """The most recently used first."""
    found, mapped = [], mapped_paths()
    for path in _whole_files():
        with contextlib.suppress(FileNotFoundError):  # A writer may be making room.
            found.append(Entry(_label(path), path.stat().st_size, cache.last_used(path) / 1e9, path in mapped))
    return sorted(found, key=lambda entry: entry.last_used, reverse=True)


def clear() -> None:
    """Delete all but what this process has loaded. Raises `CacheBusyError` while a model is being written."""
    if cache.weights_folder().is_dir():
        with cache.no_writer():
            for path in {*cache.own_files()} - mapped_paths():
                cache.delete(path)


def _whole_files() -> list[Path]:
    return [path for path in cache.own_files() if path.suffix != ".partial"]


def _label(path: Path) -> str:
    label = cache.label_file(path)
    return label.read_text(encoding="utf-8", errors="replace") if label.exists() else path.name
