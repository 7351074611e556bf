"""How large a model's weights would be in an encoding, without encoding them."""

from collections.abc import Sequence
from typing import NamedTuple

from ..encodings.choices import Choice
from ..planner.addresses import block_of
from ..planner.forecast import WeightSize
from ..weights.form import DENSE
from ..weights.weight import Weight

_LARGEST_SHARE = 0.95


class Estimate(NamedTuple):
    sizes: list[WeightSize]
    scratch: int  # One decoded weight.


def estimated_sizes(weights: Sequence[Weight], choice: Choice) -> Estimate | None:
    """None means that the model would not become noticeably smaller."""
    sizes, scratch = [], 0
    for weight in weights:
        size = WeightSize(weight.form.wire.nbytes, weight.form.resident.nbytes)
        encoded = _encoded_bytes(weight, choice)
        if encoded is not None and encoded < weight.form.sources[0].nbytes:
            # An encoded weight keeps its LoRA's tensors beside it, in VRAM too.
            whole = encoded + sum(source.nbytes for source in weight.form.sources[1:])
            size, scratch = WeightSize(whole, whole), max(scratch, weight.form.served.nbytes)
        sizes.append(size)
    shrinks = sum(size.wire_bytes for size in sizes) < _LARGEST_SHARE * sum(
        weight.form.wire.nbytes for weight in weights
    )
    return Estimate(sizes, 0 if _decodes(weights) else scratch) if shrinks else None


def _encoded_bytes(weight: Weight, choice: Choice) -> int | None:
    shape, (quantizing, packing, _) = weight.stored.shape, choice
    if quantizing is not None and len(shape) == 2 and block_of(weight.name) != weight.name:
        return quantizing.encoded_bytes((shape[0], shape[1]))
    if packing is not None and not _decodes([weight]):
        return sum(
            packing.typical_bytes(part.nbytes // part.dtype.itemsize, part.dtype)
            if packing.takes(part.dtype)
            else part.nbytes
            for part in min(weight.stored_layout, weight.form.served, key=lambda layout: layout.nbytes).parts
        )
    return None


def _decodes(weights: Sequence[Weight]) -> bool:
    return any(weight.storage is not DENSE for weight in weights)
