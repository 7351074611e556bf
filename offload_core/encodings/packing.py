"""Packs the weights that an engine manages."""

import logging
from collections.abc import Sequence

import torch

from ..scope import Scope
from ..sizes import format_size
from ..weight import Weight
from .base import Packing
from .job import Work, encoded_parts
from .packed import Packed, bulk_of

logger = logging.getLogger(__name__)

# Reading the file and touching new pages take far longer than the kernels do.
_WORKERS = 4


def packed_weights(
    weights: Sequence[Weight], packing: Packing, device: torch.device, model_name: str, scope: Scope
) -> dict[Weight, Packed]:
    """For those that shrink. The weights are not changed."""
    chosen = {weight.name: weight for weight in weights if packing.takes(_dtype_to_pack(weight))}
    bulks = {name: bulk_of(weight.stored) for name, weight in chosen.items()}
    dtypes = {name: _dtype_to_pack(weight) for name, weight in chosen.items()}
    work = Work(
        repr((packing, dtypes)),
        f"packing {model_name}",
        f"{model_name}, {packing.name}",
        lambda name: packing.expected_bytes(bulks[name], dtypes[name]),
        lambda name, worker_scope: packing.encode(bulks[name], dtypes[name], device, worker_scope),
        _WORKERS,
    )
    packed = {
        chosen[name]: Packed(name, chosen[name].stored, dtypes[name], packing, parts, device)
        for name, parts in (encoded_parts(bulks, work, device, scope) if chosen else {}).items()
        if parts
    }
    _log_saving(weights, packed, model_name)
    return packed


def _dtype_to_pack(weight: Weight) -> torch.dtype:
    """A cast that would follow is made first, unless it widens: the bits that it drops need not travel."""
    bulk, cast = bulk_of(weight.stored), weight.recipe.dtype
    return cast if cast is not None and bulk is weight.stored and cast.itemsize <= bulk.itemsize else bulk.dtype


def _log_saving(weights: Sequence[Weight], packed: dict[Weight, Packed], model_name: str) -> None:
    if not packed:
        logger.warning("Spillway: %s stays as stored, since none of its weights would become smaller.", model_name)
        return
    before = sum(weight.origin.nbytes for weight in weights)
    saved = sum(weight.origin.nbytes - form.source.nbytes for weight, form in packed.items())
    left = len(weights) - len(packed)
    logger.info(
        "Spillway: lossless packing saves %s of %s's %s (%.1f%%).%s",
        format_size(saved),
        model_name,
        format_size(before),
        100 * saved / before,
        f" {left} of its {len(weights)} large weights would not shrink, and stay as stored." if left else "",
    )
