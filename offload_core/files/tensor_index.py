"""Finds a tensor in models' files by its shape and values, since loaders rename keys as they like."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from ..base.errors import CheckpointError
from ..base.layout import have_equal_bytes, raw_bytes
from .checkpoint import open_checkpoint
from .file_map import FileMap, locate
from .gguf_file import PLAIN_KINDS, is_gguf, open_gguf

_SAMPLE_VALUES = 32
_VALUES_COMPARED_AT_ONCE = 1 << 22


def files_holding(parts: Sequence[torch.Tensor], paths: Sequence[str]) -> list[str]:
    """The fewest of the files that seem to hold these tensors. Two quantizations of one model have many in common."""
    hits, chosen = {}, []
    for path in paths:
        index = TensorIndex([path])
        hits[path] = {number for number, part in enumerate(parts) if index.alike(part)}
    while hits and (found := hits[best := max(hits, key=lambda path: len(hits[path]))]):
        chosen.append(best)
        hits = {path: own - found for path, own in hits.items()}
    return chosen


class TensorIndex:
    def __init__(self, paths: Sequence[str]) -> None:
        self._by_shape: dict[torch.Size, list[torch.Tensor]] = {}
        self._by_sample: dict[tuple[torch.Size, torch.dtype], dict[bytes, list[torch.Tensor]]] = {}
        self._files: set[FileMap] = set()
        for path in paths:
            with contextlib.suppress(CheckpointError, OSError):  # Its weights then stay in RAM.
                for tensor in _matrices_in(path):
                    if span := locate(tensor):
                        self._by_shape.setdefault(tensor.shape, []).append(tensor)
                        self._files.add(span.file_map)

    def __bool__(self) -> bool:
        return bool(self._by_shape)

    def require_unchanged(self) -> None:
        for file_map in self._files:
            file_map.require_unchanged()

    def find(self, part: torch.Tensor, may_cast: bool) -> torch.Tensor:
        """A tensor on a file's map that equals this one to the bit, perhaps after a cast. Else the tensor itself."""
        for tensor in self.alike(part):
            pairs = zip(_chunks(tensor), _chunks(part), strict=True)
            if (may_cast or tensor.dtype == part.dtype) and all(
                have_equal_bytes(stored.to(held.device).to(held.dtype), held) for stored, held in pairs
            ):
                return tensor
        return part

    def alike(self, part: torch.Tensor) -> Sequence[torch.Tensor]:
        """Those of its shape that start with its values."""
        if part.shape not in self._by_shape or not part.is_contiguous():
            return ()
        if (key := (part.shape, part.dtype)) not in self._by_sample:
            samples: dict[bytes, list[torch.Tensor]] = {}
            for tensor in self._by_shape[part.shape]:
                if tensor.dtype == part.dtype or (tensor.is_floating_point() and part.is_floating_point()):
                    samples.setdefault(_sample(tensor, part.dtype), []).append(tensor)
            self._by_sample[key] = samples
        return self._by_sample[key].get(_sample(part, part.dtype), ())


def _matrices_in(path: str) -> list[torch.Tensor]:
    """All of two or more dimensions. A quantized one of a GGUF file is its run of bytes."""
    if not is_gguf(path):
        return [each for each in open_checkpoint(path, replaceable=True).tensors.values() if each.dim() > 1]
    stored = (each for each in open_gguf(Path(path), replaceable=True).tensors.values() if len(each.shape) > 1)
    return [each.as_numbers() if each.kind in PLAIN_KINDS else each.data for each in stored]


def _sample(tensor: torch.Tensor, dtype: torch.dtype) -> bytes:
    return raw_bytes(tensor.detach().view(-1)[:_SAMPLE_VALUES].to("cpu", dtype)).numpy().tobytes()


def _chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    yield from tensor.detach().view(-1).split(_VALUES_COMPARED_AT_ONCE)
