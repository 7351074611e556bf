"""A GGUF file's tensors as weights, which stay in the file's own blocks until a layer needs them."""

import functools
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...kernels.gguf import reference
from ...kernels.gguf.blocks import FORMATS
from ...kernels.gguf.launcher import TARGET_TYPES, Gguf
from ..base.layout import is_plain
from ..files.file_map import files_of, reading
from ..files.gguf_file import PLAIN_KINDS, GgufTensor
from .base import Parts
from .on_card import is_nvidia, kernels_or_none
from .tensor import EncodedWeight, Spec

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GgufBlocks:
    """Its one part is `blocks`, the tensor's bytes."""

    kind: str
    interleaved_heads: int = 0  # llama.cpp interleaves the two halves of each attention head's rows.

    @property
    def name(self) -> str:
        return f"GGUF {self.kind}"

    def scratch_bytes(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> int:
        count = math.prod(shape)
        working = reference.decoding_bytes(count) if kernels_for(device) is None else 0
        return count * dtype.itemsize * (2 if self.interleaved_heads else 1) + working

    def decode(self, parts: Parts, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        data = parts["blocks"]
        data = data if is_plain(data) else data.clone()  # A placeholder would be served anew for every slice.
        if data.is_cpu:  # A merge or a save decodes it where it lies in its file.
            with reading(files_of([data])):
                values = self._decode(data, shape, dtype)
        else:
            values = self._decode(data, shape, dtype)
        return in_halves(values, self.interleaved_heads) if self.interleaved_heads else values

    def _decode(self, data: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if self.kind in FORMATS:
            kernels = kernels_for(data.device)
            if kernels is None or dtype not in TARGET_TYPES:
                return reference.decode(data, FORMATS[self.kind], shape, dtype)
            return kernels.decode(data, self.kind, shape, dtype)
        if self.kind in PLAIN_KINDS:
            return GgufTensor(self.kind, shape, data).as_numbers().to(dtype, copy=True)
        return _by_the_package(data.cpu().numpy(), self.kind).view(shape).to(dtype).to(data.device)


def tensor_of(
    stored: GgufTensor, dtype: torch.dtype, interleaved_heads: int = 0, as_blocks: bool = False
) -> torch.Tensor:
    """A view of the bytes if those are ordinary numbers in order, or else an `EncodedWeight` of this type.

    Raises `NotImplementedError` if nothing can decode them.
    """
    kind, shape, data = stored
    if kind in PLAIN_KINDS and not (interleaved_heads or as_blocks):
        return stored.as_numbers()
    if kind not in FORMATS and kind not in PLAIN_KINDS:
        _require_decoder(kind)
    return EncodedWeight(Spec(GgufBlocks(kind, interleaved_heads), shape, dtype, None), {"blocks": data})


def gguf_kind(tensor: torch.Tensor) -> str | None:
    encoding = tensor.spec.encoding if isinstance(tensor, EncodedWeight) else None
    return encoding.kind if isinstance(encoding, GgufBlocks) else None


def with_gguf_spec(tensor: Any, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None) -> EncodedWeight:
    """The same blocks, read as another shape or type."""
    spec = tensor.spec._replace(encoded_shape=tuple(shape or tensor.shape), dtype=dtype or tensor.dtype)
    return EncodedWeight(spec, tensor.parts)


def gguf_rows(table: Any, indices: torch.Tensor) -> torch.Tensor:
    """Some rows of a table, still in their blocks."""
    (rows, columns), data = table.spec.encoded_shape, table.parts["blocks"]
    if columns % block_sizes(gguf_kind(table))[0]:  # It was reshaped, and its blocks span rows.
        return table.decoded()[indices]  # type: ignore[no-any-return]
    spec = table.spec._replace(encoded_shape=(len(indices), columns))
    return EncodedWeight(spec, {"blocks": data.view(rows, -1).index_select(0, indices).flatten()})


def in_halves(rows: torch.Tensor, heads: int) -> torch.Tensor:
    """Undo llama.cpp's interleaving: each head's even rows, and then its odd ones."""
    return rows.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)  # type: ignore[no-any-return]


@functools.cache
def kernels_for(device: torch.device) -> Gguf | None:
    """None means the torch reference."""
    obstacle = None if is_nvidia(device, (7, 5)) else "the kernels need an RTX 20 card or newer"
    return kernels_or_none(Gguf, "GGUF weights", device, obstacle)


@functools.cache
def _require_decoder(kind: str) -> None:
    _by_the_package(torch.zeros(block_sizes(kind)[1], dtype=torch.uint8).numpy(), kind)
    logger.warning("Spillway: GGUF's %s has no kernel, so the CPU decodes it at every use, which is slow.", kind)


def block_sizes(kind: Any) -> tuple[int, int]:
    """In values, and in bytes."""
    import gguf

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]


def _by_the_package(data: Any, kind: str) -> torch.Tensor:
    import gguf

    nbytes = block_sizes(kind)[1]
    # It takes 16 rows at a time, so long ones are quicker.
    rows = data.reshape(-1, math.gcd(len(data) // nbytes, 256) * nbytes)
    return torch.from_numpy(gguf.dequantize(rows, gguf.GGMLQuantizationType[kind]))
