"""Encodes a module's linears once, and from then on maps them from the cache."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Mapping

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ...kernels.quantizing import NotFiniteError
from ..backends import backend_for
from ..errors import CheckpointError
from ..file_map import FileMap, locate
from ..layout import Layout, plain_parts, raw_bytes
from ..scope import Scope
from ..sizes import KIB, MIB, format_size
from ..spill import require_values
from .base import Encoding, ReadRows, Shape
from .cache import Contents, cached
from .selection import trunk_linears
from .tensor import EncodedWeight, Form

logger = logging.getLogger(__name__)

RowsOfQuantized = Callable[[torch.Tensor, torch.device], ReadRows]

_SAMPLE_BYTES = 4 * KIB
_HASHED_AT_ONCE = 32 * MIB


def encoded_layers(
    root: torch.nn.Module,
    encoding: Encoding,
    device: torch.device,
    model_name: str,
    scope: Scope,
    rows_of_quantized: RowsOfQuantized | None = None,
) -> dict[torch.nn.Module, EncodedWeight]:
    """New weights for the layers that the encoding makes smaller. The module is not changed.

    Weights that are quantized already are left out unless `rows_of_quantized` can read them.
    """
    layers = trunk_linears(root)
    sources = {
        name: weight
        for name, weight in ((name, layer.get_parameter("weight")) for name, layer in layers.items())
        if (rows_of_quantized or not is_traceable_wrapper_subclass(weight))
        and encoding.encoded_bytes(_shape(weight)) < Layout([weight]).data_bytes
    }
    for name, parameter in root.named_parameters():
        require_values(name, parameter)
    if not sources:
        logger.warning(
            "Spillway: %s stays as stored, since none of its large linears would become smaller.", model_name
        )
        return {}
    job = _Job(sources, encoding, device, model_name, scope, rows_of_quantized)
    tensors = cached(job.key(), Contents(list(sources), job.encoded_bytes, job.encode), scope)
    parts: dict[str, dict[str, torch.Tensor]] = {name: {} for name in sources}
    for key, tensor in tensors.items():
        name, _, part = key.rpartition(".")
        parts[name][part] = tensor
    with torch.inference_mode(False):
        return {
            layers[name]: EncodedWeight(Form(encoding, _shape(weight), weight.dtype), parts[name]).as_parameter()
            for name, weight in sources.items()
        }


def _shape(weight: torch.Tensor) -> Shape:
    return weight.shape[0], weight.shape[1]


class _Job:
    def __init__(
        self,
        sources: Mapping[str, torch.Tensor],
        encoding: Encoding,
        device: torch.device,
        model_name: str,
        scope: Scope,
        rows_of_quantized: RowsOfQuantized | None,
    ) -> None:
        self.encoded_bytes = sum(encoding.encoded_bytes(_shape(weight)) for weight in sources.values())
        self._sources = sources
        self._encoding = encoding
        self._device = device
        self._model_name = model_name
        self._scope = scope
        self._rows_of_quantized = rows_of_quantized
        spans = (locate(part) for weight in sources.values() for part in plain_parts(weight))
        self._files: set[FileMap] = {span.file_map for span in spans if span is not None}

    def key(self) -> str:
        """A checkpoint is known by its size, its date and a sample of each tensor; other weights by all their bytes."""
        self._require_unchanged_files()
        digest = hashlib.sha256(repr(self._encoding).encode())
        for name, weight in self._sources.items():
            self._scope.checkpoint()
            settings = weight.__tensor_flatten__()[1] if is_traceable_wrapper_subclass(weight) else None
            digest.update(os.fsencode(repr((name, weight.dtype, Layout([weight]).parts, settings))))
            for part in plain_parts(weight):
                data, span = raw_bytes(part), locate(part)
                if span is not None and span.file_map.identity is not None:
                    digest.update(repr((span.file_map.identity, span.offset)).encode())
                    data = data[:_SAMPLE_BYTES]
                for chunk in data.split(_HASHED_AT_ONCE):
                    digest.update(chunk.cpu().numpy().data)
        return digest.hexdigest()[:32]

    def encode(self) -> Iterator[tuple[str, torch.Tensor]]:
        logger.info(
            "Spillway: quantizing %s to %s. Later loads use the cache.",
            self._model_name,
            format_size(self.encoded_bytes),
        )
        done, total = 0, sum(weight.numel() for weight in self._sources.values())
        try:
            for name, weight in self._sources.items():
                self._require_unchanged_files()
                try:
                    parts = self._encoding.encode(self._reader(weight), _shape(weight))
                except NotFiniteError as error:
                    raise CheckpointError(
                        f"{self._model_name} cannot be quantized: its layer {name} {error}."
                    ) from None
                yield from ((f"{name}.{part}", tensor) for part, tensor in parts.items())
                done += weight.numel()
                self._scope.advance(done, total)
                for file_map in self._files:
                    file_map.leave_ram()
            self._require_unchanged_files()
        finally:
            backend_for(self._device).empty_cache()

    @torch.inference_mode(False)
    def _reader(self, weight: torch.Tensor) -> ReadRows:
        is_quantized = is_traceable_wrapper_subclass(weight)
        read = self._rows_of_quantized(weight, self._device) if is_quantized and self._rows_of_quantized else None

        @torch.inference_mode(False)
        def read_rows(start: int, stop: int) -> torch.Tensor:
            self._scope.checkpoint()
            return read(start, stop) if read else weight.detach()[start:stop].to(self._device)

        return read_rows

    def _require_unchanged_files(self) -> None:
        for file_map in self._files:
            file_map.require_unchanged()
