"""Storage in which a weight is copied to the device and kept there packed, and unpacked for each use."""

import functools
import logging
from collections.abc import Sequence

import torch

from ..base.layout import bulk_of, plain_parts
from ..base.scope import Scope
from ..base.sizes import format_size
from ..weights.form import DENSE, Storage, Tensors, WeightForm, served_layout, with_operands
from ..weights.recipe import Recipe
from ..weights.source import Source
from ..weights.weight import Weight
from .base import Packing, Parts
from .job import Work, encoded_parts

logger = logging.getLogger(__name__)

# Reading the file and touching new pages take far longer than the kernels do.
_WORKERS = 4


class Packed(Storage):
    """Sends the weight's largest part packed, as `dtype`, and then a quantized weight's other parts as they are."""

    def __init__(self, weight: Weight, dtype: torch.dtype, packing: Packing, parts: Parts) -> None:
        stored, layout = weight.stored, weight.stored_layout
        bulk, own_parts = bulk_of(stored), plain_parts(stored)
        self._index = next(index for index, part in enumerate(own_parts) if part is bulk)
        self._wrapping = None if bulk is stored else layout
        *_, shape, stride = layout.parts[self._index]
        empty = functools.partial(torch.empty_strided, shape, stride, dtype=dtype, device=weight.device)
        # An inference tensor would have to be copied to carry `requires_grad`.
        self._empty = torch.inference_mode(False)(empty) if stored.requires_grad else empty
        self._decode, working_bytes = packing.decoder(parts, bulk.numel(), dtype, weight.device)
        self._cast = None if dtype == bulk.dtype else dtype
        self._tensors = [*parts.values(), *(part for part in own_parts if part is not bulk)]
        self._scratch_bytes = bulk.numel() * dtype.itemsize + working_bytes
        self.name, self.sources = packing.name, [Source(weight.name, self._tensors)]

    def form(self, stored: torch.Tensor, source: Source, recipe: Recipe, device: torch.device) -> WeightForm:
        if self._cast not in (None, recipe.dtype):  # A patch that resizes a layer changes its cast.
            return DENSE.form(stored, source, recipe, device)
        sources, wire = with_operands(self.sources[0], self._tensors, recipe)

        def finish(held: Tensors) -> torch.Tensor:
            return recipe.patched(recipe.cast(self._unpack(held)), held[len(self._tensors) :])

        scratch_bytes = recipe.scratch_bytes + self._scratch_bytes
        return WeightForm(
            sources, wire, wire, served_layout(stored, recipe), scratch_bytes, stored.requires_grad, None, finish
        )

    def _unpack(self, held: Tensors) -> torch.Tensor:
        bulk = self._empty()
        self._decode(held[0], bulk)
        if self._wrapping is None:
            return bulk
        others = held[1 : len(self._tensors)]
        return self._wrapping.assemble([*others[: self._index], bulk, *others[self._index :]])[0]


def packed_weights(
    weights: Sequence[Weight], packing: Packing, device: torch.device, model_name: str, scope: Scope
) -> dict[Weight, Packed]:
    """Pack the weights, or find them in the cache. Returns a storage for each that shrinks, and changes none."""
    chosen = {weight.name: weight for weight in weights if packing.takes(_dtype_to_pack(weight))}
    bulks = {name: bulk_of(weight.stored) for name, weight in chosen.items()}
    dtypes = {name: _dtype_to_pack(weight) for name, weight in chosen.items()}
    work = Work(
        f"{packing.cache_key} {dtypes}",
        f"packing {model_name}",
        f"{model_name}, {packing.name}",
        lambda name: packing.expected_bytes(bulks[name], dtypes[name]),
        lambda name, worker_scope: packing.encode(bulks[name], dtypes[name], device, worker_scope),
        _WORKERS,
    )
    packed = {
        chosen[name]: Packed(chosen[name], dtypes[name], packing, parts)
        for name, parts in (encoded_parts(bulks, work, device, scope) if chosen else {}).items()
        if parts
    }
    _log_saving(weights, packed, packing.name, model_name)
    return packed


def _dtype_to_pack(weight: Weight) -> torch.dtype:
    """A cast that would follow is made first, unless it widens: the bits that it drops need not travel."""
    bulk, cast = bulk_of(weight.stored), weight.recipe.dtype
    return cast if cast is not None and bulk is weight.stored and cast.itemsize <= bulk.itemsize else bulk.dtype


def _log_saving(weights: Sequence[Weight], packed: dict[Weight, Packed], packing: str, model_name: str) -> None:
    if not packed:
        logger.warning("Spillway: %s stays as stored, since none of its weights would become smaller.", model_name)
        return
    before = sum(weight.source.nbytes for weight in weights)
    saved = sum(weight.source.nbytes - storage.sources[0].nbytes for weight, storage in packed.items())
    left = len(weights) - len(packed)
    logger.info(
        "Spillway: %s packing saves %s of %s's %s (%.1f%%).%s",
        *(packing, format_size(saved), model_name, format_size(before), 100 * saved / before),
        f" {left} of its {len(weights)} large weights would not shrink, and stay as stored." if left else "",
    )
