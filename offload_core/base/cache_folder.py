"""Where Spillway keeps what it writes."""

from pathlib import Path

from .variables import variable

CACHE_VARIABLE = "SPILLWAY_CACHE_DIR"


def cache_folder() -> Path:
    """Not the temp folder, which is often in RAM. Windows' `set` keeps the quotes around a path."""
    chosen = variable(CACHE_VARIABLE).strip('"')
    return Path(chosen).expanduser() if chosen else Path.home() / ".cache" / "spillway"
