"""The RAM that this process may use: the machine's, or less inside a container."""

import contextlib
import mmap
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil
import torch

from ...system.pages import committable_bytes
from .sizes import AUTO, GIB, Size, align_up

MEMBERSHIP = Path("/proc/self/cgroup")
CONTROL_GROUPS = Path("/sys/fs/cgroup")


class Ram(NamedTuple):
    total: int
    available: int  # The page cache counts as available.
    committable: int = sys.maxsize  # What is left of Windows' commit limit, for private and locked memory.

    @property
    def for_private_use(self) -> int:
        return min(self.available, self.committable)


class _Controller(NamedTuple):
    folder: str
    limit_file: str
    usage_file: str
    stat_prefix: str


# By the controller's name in the membership file. Version 2 of control groups leaves that empty.
_CONTROLLERS = {
    "": _Controller("", "memory.max", "memory.current", ""),
    "memory": _Controller("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def system_ram() -> Ram:
    machine = psutil.virtual_memory()
    readings = [Ram(machine.total, machine.available), *_group_limits(machine.total)]
    return Ram(min(each.total for each in readings), min(each.available for each in readings), committable_bytes())


def _group_limits(machine_bytes: int) -> Iterator[Ram]:
    """A limit on any group above ours binds too, and a container may see only the top of its own path."""
    if sys.platform != "linux" or not MEMBERSHIP.exists():
        return
    for line in MEMBERSHIP.read_text(encoding="utf-8").splitlines():
        _, names, path = line.split(":", 2)
        own = PurePosixPath(path.lstrip("/"))
        for controller in (_CONTROLLERS[name] for name in names.split(",") if name in _CONTROLLERS):
            for group in (own, *own.parents):
                folder = CONTROL_GROUPS / controller.folder / group
                # A group without a limit has no such file, or says "max".
                with contextlib.suppress(OSError, ValueError):
                    limit = int((folder / controller.limit_file).read_bytes())
                    if limit < machine_bytes:
                        yield Ram(limit, max(0, limit - _unreclaimable_bytes(folder, controller)))


def _unreclaimable_bytes(folder: Path, controller: _Controller) -> int:
    stats = dict(line.split() for line in (folder / "memory.stat").read_text(encoding="ascii").splitlines())
    cached = sum(int(stats.get(controller.stat_prefix + name, 0)) for name in ("active_file", "inactive_file"))
    return int((folder / controller.usage_file).read_bytes()) - cached


def headroom(total_bytes: int) -> int:
    """What is left to the system and to the rest of this process."""
    return min(max(2 * GIB, total_bytes // 10), total_bytes // 4)


def fits_in_ram(nbytes: int, budget: Size = AUTO) -> bool:
    """Whether a model's weights may be brought into RAM, where they are not yet."""
    ram = system_ram()
    cap = budget.resolve(ram.total)
    return nbytes <= ram.for_private_use - headroom(ram.total) and (cap is None or nbytes <= cap)


def anonymous_pages(nbytes: int) -> torch.Tensor:
    """A byte tensor on its own memory map, which is freed with it. torch's page-locked pool keeps what it gets."""
    if sys.platform == "linux":
        pages = mmap.mmap(-1, align_up(nbytes, mmap.PAGESIZE), flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # Some kernels have no huge pages.
            pages.madvise(mmap.MADV_HUGEPAGE)
    else:
        pages = mmap.mmap(-1, align_up(nbytes, mmap.PAGESIZE))
    with torch.inference_mode(False):
        return torch.frombuffer(pages, dtype=torch.uint8)
