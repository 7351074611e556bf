"""ComfyUI's weight patches, applied on the device with stock's own arithmetic."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import comfy.float
import comfy.model_management
import comfy.utils
import torch
from comfy.quant_ops import QuantizedTensor
from comfy.weight_adapter import BOFTAdapter, OFTAdapter, WeightAdapterBase

from .calculation import Calculation
from .fused_lora import dense, fused_float32_sum, fused_sum
from .low_rank import Term


class Arithmetic(NamedTuple):
    """The types and rounding in which patches are added. It depends on the weight, never on where that lives."""

    weight_dtype: torch.dtype
    product_dtype: torch.dtype
    seed: int
    rounds_back: bool = True  # To the weight's own type or format.
    is_in_type_of_input: bool = False

    @classmethod
    def on_the_fly(cls, key: str, compute_dtype: torch.dtype) -> "Arithmetic":
        return cls(
            compute_dtype, compute_dtype, comfy.utils.string_to_seed(key.rpartition(".")[0]), is_in_type_of_input=True
        )

    @classmethod
    def merged(cls, key: str, device: torch.device) -> "Arithmetic":
        return cls(comfy.model_management.lora_compute_dtype(device), torch.float32, comfy.utils.string_to_seed(key))

    @classmethod
    def as_gguf(cls, input_dtype: torch.dtype | None) -> "Arithmetic":
        """ComfyUI-GGUF's, for a weight that it decodes to this type at each use. It merges the others, in float32."""
        return cls(input_dtype or torch.float32, torch.float32, 0, is_in_type_of_input=input_dtype is not None)

    @classmethod
    def float32(cls, key: str) -> "Arithmetic":
        return cls(torch.float32, torch.float32, comfy.utils.string_to_seed(key))


class PatchList:
    """One weight's patches, split into the tensors that travel with it and the rest."""

    def __init__(self, key: str, patches: Sequence[Any], arithmetic: Arithmetic, terms: Sequence[Term] | None) -> None:
        """There are `terms` if all are plain LoRAs that fit the weight."""
        self.operands: list[torch.Tensor] = []
        self.arithmetic = arithmetic
        self.reads_unpatched = any(isinstance(each[1], tuple) and each[1][0] == "model_as_lora" for each in patches)
        self._terms = terms
        self._patches = list(patches)
        self._calculation = Calculation(key, arithmetic.product_dtype, is_plain=terms is not None)
        self._with_operands(self._collect)

    def apply(
        self, weight: torch.Tensor, operands: Sequence[torch.Tensor], unpatched: torch.Tensor | None = None
    ) -> torch.Tensor:
        """A model that is used as a LoRA is compared with `unpatched`, which is the weight unless it is given."""
        weight_dtype, product_dtype, seed, rounds_back, is_in_type_of_input = self.arithmetic
        values = None
        if self._terms is not None and weight_dtype == product_dtype:
            values = fused_sum(weight, self._terms, operands, weight_dtype)
        if values is None and self._terms is not None and is_in_type_of_input and product_dtype == torch.float32:
            values = fused_float32_sum(weight, self._terms, operands, weight_dtype)
        if values is None:
            arrived, values = iter(operands), dense(weight, weight_dtype)
            if self.reads_unpatched and unpatched is None:
                unpatched = values.clone()
            values = self._calculation.run(self._with_operands(lambda _: next(arrived)), values, unpatched)
        if not rounds_back:
            return values
        # Seeded rounding keeps, on average, a change that is smaller than one quantization step.
        if isinstance(weight, QuantizedTensor):
            values = weight.requantize_from_float(values, scale="recalculate", stochastic_rounding=seed)
            return values if is_in_type_of_input or values.dtype == weight.dtype else values.to(weight.dtype)  # type: ignore[no-any-return]
        return comfy.float.stochastic_rounding(values, weight.dtype, seed=seed)  # type: ignore[no-any-return]

    def _collect(self, tensor: torch.Tensor) -> torch.Tensor:
        self.operands.append(tensor)
        return tensor

    def _with_operands(self, swap: Callable[[torch.Tensor], torch.Tensor]) -> list[tuple[Any, ...]]:
        # A list is a whole other model's weight, for a merge. It stays where it is, and stock fetches it.
        return [
            patch if isinstance(patch[1], list) else (patch[0], _swap_tensors(patch[1], swap), *patch[2:])
            for patch in self._patches
        ]


def needs_float32(patches: Sequence[Any]) -> bool:
    """The orthogonal adapters mix float32 into their products. In any other type stock logs an error and drops them."""
    return any(isinstance(patch[1], OFTAdapter | BOFTAdapter) for patch in patches)


def _swap_tensors(value: Any, swap: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return swap(value)
    if isinstance(value, WeightAdapterBase):
        adapter = copy.copy(value)
        adapter.weights = _swap_tensors(value.weights, swap)
        return adapter
    if type(value) in (tuple, list):
        return type(value)([item if item is None else _swap_tensors(item, swap) for item in value])
    return value
