"""What a process holds of the RAM."""

import sys
from typing import Any

import psutil


def private_ram(pid: int | None = None) -> int:
    """The whole process's RAM that no file backs."""
    memory: Any = psutil.Process(pid).memory_info()
    return int(memory.private if sys.platform == "win32" else memory.rss - getattr(memory, "shared", 0))
