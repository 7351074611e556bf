"""All that the rest of Spillway knows of an encoding."""

from collections.abc import Callable, Mapping
from typing import Protocol

import torch

Parts = Mapping[str, torch.Tensor]
Shape = tuple[int, int]  # Outputs, inputs.
ReadRows = Callable[[int, int], torch.Tensor]  # From a first row to before a last, as floats on the working device.


class Encoding(Protocol):
    """Its `repr` names its settings, and is part of the cache's key. Parts lie alike in the file, the link and VRAM."""

    def encoded_bytes(self, shape: Shape) -> int: ...

    def encode(self, read_rows: ReadRows, shape: Shape) -> Parts:
        """Returns host tensors. It must take less of the device than `scratch_bytes`."""

    def scratch_bytes(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> int:
        """What `decode` and `linear` take from torch."""

    def decode(self, parts: Parts, shape: Shape, dtype: torch.dtype) -> torch.Tensor: ...

    def linear(self, x: torch.Tensor, parts: Parts, shape: Shape, bias: torch.Tensor | None) -> torch.Tensor:
        """`x` is a matrix. It and the bias have been checked, and have one type and the parts' device."""
