"""All that the rest of Spillway knows of an encoding. The `repr` of either kind is part of the cache's key."""

from collections.abc import Callable, Mapping
from typing import Protocol

import torch

from ..scope import Scope

Parts = Mapping[str, torch.Tensor]
Shape = tuple[int, int]  # Outputs, inputs.
ReadRows = Callable[[int, int], torch.Tensor]  # From a first row to before a last, as floats on the working device.
Decoder = Callable[[torch.Tensor, torch.Tensor], None]  # From the packed part into a dense tensor.


class Encoding(Protocol):
    """Changes a linear's weight, and multiplies by the result. Parts lie alike in the file, the link and VRAM."""

    @property
    def name(self) -> str: ...

    def encoded_bytes(self, shape: Shape) -> int: ...

    def encode(self, read_rows: ReadRows, shape: Shape) -> Parts:
        """Returns host tensors. It must take less of the device than `scratch_bytes`."""

    def scratch_bytes(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> int:
        """What `decode` and `linear` take from torch."""

    def decode(self, parts: Parts, shape: Shape, dtype: torch.dtype) -> torch.Tensor: ...

    def linear(self, x: torch.Tensor, parts: Parts, shape: Shape, bias: torch.Tensor | None) -> torch.Tensor:
        """`x` is a matrix. It and the bias have been checked, and have one type and the parts' device."""


class Packing(Protocol):
    """Changes only how a tensor's bytes travel and rest. Its layer gets the tensor itself."""

    @property
    def name(self) -> str: ...

    def takes(self, dtype: torch.dtype) -> bool: ...

    def typical_bytes(self, count: int, dtype: torch.dtype) -> int: ...

    def expected_bytes(self, values: torch.Tensor, dtype: torch.dtype) -> int: ...

    def encode(self, values: torch.Tensor, dtype: torch.dtype, device: torch.device, scope: Scope) -> Parts:
        """Casts host values to `dtype` on the device. Returns one host part, or none if they would not shrink."""

    def decoder(self, parts: Parts, count: int, dtype: torch.dtype, device: torch.device) -> tuple[Decoder, int]:
        """With what it takes from torch, beside the tensor that it fills."""
