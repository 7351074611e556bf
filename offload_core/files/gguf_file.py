"""Opens a GGUF file as runs of bytes on a read-only map, refusing a damaged one at once."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..base.errors import CheckpointError
from ..base.scope import Scope
from .checkpoint import MOST_DIMENSIONS, map_file, opened, refuse_other_formats, require_length
from .file_map import reading
from .unmapped import Extent, read_extents

PLAIN_KINDS = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
}

_MAGIC, _SMALLEST_FILE = b"GGUF", 24


class GgufTensor(NamedTuple):
    kind: str  # Such as F16 or Q4_K.
    shape: tuple[int, ...]
    data: torch.Tensor  # Its bytes.

    def as_numbers(self) -> torch.Tensor:
        """A view of one of the `PLAIN_KINDS`."""
        return self.data.view(PLAIN_KINDS[self.kind]).view(self.shape).detach()


class GgufFile(NamedTuple):
    tensors: dict[str, GgufTensor]
    field: Callable[[str], Any]  # A value of its metadata, or None.


def is_gguf(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(".gguf")


def open_gguf(path: Path, replaceable: bool = False, copying: Scope | None = None) -> GgufFile:
    """No weight is read, unless `copying` watches their copy into RAM or a spill file."""
    from .gguf_reader import Reader  # The package takes a while to import, and few workflows need it.

    with opened(path) as file:
        try:
            if not _MAGIC.startswith((opening := file.read(64))[: len(_MAGIC)]):
                refuse_other_formats(opening)
                raise CheckpointError("is not a GGUF file. If it is safetensors, end its name with .safetensors")
            require_length(os.fstat(file.fileno()).st_size, _SMALLEST_FILE)
        except CheckpointError as error:
            raise CheckpointError(f"{path} {error}.") from None
        file_map = map_file(file, path, replaceable)
        try:
            reader = Reader(file, file_map)
            shapes = [_shape_of(each, reader.value(f"comfy.gguf.orig_shape.{each.name}")) for each in reader.tensors]
            if reader.value("split.count") not in (None, 0, 1):
                raise CheckpointError("is one of several pieces. Join them with `llama-gguf-split --merge`")
        except CheckpointError as error:
            raise CheckpointError(f"{path} {error}.") from None
        extents = [Extent(each.data_offset, each.n_bytes) for each in reader.tensors]
        if copying is None:
            runs = [file_map.tensor(offset, torch.uint8, [nbytes]) for offset, nbytes in extents]
        else:
            runs = read_extents(file, path, extents, copying)

    def field(key: str) -> Any:
        with reading([file_map]):
            return reader.value(key)

    described = zip(reader.tensors, shapes, runs, strict=True)
    return GgufFile({each.name: GgufTensor(each.tensor_type.name, shape, run) for each, shape, run in described}, field)


def _shape_of(tensor: Any, original: Any) -> tuple[int, ...]:
    """A converter reshapes a tensor whose rows would not fill whole blocks, and notes what it was."""
    if original is None:
        return tuple(reversed(tensor.shape.tolist()))
    is_shape = isinstance(original, list) and len(original) <= MOST_DIMENSIONS
    if not (
        is_shape
        and all(type(each) is int and each > 0 for each in original)
        and math.prod(original) == tensor.n_elements
    ):
        raise CheckpointError(f"is damaged: the original shape of {tensor.name!r:.200} does not fit its values")
    return tuple(original)
