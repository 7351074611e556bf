"""Where Spillway keeps what it writes."""

import os
from pathlib import Path

CACHE_VARIABLE = "SPILLWAY_CACHE_DIR"


def cache_folder() -> Path:
    """Not the temp folder, which is often in RAM. Windows' `set` keeps the quotes around a path."""
    chosen = os.environ.get(CACHE_VARIABLE, "").strip().strip('"')
    return Path(chosen).expanduser() if chosen else Path.home() / ".cache" / "spillway"
