"""Where Spillway keeps what it writes."""

from pathlib import Path

from ...system.files import reachable
from .variables import variable, what_sets

CACHE_VARIABLE = "SPILLWAY_CACHE_DIR"
_LONGEST_NAME_INSIDE = 80


def cache_folder() -> Path:
    """Not the temp folder, which is often in RAM. Windows' `set` keeps the quotes around a path."""
    chosen = variable(CACHE_VARIABLE).strip('"')
    folder = Path(chosen).expanduser() if chosen else Path.home() / ".cache" / "spillway"
    return reachable(folder, adding=_LONGEST_NAME_INSIDE)


def advice_when_full() -> str:
    return f"Make room there, or set {what_sets(CACHE_VARIABLE, 'Cache folder')} to another folder."
