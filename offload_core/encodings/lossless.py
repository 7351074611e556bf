"""Lossless packing: each value's exponent becomes a short code, relative to its tile's base."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ...kernels.lossless import exponents
from ...kernels.lossless.exponents import SCHEMES, TILE, Scheme, tiles_in
from ...kernels.lossless.launcher import Lossless
from ..base.layout import raw_bytes
from ..base.scope import Scope
from ..base.system_ram import anonymous_pages
from ..files.file_map import locate
from .base import Decoder, Parts
from .on_card import kernels_or_none

# A smaller saving would not repay decoding at every use.
_LARGEST_SHARE = 0.95
_TYPICAL_ESCAPES = 0.015
_SAMPLES, _SAMPLE_TILES = 4, 8
# So that the slices of all the workers take less of the device than one decoded weight does.
_FEWEST_SLICES = 16
_FEWEST_TILES, _MOST_TILES = 128, 8192


@dataclass(frozen=True)
class LosslessPacking:
    """Packs a float tensor into one byte tensor, which is named after its scheme."""

    name = "lossless"
    cache_key = "lossless 1"

    def takes(self, dtype: torch.dtype) -> bool:
        return dtype in SCHEMES

    def typical_bytes(self, count: int, dtype: torch.dtype) -> int:
        return _packed_bytes(SCHEMES[dtype][0], count, _TYPICAL_ESCAPES)

    def expected_bytes(self, values: torch.Tensor, dtype: torch.dtype) -> int:
        return min(_best_scheme(values, dtype)[0], _most_bytes(values, dtype))

    def encode(self, values: torch.Tensor, dtype: torch.dtype, device: torch.device, scope: Scope) -> Parts:
        scheme, tiles, most = _best_scheme(values, dtype)[1], tiles_in(values.numel()), _most_bytes(values, dtype)
        at_starts, at_bases, at_escapes = scheme.sections(tiles)
        if at_escapes > most:
            return {}
        packed, coder = anonymous_pages(most), kernels_for(device) or exponents
        ends, first, end = packed[at_starts + 4 : at_bases].view(torch.int32), 0, at_escapes
        for data in _slices(values, scope):
            codes, own_ends, bases, escapes = coder.encode(_whole_tiles(data.to(device), values.dtype, dtype), scheme)
            if end + escapes.nbytes > most:
                return {}
            packed[scheme.sections(first)[0] :][: len(codes)] = codes
            ends[first : first + len(bases)] = own_ends + (end - at_escapes) // escapes.itemsize
            packed[at_bases + first :][: len(bases)] = bases
            packed[end : end + escapes.nbytes].view(escapes.dtype).copy_(escapes)
            first, end = first + len(bases), end + escapes.nbytes
        return {_part_name(scheme): packed[:end]}

    def decoder(self, parts: Parts, count: int, dtype: torch.dtype, device: torch.device) -> tuple[Decoder, int]:
        (scheme,) = (scheme for scheme in SCHEMES[dtype] if _part_name(scheme) in parts)
        kernels = kernels_for(device)
        if kernels is None:
            return functools.partial(exponents.decode, scheme), exponents.decoding_bytes(count, scheme)
        return kernels.decoder(scheme, count), 0


@functools.cache
def kernels_for(device: torch.device) -> Lossless | None:
    """None means the torch reference."""
    return kernels_or_none(Lossless, "lossless weights", device)


def _part_name(scheme: Scheme) -> str:
    return f"e{scheme.exponent}m{scheme.mantissa}w{scheme.window}d{scheme.dropped}"


def _most_bytes(values: torch.Tensor, dtype: torch.dtype) -> int:
    return int(_LARGEST_SHARE * values.numel() * dtype.itemsize)


def _packed_bytes(scheme: Scheme, count: int, escaping_share: float) -> int:
    return scheme.sections(tiles_in(count))[-1] + int(count * escaping_share) * scheme.escape_dtype.itemsize


def _best_scheme(values: torch.Tensor, dtype: torch.dtype) -> tuple[int, Scheme]:
    """The smallest size and its scheme, both judged by a sample. Every scheme is exact for any values."""
    runs = raw_bytes(values).split(-(-tiles_in(values.numel()) // _SAMPLES) * TILE * values.itemsize)
    sample = torch.cat([run[: _SAMPLE_TILES * TILE * values.itemsize] for run in runs])
    data = _whole_tiles(sample, values.dtype, dtype)
    shares = {scheme: float(exponents.survey(data, scheme)[1].float().mean()) / TILE for scheme in SCHEMES[dtype]}
    return min((_packed_bytes(scheme, values.numel(), share), scheme) for scheme, share in shares.items())


def _whole_tiles(data: torch.Tensor, stored_as: torch.dtype, dtype: torch.dtype) -> torch.Tensor:
    data = data.view(stored_as).to(dtype).view(torch.uint8)
    missing = -len(data) % (TILE * dtype.itemsize)
    return torch.nn.functional.pad(data, (0, missing)) if missing else data


def _slices(values: torch.Tensor, scope: Scope) -> Iterator[torch.Tensor]:
    """Yield the bytes in slices that reuse one buffer. A file is read, which keeps its pages out of our RAM."""
    tiles = min(_MOST_TILES, max(_FEWEST_TILES, tiles_in(values.numel()) // _FEWEST_SLICES))
    data, nbytes = raw_bytes(values), tiles * TILE * values.itemsize
    buffer, span = anonymous_pages(nbytes), locate(data)
    for start in range(0, len(data), nbytes):
        scope.checkpoint()
        part = buffer[: min(nbytes, len(data) - start)]
        if span is None:
            part.copy_(data[start : start + len(part)])
        else:
            span.file_map.read_into(span.offset + start, part.numpy().data, len(part))
        yield part
