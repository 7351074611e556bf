"""Chooses how each large weight is stored and multiplied, for a module that must itself stay as it is."""

import logging
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from ..base.layout import Layout, bulk_of, is_plain
from ..base.scope import Scope
from ..encodings.choices import Choice
from ..encodings.converted import Converted, MultipliedBy
from ..encodings.eight_bit import EightBit, EightBitProduct, few_rows_product
from ..encodings.packed import packed_weights
from ..encodings.selection import trunk_linears
from ..encodings.tensor import EncodedWeight, Spec
from ..files.file_map import locate
from ..weights.form import Storage
from ..weights.weight import Weight
from .kinds import LARGE
from .parameters import Parameters
from .quantizing import RowsOfQuantized, encoded_weights, shrinking

logger = logging.getLogger(__name__)


class Conversion(NamedTuple):
    choice: Choice
    eight_bit: EightBit | None
    rows_of_quantized: RowsOfQuantized
    # The one scale of another package's fp8 weight, if that is all that it has beside its values.
    scale_of: Callable[[torch.Tensor], torch.Tensor | None]


def storages_for(
    network: torch.nn.Module,
    parameters: Parameters,
    conversion: Conversion,
    device: torch.device,
    model_name: str,
    scope: Scope,
) -> dict[Weight, Storage]:
    """For the weights that are not to be as stored. It changes none."""
    (quantizing, packing, product), eight_bit = conversion.choice, conversion.eight_bit
    trunk = _trunk(network, parameters) if quantizing or eight_bit else {}
    stored = {name: weight.stored for name, weight in trunk.items()}
    job = device, model_name, scope, conversion.rows_of_quantized
    encoded = (
        encoded_weights(shrinking(stored, quantizing, model_name), quantizing, product, *job) if quantizing else {}
    )
    storages: dict[Weight, Storage] = {}
    if eight_bit is not None:
        fitting = {name: each for name, each in stored.items() if eight_bit.takes((each.shape[0], each.shape[1]))}
        for name, each in fitting.items():
            if name in encoded:
                encoded[name] = _in_eight_bits(encoded[name], eight_bit).to_serve(encoded[name])
            elif isinstance(each, EncodedWeight):
                storages[trunk[name]] = _in_eight_bits(each, eight_bit)
            elif (operand := _as_operand(each, eight_bit, conversion)) is not None:
                encoded[name] = operand
        dense = {name: each for name, each in fitting.items() if name not in encoded and _is_float(each)}
        encoded |= encoded_weights(dense, eight_bit, EightBitProduct(eight_bit, few_rows_product), *job)
        _log_product(eight_bit, len(storages) + len(fitting.keys() & encoded), model_name)
    storages |= {trunk[name]: Converted(trunk[name].name, each) for name, each in encoded.items()}
    if packing is not None and (others := [weight for weight in parameters.large if weight not in storages]):
        storages |= packed_weights(others, packing, device, model_name, scope)
    return storages


def _trunk(network: torch.nn.Module, parameters: Parameters) -> Mapping[str, Weight]:
    weights = {
        name: parameters.sites.weights_in(layer._parameters).get("weight")
        for name, layer in trunk_linears(network).items()
    }
    return {name: weight for name, weight in weights.items() if weight and parameters.kind_of(weight) is LARGE}


def _in_eight_bits(weight: EncodedWeight, eight_bit: EightBit) -> MultipliedBy:
    own = weight.spec.product
    return MultipliedBy(weight, EightBitProduct(eight_bit, own) if own else EightBitProduct(eight_bit))


def _as_operand(weight: torch.Tensor, eight_bit: EightBit, conversion: Conversion) -> EncodedWeight | None:
    """An fp8 file's own values serve an fp8 product, with no cache and no second rounding."""
    codes = bulk_of(weight)
    if codes.dtype != eight_bit.code_dtype or not codes.is_contiguous() or locate(codes) is None:
        return None
    if (scale := torch.ones(()) if is_plain(weight) else conversion.scale_of(weight)) is None:
        return None
    spec = Spec(eight_bit, tuple(weight.shape), weight.dtype, EightBitProduct(eight_bit, few_rows_product))
    with torch.inference_mode(False):
        return EncodedWeight(spec, {"codes": codes, "scales": scale.reshape(1).repeat(len(codes))})


def _is_float(weight: torch.Tensor) -> bool:
    """Another package's integers and 4-bit floats have 8-bit products, or quicker ones, of their own."""
    return bulk_of(weight).is_floating_point() and Layout([weight]).data_bytes >= weight.numel()


def _log_product(eight_bit: EightBit, layers: int, model_name: str) -> None:
    if layers:
        logger.info("Spillway: %d linears of %s multiply in %s.", layers, model_name, eight_bit.name)
    else:
        logger.warning("Spillway: %s computes as stock, since none of its layers would gain from 8 bits.", model_name)
