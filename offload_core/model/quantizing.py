"""Quantizes a module's linears."""

import logging
from collections.abc import Callable, Mapping

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ...kernels.marlin.quantizing import NotFiniteError
from ..base.errors import CheckpointError
from ..base.layout import Layout
from ..base.scope import Scope
from ..encodings.base import Encoding, Parts, Product, ReadRows, Shape
from ..encodings.job import Work, encoded_parts
from ..encodings.selection import trunk_linears
from ..encodings.tensor import EncodedWeight, Spec
from .marks import parameter_marks

logger = logging.getLogger(__name__)

RowsOfQuantized = Callable[[torch.Tensor, torch.device], ReadRows]


def encoded_layers(
    root: torch.nn.Module,
    encoding: Encoding,
    product: Product,
    device: torch.device,
    model_name: str,
    scope: Scope,
    rows_of_quantized: RowsOfQuantized | None = None,
) -> dict[torch.nn.Module, EncodedWeight]:
    """New weights for the layers that the encoding makes smaller. The module is not changed.

    Weights that are quantized already are left out unless `rows_of_quantized` can read them.
    """
    layers, marks = trunk_linears(root), parameter_marks(root)
    weights = {
        name: weight
        for name, weight in ((name, layer.get_parameter("weight")) for name, layer in layers.items())
        if id(weight) not in marks and (rows_of_quantized or not is_traceable_wrapper_subclass(weight))
    }
    sources = shrinking(weights, encoding, model_name)
    encoded = encoded_weights(sources, encoding, product, device, model_name, scope, rows_of_quantized)
    return {layers[name]: weight for name, weight in encoded.items()}


def shrinking(weights: Mapping[str, torch.Tensor], encoding: Encoding, model_name: str) -> dict[str, torch.Tensor]:
    kept = {
        name: each for name, each in weights.items() if encoding.encoded_bytes(_shape(each)) < Layout([each]).data_bytes
    }
    if not kept:
        logger.warning(
            "Spillway: %s stays as stored, since none of its large linears would become smaller.", model_name
        )
    return kept


def encoded_weights(
    sources: Mapping[str, torch.Tensor],
    encoding: Encoding,
    product: Product,
    device: torch.device,
    model_name: str,
    scope: Scope,
    rows_of_quantized: RowsOfQuantized | None,
) -> dict[str, EncodedWeight]:
    """Encodes them, or finds them in the cache."""
    if not sources:
        return {}

    def quantize(name: str, worker_scope: Scope) -> Parts:
        weight = sources[name]
        try:
            return encoding.encode(_reader(weight, device, worker_scope, rows_of_quantized), _shape(weight))
        except NotFiniteError as error:
            raise CheckpointError(f"{model_name} cannot be quantized: its layer {name} {error}.") from None

    def expected_bytes(name: str) -> int:
        return encoding.encoded_bytes(_shape(sources[name]))

    label = f"{model_name}, {encoding.name}"
    # The search keeps the card busy, and takes all the scratch that a budget counts.
    work = Work(encoding.cache_key, f"quantizing {model_name}", label, expected_bytes, quantize, workers=1)
    parts = encoded_parts(sources, work, device, scope)
    with torch.inference_mode(False):
        return {
            name: EncodedWeight(Spec(encoding, _shape(weight), weight.dtype, product), parts[name]).as_parameter()
            for name, weight in sources.items()
        }


def _shape(weight: torch.Tensor) -> Shape:
    return weight.shape[0], weight.shape[1]


def _reader(
    weight: torch.Tensor, device: torch.device, scope: Scope, rows_of_quantized: RowsOfQuantized | None
) -> ReadRows:
    read = rows_of_quantized(weight, device) if rows_of_quantized and is_traceable_wrapper_subclass(weight) else None

    def read_rows(start: int, stop: int) -> torch.Tensor:
        scope.checkpoint()
        return read(start, stop) if read else weight.detach()[start:stop].to(device)

    return read_rows
