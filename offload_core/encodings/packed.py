"""A weight that crosses the link and rests in VRAM packed, and is itself again for each use."""

import functools
from collections.abc import Sequence

import torch

from ..layout import Layout, plain_parts
from ..source import Source
from .base import Packing, Parts


def bulk_of(tensor: torch.Tensor) -> torch.Tensor:
    """The part worth packing: a plain tensor itself, or a quantized one's values."""
    return max(plain_parts(tensor), key=lambda part: part.nbytes)


class Packed:
    """`tensors` are what travels: the packed bulk, of type `dtype`, and then a quantized weight's other parts."""

    def __init__(
        self, name: str, stored: torch.Tensor, dtype: torch.dtype, packing: Packing, parts: Parts, device: torch.device
    ) -> None:
        bulk, layout, own_parts = bulk_of(stored), Layout([stored]), plain_parts(stored)
        self._index = next(index for index, part in enumerate(own_parts) if part is bulk)
        self._wrapping = None if bulk is stored else layout
        *_, shape, stride = layout.parts[self._index]
        empty = functools.partial(torch.empty_strided, shape, stride, dtype=dtype, device=device)
        # An inference tensor would have to be copied to carry `requires_grad`.
        self._empty = torch.inference_mode(False)(empty) if stored.requires_grad else empty
        self._decode, working_bytes = packing.decoder(parts, bulk.numel(), dtype, device)
        self.packing = packing
        self.dtype = dtype
        self.is_cast = dtype != bulk.dtype
        self.tensors = [*parts.values(), *(part for part in own_parts if part is not bulk)]
        self.source = Source(name, self.tensors)
        self.scratch_bytes = bulk.numel() * dtype.itemsize + working_bytes

    def unpack(self, arrived: Sequence[torch.Tensor]) -> torch.Tensor:
        """`arrived` starts with `tensors`, on the device."""
        bulk = self._empty()
        self._decode(arrived[0], bulk)
        if self._wrapping is None:
            return bulk
        others = arrived[1 : len(self.tensors)]
        return self._wrapping.assemble([*others[: self._index], bulk, *others[self._index :]])[0]
