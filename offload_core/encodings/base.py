"""All that the rest of Spillway knows of an encoding."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch

from ..base.scope import Scope

Parts = Mapping[str, torch.Tensor]
Shape = tuple[int, int]  # Outputs, inputs.
ReadRows = Callable[[int, int], torch.Tensor]  # From a first row to before a last, as floats on the working device.
Decoder = Callable[[torch.Tensor, torch.Tensor], None]  # From the packed part into a dense tensor.


class Decoding(Protocol):
    """How to read a weight that is stored in fewer bits. It suffices for a format that arrives in the user's file."""

    @property
    def name(self) -> str: ...

    def scratch_bytes(self, shape: Any, dtype: torch.dtype, device: torch.device) -> int:
        """The device memory that `decode` allocates."""

    def decode(self, parts: Parts, shape: Any, dtype: torch.dtype) -> torch.Tensor:
        """Returns a new tensor, which the caller may overwrite."""


class Encoding(Decoding, Protocol):
    """Stores a linear's weight in fewer bits, which changes its values.

    Its parts have the same bytes in the cache's file, on the link and in VRAM.
    """

    @property
    def cache_key(self) -> str:
        """Must change whenever `encode` would give other bytes."""

    def encoded_bytes(self, shape: Shape) -> int: ...

    def encode(self, read_rows: ReadRows, shape: Shape) -> Parts:
        """Returns host tensors. It must take less of the device than `scratch_bytes`."""


# How a linear multiplies by an encoded weight: (encoding, x, parts, shape, bias). `x` is a matrix. It and the bias have
# been checked, and have one type and the parts' device. It may take no more scratch than decoding does.
Product = Callable[[Any, torch.Tensor, Parts, Shape, torch.Tensor | None], torch.Tensor]


def decoded_product(
    encoding: Decoding, x: torch.Tensor, parts: Parts, shape: Shape, bias: torch.Tensor | None
) -> torch.Tensor:
    """torch's own linear, on the decoded weight. It suits any encoding."""
    return torch.nn.functional.linear(x, encoding.decode(parts, shape, x.dtype), bias)


class Packing(Protocol):
    """Compresses a tensor's bytes without loss, for the link and for VRAM. Its layer gets the tensor itself."""

    @property
    def name(self) -> str: ...

    @property
    def cache_key(self) -> str:
        """Must change whenever `encode` would give other bytes."""

    def takes(self, dtype: torch.dtype) -> bool: ...

    def typical_bytes(self, count: int, dtype: torch.dtype) -> int: ...

    def expected_bytes(self, values: torch.Tensor, dtype: torch.dtype) -> int: ...

    def encode(self, values: torch.Tensor, dtype: torch.dtype, device: torch.device, scope: Scope) -> Parts:
        """Casts host values to `dtype` on the device. Returns one host part, or none if they would not shrink."""

    def decoder(self, parts: Parts, count: int, dtype: torch.dtype, device: torch.device) -> tuple[Decoder, int]:
        """Returns the function that unpacks, and the memory that it allocates beside the tensor that it fills."""
