"""Storages that serve a layer an encoded weight. The module's own stays as it is, for other clones and for saving."""

from typing import Any

import torch

from ..base.layout import Layout, is_plain
from ..weights.form import Storage, Tensors, WeightForm, with_operands
from ..weights.recipe import Recipe
from ..weights.source import Source
from .base import Product
from .eight_bit import EightBit
from .tensor import EncodedWeight


class Converted(Storage):
    """Serves a weight from the cache."""

    def __init__(self, weight_name: str, encoded: EncodedWeight) -> None:
        self._encoded = encoded
        self.name, self.sources = encoded.spec.encoding.name, [Source(weight_name, [encoded])]

    def to_serve(self, stored: torch.Tensor) -> EncodedWeight:
        return self._encoded

    def form(self, stored: torch.Tensor, source: Source, recipe: Recipe, device: torch.device) -> WeightForm:
        encoding, patch = self._encoded.spec.encoding, recipe.patch
        if isinstance(encoding, EightBit) and patch is not None and patch.branch is None and patch.shape is None:
            return self._patched_first(encoding, stored, source, recipe)
        return self._encoded.weight_storage.form(self._encoded, self.sources[0], recipe, device)

    def _patched_first(self, encoding: EightBit, stored: torch.Tensor, source: Source, recipe: Recipe) -> WeightForm:
        """A patch that cannot run beside the product goes onto the module's own weight, which is then converted."""
        unpatched = self._encoded.following(Recipe(recipe.dtype))
        spec, served = unpatched.spec, Layout([unpatched])

        def settle(wire: Tensors) -> Tensors:
            values = recipe.cast(wire[0])
            patched = recipe.patched(values if is_plain(values) else values.dequantize(), wire[1:])
            return [EncodedWeight(spec, encoding.quantized(patched)._asdict())]

        scratch_bytes = (
            recipe.scratch_bytes + served.nbytes + encoding.scratch_bytes(spec.encoded_shape, spec.dtype, stored.device)
        )
        return WeightForm(*with_operands(source, [stored], recipe), served, served, scratch_bytes, False, settle)


class MultipliedBy(Storage):
    """Serves a weight that is encoded already, with another product."""

    def __init__(self, encoded: EncodedWeight, product: Product) -> None:
        self.name, self._product = encoded.spec.encoding.name, product

    def to_serve(self, stored: Any) -> EncodedWeight:
        return EncodedWeight(stored.spec._replace(product=self._product), stored.parts)

    def form(self, stored: torch.Tensor, source: Source, recipe: Recipe, device: torch.device) -> WeightForm:
        encoded = self.to_serve(stored)
        return encoded.weight_storage.form(encoded, source, recipe, device)
