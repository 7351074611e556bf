"""A file in the cache folder that lasts only as long as its map."""

import contextlib
import errno
import functools
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import psutil
import torch

from ...system.files import unnamed_file
from ..base.cache_folder import advice_when_full, cache_folder
from ..base.errors import SpillError
from ..base.scope import Scope
from ..base.sizes import ALIGNMENT, MIB, align_up, format_size
from .cache_entries import make_room_on_disk
from .file_map import FileMap

_SUFFIX = ".spill"
_CHUNK = 32 * MIB


def spill_folder() -> Path:
    return cache_folder() / "spill"


def sweep_leftovers() -> None:
    """Delete the spill files that a power cut has left on Windows. Otherwise they go with their process."""
    for path in spill_folder().glob(f"*{_SUFFIX}"):
        with contextlib.suppress(OSError):
            if path.stat().st_mtime < psutil.boot_time():
                path.unlink()


def write_spill_file(runs: Sequence[torch.Tensor], scope: Scope) -> list[torch.Tensor]:
    """Copy runs of bytes, from any device, into one new file. Returns the same bytes on its map."""
    sizes = [run.numel() for run in runs]
    bounce = torch.empty(min(_CHUNK, max(sizes)), dtype=torch.uint8, device="cpu")

    def on_host(run: torch.Tensor) -> Iterator[torch.Tensor]:
        for chunk in run.split(_CHUNK):
            yield chunk if chunk.device.type == "cpu" else bounce[: chunk.numel()].copy_(chunk)

    return write_spill_chunks(sizes, map(on_host, runs), scope)


def write_spill_chunks(
    sizes: Sequence[int], runs: Iterable[Iterable[torch.Tensor]], scope: Scope
) -> list[torch.Tensor]:
    """The same for runs that come as chunks on the host. Each chunk may overwrite the one before."""
    folder, total = spill_folder(), sum(align_up(nbytes, ALIGNMENT) for nbytes in sizes)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _prepare_once(folder)
        if (free := make_room_on_disk(folder, total)) < total:
            raise OSError(errno.ENOSPC, f"its disk has only {format_size(free)} free")
        with unnamed_file(folder, _SUFFIX) as file:
            offsets = _write(file, runs, total, scope)
            file_map = FileMap.of(file, path=None)
    except OSError as error:
        raise SpillError(
            f"Could not spill {format_size(total)} of weights to {folder}: {error.strerror or error}. "
            f"Nothing was changed. {advice_when_full()}"
        ) from error
    return [file_map.tensor(offset, torch.uint8, [nbytes]) for offset, nbytes in zip(offsets, sizes, strict=True)]


def _write(file: IO[bytes], runs: Iterable[Iterable[torch.Tensor]], total: int, scope: Scope) -> list[int]:
    """Write by system calls. Through a map, a full disk would kill the process, and the pages count as its own."""
    offsets = []
    for run in runs:
        offsets.append(file.tell())
        for chunk in run:
            file.write(chunk.numpy().data)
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
