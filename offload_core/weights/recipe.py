"""What happens to a weight between its file and its layer."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import torch

Branch = Callable[[torch.Tensor, torch.Tensor, Sequence[torch.Tensor]], None]


@dataclass(frozen=True, eq=False)
class Patch:
    """A change to a weight, such as a LoRA, made on the device each time the weight arrives or is decoded there.

    `apply(weight, operands)` may overwrite the weight, and must give the same bits at every call.
    `operands` are host tensors that travel with the weight.
    `layout_key` is None if the result is laid out like the weight; else equal keys promise equal layouts.
    `widens_to` is a wider type that the result has. The patch is then applied at each use, and must not overwrite.

    Only encoded weights use the rest. `branch(x, y, operands)` adds the same change to a linear's output instead.
    `shape` is the result's, if that differs.
    """

    apply: Callable[[torch.Tensor, Sequence[torch.Tensor]], torch.Tensor]
    operands: Sequence[torch.Tensor] = ()
    layout_key: Hashable | None = None
    widens_to: torch.dtype | None = None
    branch: Branch | None = None
    shape: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Recipe:
    """From file to model: a cast, then a patch. `scratch_bytes` is what these and the layer take from torch.

    A patch may be computed in the type of its layer's input. `for_input` then gives the recipe for another type.
    """

    dtype: torch.dtype | None = None
    patch: Patch | None = None
    scratch_bytes: int = 0
    is_wrapped: bool = False  # The layer passes the whole weight through a function of its own.
    input_dtype: torch.dtype | None = None
    for_input: "Callable[[torch.dtype], Recipe] | None" = field(default=None, compare=False)

    def cast(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self.dtype is None or self.dtype == tensor.dtype else tensor.to(self.dtype)

    def patched(self, tensor: torch.Tensor, operands: Sequence[torch.Tensor]) -> torch.Tensor:
        if self.patch is None:
            return tensor
        with torch.no_grad():
            return self.patch.apply(tensor, operands)


AS_STORED = Recipe()
