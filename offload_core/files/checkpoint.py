"""Opens a safetensors file as tensors on a read-only map, refusing a damaged one at once."""

import contextlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from ...system.files import open_shared
from ..base.errors import CheckpointError
from ..base.scope import Scope
from ..base.sizes import MIB, format_size
from .file_map import FileMap, changed_error
from .file_versions import FileWatch
from .unmapped import Extent, read_extents

LARGEST_HEADER = 100 * MIB
_LENGTH_BYTES = 8
_MOST_VALUES = 4_000_000  # A tensor's entry has about ten.
MOST_DIMENSIONS = 16
_MOST_BYTES = 1 << 48
_MOST_IN_EMPTY = 1 << 28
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
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    **({"F8_E8M0": torch.float8_e8m0fnu} if hasattr(torch, "float8_e8m0fnu") else {}),
    **({"F4": torch.float4_e2m1fn_x2} if hasattr(torch, "float4_e2m1fn_x2") else {}),
}
_OTHER_FORMATS = {
    b"<": "is a web page, not a model. Download it again, from the file's own link",
    b"version https://git-lfs": "is a Git LFS pointer, not a model. Download the file that it stands for",
    b"GGUF": "is a GGUF file, not safetensors. End its name with .gguf",
    b"PK\x03\x04": "is a zip archive or a torch checkpoint, not what its name says",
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
    with opened(path) as file:
        entries, metadata = _read_contents(file, path)
        file_map = map_file(file, path, replaceable)
        tensors = {name: file_map.tensor(entry.start, entry.dtype, entry.shape) for name, entry in entries.items()}
    return Checkpoint(tensors, metadata)


def read_checkpoint(path: str | os.PathLike[str], scope: Scope) -> Checkpoint:
    """Copy the file's tensors without mapping it: into RAM or, if they do not fit, into a spill file."""
    path = Path(path)
    with opened(path) as file:
        entries, metadata = _read_contents(file, path)
        runs = read_extents(file, path, [Extent(each.start, each.end - each.start) for each in entries.values()], scope)
    with torch.inference_mode(False):
        tensors = {
            name: torch.empty(0, dtype=entry.dtype, device="cpu").set_(run.untyped_storage()).resize_(entry.shape)
            for (name, entry), run in zip(entries.items(), runs, strict=True)
        }
    return Checkpoint(tensors, metadata)


def map_file(file: BinaryIO, path: Path, replaceable: bool = False) -> FileMap:
    try:
        return FileMap.of(file, path, replaceable)
    except OSError as error:
        raise CheckpointError(f"{path} could not be mapped into memory: {error}") from error


def parsed_json(text: bytes) -> Any:
    """Raises `ValueError` also for more values than any model has. Those could take gigabytes and minutes."""
    if sum(map(text.count, (b",", b"[", b"{"))) > _MOST_VALUES:
        raise ValueError(f"it has more than {_MOST_VALUES:,} values")
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def refuse_other_formats(opening: bytes) -> None:
    """Given a file's first bytes, say what it is instead, as the rest of a sentence."""
    text = opening.removeprefix(b"\xef\xbb\xbf").lstrip()
    for signature, complaint in _OTHER_FORMATS.items():
        if text.startswith(signature):
            raise CheckpointError(complaint)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """If the file changes meanwhile, that is the error: its header may not be that of its data."""
    with open_shared(path) as file:
        watch = FileWatch(file.fileno(), path, replaceable=True)
        try:
            yield file
        except Exception:
            if not watch.has_changed():
                raise
        if watch.has_changed():
            raise changed_error(path)


def _read_contents(file: BinaryIO, path: Path) -> tuple[dict[str, _Entry], dict[str, str] | None]:
    file_bytes = os.fstat(file.fileno()).st_size
    try:
        header = _read_header(file, file_bytes)
        metadata, data_start = header.pop("__metadata__", None), file.tell()
        if not isinstance(metadata, dict | None):
            raise CheckpointError("is damaged: its metadata is not a JSON object")
        entries = {name: _read_entry(name, fields, data_start) for name, fields in header.items()}
        require_length(file_bytes, max((entry.end for entry in entries.values()), default=0))
        # Or a small file could stand for any amount of memory, once its tensors are copied.
        if sum(entry.end - entry.start for entry in entries.values()) > file_bytes - data_start:
            raise CheckpointError("is damaged: its tensors overlap")
    except CheckpointError as error:
        raise CheckpointError(f"{path} {error}.") from None
    return entries, metadata


def _read_header(file: BinaryIO, file_bytes: int) -> dict[str, Any]:
    opening = file.read(64)
    header_bytes = int.from_bytes(opening[:_LENGTH_BYTES], "little")
    if header_bytes > LARGEST_HEADER:
        refuse_other_formats(opening)
        raise CheckpointError(
            f"is not safetensors, or is damaged: its header claims {header_bytes:,} bytes, "
            f"and the limit is {format_size(LARGEST_HEADER)}"
        )
    require_length(file_bytes, _LENGTH_BYTES + header_bytes)
    file.seek(_LENGTH_BYTES)
    try:
        header = parsed_json(file.read(header_bytes))
    except ValueError as error:
        raise CheckpointError(f"is damaged: its header is not a JSON object that can be read ({error})") from None
    if not isinstance(header, dict):
        raise CheckpointError("is damaged: its header is not a JSON object")
    return header


def _read_entry(name: str, fields: Any, data_start: int) -> _Entry:
    match fields:
        case {"dtype": str(dtype_name), "shape": [*shape], "data_offsets": [int(start), int(end)]} if (
            0 <= start < _MOST_BYTES and _is_possible(shape)
        ):
            if dtype_name not in DTYPES:
                raise CheckpointError(f"stores {name!r:.200} as {dtype_name!r:.50}, a type that cannot be read")
            if dtype_name == "F4":
                shape = _in_pairs(name, shape)
            if math.prod(shape) * DTYPES[dtype_name].itemsize == end - start:
                return _Entry(DTYPES[dtype_name], shape, data_start + start, data_start + end)
    raise CheckpointError(f"is damaged: the header's entry for {name!r:.200} does not describe a tensor")


def _in_pairs(name: str, shape: list[int]) -> list[int]:
    """The header counts values of 4 bits, and torch counts pairs of them along the last dimension."""
    if not shape or shape[-1] % 2:
        raise CheckpointError(f"stores {name!r:.200} as F4 with an odd length of rows, which torch cannot hold")
    return [*shape[:-1], shape[-1] // 2]


def _is_possible(shape: list[Any]) -> bool:
    if len(shape) > MOST_DIMENSIONS or not all(type(length) is int and 0 <= length < _MOST_BYTES for length in shape):
        return False
    # The file's length does not bound an empty tensor's other dimensions, and a loader sizes its model by them.
    return all(shape) or math.prod(filter(None, shape)) <= _MOST_IN_EMPTY


def require_length(file_bytes: int, needed: int) -> None:
    if file_bytes < needed:
        raise CheckpointError(
            f"is cut short: it has {file_bytes:,} bytes and needs {needed - file_bytes:,} more. Download it again"
        )
