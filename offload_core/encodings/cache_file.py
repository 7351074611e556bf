"""One file of the cache: safetensors, with a checksum for every sector of its data."""

import json
import os
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ..base.errors import CheckpointError
from ..base.layout import raw_bytes
from ..base.sizes import align_up
from ..files.checkpoint import DTYPES, open_checkpoint
from ..files.checksums import SUM_BYTES, Checksums, sector_sums
from ..files.file_map import FileMap, locate
from ..files.file_reads import SECTOR
from ..files.unmapped import Extent

VERSION = 2
_SUMS = "checksums"  # Every other tensor's name has a dot.
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_LENGTH_BYTES = 8
_MOST_PARTS = 4
_LONGEST_ENTRY = 160  # Beside its layer's name.
_METADATA_BYTES = 256

MenderFor = Callable[[Mapping[str, Extent]], Callable[[FileMap, list[int]], None]]


class CacheFile(NamedTuple):
    tensors: dict[str, torch.Tensor]
    file_map: FileMap
    data: Extent  # The sectors that the checksums cover.


def file_bytes(layers: Sequence[str], data_bytes: int) -> int:
    return _header_bytes(layers) + align_up(data_bytes, SECTOR) // SECTOR * (SECTOR + SUM_BYTES) + SUM_BYTES


def write(path: Path, layers: Sequence[str], tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    """It holds one tensor at a time, and returns once the file is on the disk."""
    header: dict[str, object] = {}
    start, sums, described = _header_bytes(layers), _RunningSums(), []
    with path.open("wb") as file:

        def append(name: str, tensor: torch.Tensor) -> None:
            offset = file.tell()
            file.write(raw_bytes(tensor).numpy().data)
            offsets = [offset - start, file.tell() - start]
            header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
            described.append(_description(name, tensor, offset))

        file.seek(start)
        for name, tensor in tensors:
            append(name, tensor)
            sums.add(raw_bytes(tensor).numpy().data)
        # safetensors allows no gaps, so the zeros that fill the last sector belong to this tensor.
        padding = bytes(-file.tell() % SECTOR)
        sums.add(memoryview(padding))
        ending = bytearray(padding + sums.encoded + (len(sums.encoded) // SUM_BYTES).to_bytes(SUM_BYTES, "little"))
        append(_SUMS, torch.frombuffer(ending, dtype=torch.uint8))
        header["__metadata__"] = {"spillway_version": str(VERSION), "crc32": _crc(described, ending)}
        text = json.dumps(header).encode().ljust(start - _LENGTH_BYTES)
        file.seek(0)
        file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        file.flush()
        os.fsync(file.fileno())


def read(path: Path, mender_for: MenderFor) -> CacheFile:
    """Check the header and the checksums themselves. The data is checked by whoever first reads it."""
    tensors, metadata = open_checkpoint(path, replaceable=True)
    if metadata is None or metadata.get("spillway_version") != str(VERSION):
        raise CheckpointError(f"{path} is not in version {VERSION} of the cache's format.")
    spans = {name: span for name, tensor in tensors.items() if (span := locate(tensor)) is not None}
    if _SUMS not in spans or len(spans) < len(tensors):
        raise CheckpointError(f"{path} is damaged: its header is wrong.")
    (file_map, ending_offset), ending = spans[_SUMS], bytearray(tensors[_SUMS].nbytes)
    file_map.read_into(ending_offset, memoryview(ending), len(ending))
    described = [_description(name, tensor, spans[name].offset) for name, tensor in tensors.items()]
    if _crc(described, ending) != metadata.get("crc32"):
        raise CheckpointError(f"{path} is damaged: its checksum is wrong.")
    del tensors[_SUMS]
    count = int.from_bytes(ending[-SUM_BYTES:], "little")
    sums = np.frombuffer(ending, dtype="<u8", count=count, offset=len(ending) - (count + 1) * SUM_BYTES)
    data = Extent(align_up(ending_offset, SECTOR) - count * SECTOR, count * SECTOR)
    extents = {name: Extent(spans[name].offset, tensor.nbytes) for name, tensor in tensors.items()}
    file_map.checksums = Checksums(data.offset, sums, mender_for(extents))
    return CacheFile(tensors, file_map, data)


class _RunningSums:
    """Computes the sector checksums of bytes that come in runs of any length."""

    def __init__(self) -> None:
        self.encoded = bytearray()
        self._open_sector = b""

    def add(self, data: memoryview) -> None:
        lead = min(len(data), -len(self._open_sector) % SECTOR)
        end = len(data) - (len(data) - lead) % SECTOR
        self._open_sector += data[:lead]
        if len(self._open_sector) == SECTOR:
            self.encoded += sector_sums(self._open_sector).tobytes()
            self._open_sector = b""
        self.encoded += sector_sums(data[lead:end]).tobytes()
        self._open_sector += data[end:]


def _header_bytes(layers: Sequence[str]) -> int:
    """The space to leave for the header, which is written last."""
    entries = sum(_MOST_PARTS * (len(json.dumps(layer)) + _LONGEST_ENTRY) for layer in layers)
    return align_up(entries + _METADATA_BYTES, SECTOR)


def _description(name: str, tensor: torch.Tensor, offset: int) -> object:
    return [name, _DTYPE_NAMES[tensor.dtype], list(tensor.shape), offset]


def _crc(described: list[object], ending: bytearray) -> str:
    return str(zlib.crc32(ending, zlib.crc32(json.dumps(described).encode())))
