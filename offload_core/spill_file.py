"""A file in the cache folder that lasts only as long as its map."""

import contextlib
import errno
import functools
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import psutil
import torch

from .backends.address_space import ALIGNMENT
from .cache_folder import CACHE_VARIABLE, cache_folder
from .errors import SpillError
from .file_map import FileMap
from .scope import Scope
from .sizes import MIB, align_up, format_size

_SUFFIX = ".spill"
_CHUNK = 32 * MIB


def spill_folder() -> Path:
    return cache_folder() / "spill"


def sweep_leftovers() -> None:
    """The system removes a spill file when its process ends in any way. On Windows, a power cut can leave one."""
    for path in spill_folder().glob(f"*{_SUFFIX}"):
        with contextlib.suppress(OSError):
            if path.stat().st_mtime < psutil.boot_time():
                path.unlink()


def write_spill_file(runs: Sequence[torch.Tensor], scope: Scope) -> list[torch.Tensor]:
    """Copy runs of bytes, from any device, into one new file. Returns the same bytes on its map."""
    folder, total = spill_folder(), sum(align_up(run.numel(), ALIGNMENT) for run in runs)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _prepare_once(folder)
        if (free := shutil.disk_usage(folder).free) < total:
            raise OSError(errno.ENOSPC, f"its disk has only {format_size(free)} free")
        with tempfile.TemporaryFile(dir=folder, suffix=_SUFFIX) as file:
            offsets = _write(file, runs, total, scope)
            file_map = FileMap.of(file, path=None)
    except OSError as error:
        raise SpillError(
            f"Could not spill {format_size(total)} of weights to {folder}: {error.strerror or error}. "
            f"Nothing was changed. Make room there, or set {CACHE_VARIABLE} to another folder."
        ) from error
    return [file_map.tensor(offset, torch.uint8, run.shape) for offset, run in zip(offsets, runs, strict=True)]


def _write(file: IO[bytes], runs: Sequence[torch.Tensor], total: int, scope: Scope) -> list[int]:
    """By `write` and not through the map, where a full disk would kill the process and the pages count as its own."""
    offsets = []
    bounce = torch.empty(min(_CHUNK, total), dtype=torch.uint8, device="cpu")
    for run in runs:
        offsets.append(file.tell())
        for chunk in run.split(_CHUNK):
            on_host = chunk if chunk.device.type == "cpu" else bounce[: chunk.numel()].copy_(chunk)
            file.write(on_host.numpy().data)
            scope.advance(file.tell(), total)
        file.write(bytes(-file.tell() % ALIGNMENT))
    file.flush()
    os.fsync(file.fileno())  # Some file systems report a full disk only here, and only clean pages can leave RAM.
    return offsets


@functools.cache
def _prepare_once(folder: Path) -> None:
    sweep_leftovers()
    if sys.platform == "linux":
        import resource

        # Each file keeps two descriptors, and a state dict spilled tensor by tensor would pass the usual 1,024.
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
