"""One file of the cache: safetensors, with a version and a checksum in its metadata."""

import json
import os
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from ..checkpoint import DTYPES, open_checkpoint
from ..errors import CheckpointError
from ..file_reads import SECTOR
from ..layout import raw_bytes
from ..scope import Scope
from ..sizes import align_up

VERSION = "1"
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_LENGTH_BYTES = 8
_MOST_PARTS = 4
_LONGEST_ENTRY = 160  # Beside its layer's name.


def header_bytes(layers: Sequence[str]) -> int:
    """The header is written last, into this much space."""
    return align_up(sum(_MOST_PARTS * (len(json.dumps(layer)) + _LONGEST_ENTRY) for layer in layers), SECTOR)


def write(path: Path, layers: Sequence[str], tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    """It holds one tensor at a time, and returns once the file is on the disk."""
    header: dict[str, object] = {}
    start, end, checksum = header_bytes(layers), 0, 0
    with path.open("wb") as file:
        file.seek(start)
        for name, tensor in tensors:
            file.write(raw_bytes(tensor).numpy().data)
            offsets, end, checksum = [end, end + tensor.nbytes], end + tensor.nbytes, _summed(checksum, name, tensor)
            header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
        header["__metadata__"] = {"spillway_version": VERSION, "crc32": str(checksum)}
        text = json.dumps(header).encode().ljust(start - _LENGTH_BYTES)
        file.seek(0)
        file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        file.flush()
        os.fsync(file.fileno())


def read(path: Path, verify: bool, scope: Scope) -> dict[str, torch.Tensor]:
    tensors, metadata = open_checkpoint(path, replaceable=True)
    if not isinstance(metadata, dict) or metadata.get("spillway_version") != VERSION:
        raise CheckpointError(f"{path} is not in version {VERSION} of the cache's format.")
    if verify:
        checksum = 0
        for name, tensor in tensors.items():
            scope.checkpoint()
            checksum = _summed(checksum, name, tensor)
        if str(checksum) != metadata.get("crc32"):
            raise CheckpointError(f"{path} is damaged: its checksum is wrong.")
    return tensors


def _summed(checksum: int, name: str, tensor: torch.Tensor) -> int:
    description = json.dumps([name, _DTYPE_NAMES[tensor.dtype], list(tensor.shape)]).encode()
    return zlib.crc32(raw_bytes(tensor).numpy().data, zlib.crc32(description, checksum))
