"""Makes this machine one with less RAM, for a server that is started meanwhile."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from unittest import mock

import psutil

from spillway.offload_core.base.sizes import GIB
from spillway.offload_core.base.system_ram import anonymous_pages

DESKTOP_BYTES = 3 * GIB
# ComfyUI and Spillway both size their margins by the total. What is available is really so little.
_SMALLER_TOTAL = """
import psutil

whole = psutil.virtual_memory
psutil.virtual_memory = lambda: whole()._replace(total={total})
"""


def drop_from_cache(paths: Iterable[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def with_ram(total_bytes: int) -> Iterator[None]:
    """This process holds the rest, and a desktop's share. The machine must have no swap."""
    if psutil.swap_memory().total:
        raise RuntimeError("Turn swap off, or the RAM that the benchmark holds would go there.")
    if (excess := psutil.virtual_memory().available - (total_bytes - DESKTOP_BYTES)) <= 0:
        raise RuntimeError(f"This case needs more than {(total_bytes - DESKTOP_BYTES) / GIB:.0f} GiB of available RAM.")
    held = anonymous_pages(excess)
    held[::4096].fill_(1)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(_SMALLER_TOTAL.format(total=total_bytes), encoding="utf-8")
        search_path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        with mock.patch.dict(os.environ, PYTHONPATH=search_path):
            yield
