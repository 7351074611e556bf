"""Reads parts of a file without mapping it: into RAM, or into a spill file."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import torch

from ..base.errors import CheckpointError
from ..base.scope import Scope
from ..base.sizes import MIB
from ..base.system_ram import fits_in_ram
from .file_map import changed_error
from .file_reads import read_at
from .spill_file import write_spill_chunks

_CHUNK = 32 * MIB


class Extent(NamedTuple):
    offset: int
    nbytes: int


def read_extents(file: IO[bytes], path: Path, extents: Sequence[Extent], scope: Scope) -> list[torch.Tensor]:
    """Read each extent into a byte tensor of its own. They go to a spill file unless they all fit in RAM."""
    sizes = [extent.nbytes for extent in extents]

    def fill(target: torch.Tensor, offset: int) -> torch.Tensor:
        rest = target.numpy().data
        while rest:
            try:
                count = read_at(file.fileno(), offset, rest, cached=True)
            except OSError as error:
                raise CheckpointError(f"{path} could not be read: {error.strerror or error}.") from error
            if not count:
                raise changed_error(path)
            offset, rest = offset + count, rest[count:]
        return target

    def chunks(extent: Extent) -> Iterator[torch.Tensor]:
        for start in range(0, extent.nbytes, _CHUNK):
            yield fill(bounce[: min(_CHUNK, extent.nbytes - start)], extent.offset + start)

    with torch.inference_mode(False):
        if any(sizes) and not fits_in_ram(sum(sizes)):
            bounce = torch.empty(min(_CHUNK, max(sizes)), dtype=torch.uint8, device="cpu")
            return write_spill_chunks(sizes, map(chunks, extents), scope)
        copies = []
        for offset, nbytes in extents:
            scope.checkpoint()
            copies.append(fill(torch.empty(nbytes, dtype=torch.uint8, device="cpu"), offset))
        return copies
