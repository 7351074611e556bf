"""The loan of a weight on the device, for the length of one op or one layer's forward."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ..base.layout import PLAIN_TYPES


class Lease:
    """`memory` is the engine's buffer that `tensor` views, and is reused afterwards. It is None for a private copy."""

    __slots__ = ("memory", "tensor")

    def __init__(self, tensor: torch.Tensor, memory: torch.Tensor | None = None) -> None:
        self.tensor = tensor
        self.memory = memory

    def outlast(self, result: Any) -> Any:
        """Copy whatever in a result is a view of the lent memory."""
        if type(result) is torch.Tensor:
            return self._copy_if_lent(result)
        return tree_map_only(torch.Tensor, self._copy_if_lent, result)

    def _copy_if_lent(self, tensor: torch.Tensor) -> torch.Tensor:
        memory, plain = self.memory, type(tensor) in PLAIN_TYPES
        if memory is not None and plain and 0 <= tensor.data_ptr() - memory.data_ptr() < memory.numel():
            return tensor.clone()
        return tensor
