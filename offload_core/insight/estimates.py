"""How large a model's weights would be in an encoding and what decoding would cost, without encoding them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..base.layout import is_plain
from ..encodings.choices import Choice
from ..encodings.eight_bit import EightBit, EightBitProduct
from ..encodings.on_card import HALF_TYPES, is_nvidia
from ..encodings.tensor import EncodedWeight
from ..planner.addresses import block_of
from ..planner.forecast import WeightSize
from ..planner.step_model import Profile
from ..weights.form import DENSE
from ..weights.weight import Weight

_LARGEST_SHARE = 0.95
_EIGHT_BIT_TIME = 0.6  # Of a 16-bit linear's: twice the rate, and a pass over the input.
_SLOW_VRAM_BYTES_PER_SECOND = 250e9  # For a torch that does not tell the card's.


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


def decoding_bytes_per_second(weight: Weight, choice: Choice) -> float | None:
    """Our kernels decode as fast as the card's memory goes. None means that torch would, at many times the cost."""
    if not is_nvidia(weight.device):
        return None
    is_half = all(part.dtype in HALF_TYPES for part in weight.form.served.parts)
    if choice.quantizing is not None and not (is_half and is_nvidia(weight.device, (8, 0))):
        return None
    card = torch.cuda.get_device_properties(weight.device)
    kilohertz, bits = getattr(card, "memory_clock_rate", 0), getattr(card, "memory_bus_width", 0)
    return 2 * 1000 * kilohertz * bits / 8 or _SLOW_VRAM_BYTES_PER_SECOND


def with_decoding(profile: Profile, weights: Sequence[Weight], sizes: Sequence[WeightSize], rate: float) -> Profile:
    """Each weight that is newly encoded is read once more, and written out whole, before its layer runs."""
    seconds = [
        (size.wire_bytes + weight.form.served.nbytes) / rate
        if weight.storage is DENSE and size.wire_bytes < weight.form.wire.nbytes
        else 0.0
        for weight, size in zip(weights, sizes, strict=True)
    ]
    uses = [use._replace(seconds_held=use.seconds_held + seconds[use.rank]) for use in profile.uses]
    return Profile(uses, profile.link_bytes_per_second)


def estimated_eight_bit(
    weights: Sequence[Weight], profile: Profile, operands: EightBit
) -> tuple[Profile, list[WeightSize]] | None:
    """The step and the sizes with `compute = 8-bit`. None means that no layer would change."""
    sizes, faster = [], set()
    for rank, weight in enumerate(weights):
        sizes.append(WeightSize(weight.form.wire.nbytes, weight.form.resident.nbytes))
        served = weight.storage.to_serve(weight.stored)
        if not (_is_in_trunk(weight) and operands.takes(shape := (served.shape[0], served.shape[1]))):
            continue
        if is_plain(served):
            faster.add(rank)
            whole = math.prod(shape) + sum(source.nbytes for source in weight.form.sources[1:])
            sizes[-1] = WeightSize(whole, whole)
        elif isinstance(served, EncodedWeight) and not isinstance(served.spec.product, EightBitProduct):
            faster.add(rank)
    uses = [
        use._replace(seconds_held=_EIGHT_BIT_TIME * use.seconds_held) if use.rank in faster else use
        for use in profile.uses
    ]
    return (Profile(uses, profile.link_bytes_per_second), sizes) if faster else None


def _is_in_trunk(weight: Weight) -> bool:
    return weight.stored.dim() == 2 and block_of(weight.name) != weight.name


def _encoded_bytes(weight: Weight, choice: Choice) -> int | None:
    shape, (quantizing, packing, _) = weight.stored.shape, choice
    if quantizing is not None and _is_in_trunk(weight):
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
