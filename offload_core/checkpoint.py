"""Opens a safetensors file as tensors on a read-only map, refusing a damaged one at once."""

import json
import math
import os
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from .errors import CheckpointError
from .file_map import FileMap
from .sizes import MIB, format_size

LARGEST_HEADER = 100 * MIB
_LENGTH_BYTES = 8
DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
    **({"F8_E8M0": torch.float8_e8m0fnu} if hasattr(torch, "float8_e8m0fnu") else {}),
}
_OTHER_FORMATS = {
    b"<": "is a web page, not a model. Download it again, from the file's own link",
    b"version https://git-lfs": "is a Git LFS pointer, not a model. Download the file that it stands for",
    b"GGUF": "is a GGUF file, not safetensors",
    b"PK\x03\x04": "is a zip archive or a torch checkpoint, not safetensors",
}


class Checkpoint(NamedTuple):
    tensors: dict[str, torch.Tensor]
    metadata: dict[str, str] | None


class _Entry(NamedTuple):
    dtype: torch.dtype
    shape: list[int]
    start: int
    end: int


def open_checkpoint(path: str | os.PathLike[str], replaceable: bool = False) -> Checkpoint:
    """Map the file. No weight is read, and the map lasts as long as any of its tensors."""
    path = Path(path)
    with path.open("rb") as file:
        file_bytes = os.fstat(file.fileno()).st_size
        try:
            header = _read_header(file, file_bytes)
            metadata = header.pop("__metadata__", None)
            entries = {name: _read_entry(name, fields, file.tell()) for name, fields in header.items()}
            _require_length(file_bytes, max((entry.end for entry in entries.values()), default=0))
        except CheckpointError as error:
            raise CheckpointError(f"{path} {error}.") from None
        try:
            file_map = FileMap.of(file, path, replaceable)
        except OSError as error:
            raise CheckpointError(f"{path} could not be mapped into memory: {error}") from error
    tensors = {name: file_map.tensor(entry.start, entry.dtype, entry.shape) for name, entry in entries.items()}
    return Checkpoint(tensors, metadata)


def _read_header(file: BinaryIO, file_bytes: int) -> dict[str, Any]:
    opening = file.read(64)
    header_bytes = int.from_bytes(opening[:_LENGTH_BYTES], "little")
    if header_bytes > LARGEST_HEADER:
        text = opening.removeprefix(b"\xef\xbb\xbf").lstrip()
        for signature, complaint in _OTHER_FORMATS.items():
            if text.startswith(signature):
                raise CheckpointError(complaint)
        raise CheckpointError(
            f"is not safetensors, or is damaged: its header claims {header_bytes:,} bytes, "
            f"and the limit is {format_size(LARGEST_HEADER)}"
        )
    _require_length(file_bytes, _LENGTH_BYTES + header_bytes)
    file.seek(_LENGTH_BYTES)
    try:
        header = json.loads(file.read(header_bytes))
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise CheckpointError("is damaged: its header is not a JSON object")
    return header


def _read_entry(name: str, fields: Any, data_start: int) -> _Entry:
    match fields:
        case {"dtype": str(dtype_name), "shape": [*shape], "data_offsets": [int(start), int(end)]} if (
            start >= 0 and all(type(length) is int and 0 <= length < 1 << 48 for length in shape)
        ):
            if dtype_name not in DTYPES:
                raise CheckpointError(f"stores {name!r} as {dtype_name!r}, a type that cannot be read")
            if math.prod(shape) * DTYPES[dtype_name].itemsize == end - start:
                return _Entry(DTYPES[dtype_name], shape, data_start + start, data_start + end)
    raise CheckpointError(f"is damaged: the header's entry for {name!r} does not describe a tensor")


def _require_length(file_bytes: int, needed: int) -> None:
    if file_bytes < needed:
        raise CheckpointError(
            f"is cut short: it has {file_bytes:,} bytes and needs {needed - file_bytes:,} more. Download it again"
        )
