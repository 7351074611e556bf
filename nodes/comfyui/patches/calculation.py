"""Runs stock's patch arithmetic so that running out of memory is raised.

Its adapters log any Exception and return the weight unpatched, which could then stay resident.
"""

from collections.abc import Sequence
from typing import Any, cast

import comfy.lora
import comfy.model_management
import torch
from torch.overrides import TorchFunctionMode

Patches = Sequence[tuple[Any, ...]]


class Calculation:
    """Calls `calculate_weight` for one weight.

    Watching every torch call doubles a patch's Python time, so plain LoRAs are only counted as they land. That starts
    once a watched run has shown that this ComfyUI passes each product to the patch's `function`.
    """

    def __init__(self, key: str, product_dtype: torch.dtype, is_plain: bool) -> None:
        self._key = key
        self._product_dtype = product_dtype
        self._is_plain = is_plain
        self._counting_works = False

    def run(self, patches: Patches, values: torch.Tensor, unpatched: torch.Tensor | None = None) -> torch.Tensor:
        if not self._is_plain:
            return self._watched(patches, values, unpatched)
        landed: list[None] = []

        def count(product: torch.Tensor) -> torch.Tensor:
            landed.append(None)
            return product

        counted = [(*patch[:4], count, *patch[5:]) for patch in patches]
        if not self._counting_works:
            values = self._watched(counted, values)
            self._counting_works = len(landed) == len(patches)
            return values
        values = self._calculate(counted, values)
        if len(landed) != len(patches):  # The same sum has worked before.
            raise self._out_of_memory()
        return values

    def _watched(self, patches: Patches, values: torch.Tensor, unpatched: torch.Tensor | None = None) -> torch.Tensor:
        try:
            with _OutOfMemoryEscapes():
                return self._calculate(patches, values, unpatched)
        except _Escape:
            raise self._out_of_memory() from None

    def _calculate(self, patches: Patches, values: torch.Tensor, unpatched: torch.Tensor | None = None) -> torch.Tensor:
        originals = None if unpatched is None else {self._key: [(unpatched, None)]}
        patched = comfy.lora.calculate_weight(patches, values, self._key, self._product_dtype, originals)
        return cast(torch.Tensor, patched)

    def _out_of_memory(self) -> Exception:
        return torch.OutOfMemoryError(f"Out of memory while patching {self._key}.")


class _Escape(BaseException):
    pass


class _OutOfMemoryEscapes(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except Exception as error:
            if comfy.model_management.is_oom(error):
                raise _Escape from None
            raise
