"""Launches the lossless kernels on one card. They give the same bytes as the reference in exponents.py."""

import functools
import struct
from collections.abc import Callable

import torch

from ..runtime.launch import Card, Geometry, Kernel
from .exponents import SCHEMES, TILE, Scheme, Tiles, tiles_in

_ARGUMENTS = struct.Struct("5PQ")
_WARPS = 4
_SIZES_REMEMBERED = 4096


def constants(scheme: Scheme) -> dict[str, int]:
    return {name.upper(): value for name, value in scheme._asdict().items()} | {"WARPS": _WARPS}


class Lossless:
    """Every tensor must be on this card, and aligned to 16 bytes."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self._kernel: Callable[[str, Scheme, int], Kernel] = functools.lru_cache(_SIZES_REMEMBERED)(self._make_kernel)
        self.decoder(SCHEMES[torch.bfloat16][0], TILE)  # So that a card that cannot run them says so now.

    def encode(self, data: torch.Tensor, scheme: Scheme) -> Tiles:
        """`data` is the bytes of whole tiles. This waits for the card, to learn how many values escape."""
        count = 8 * len(data) // scheme.bits
        tiles = tiles_in(count)
        codes, bases = data.new_empty(scheme.sections(tiles)[0]), data.new_empty(tiles)
        ends = data.new_empty(tiles, dtype=torch.int32)
        pointers = [each.data_ptr() for each in (data, codes, ends, bases)]
        self._kernel("survey", scheme, tiles)(_ARGUMENTS.pack(*pointers, 0, count))
        escapes = data.new_empty(int(ends.cumsum_(0)[-1]), dtype=scheme.escape_dtype)
        self._kernel("encode", scheme, tiles)(_ARGUMENTS.pack(*pointers, escapes.data_ptr(), count))
        return Tiles(codes, ends, bases, escapes)

    def decoder(self, scheme: Scheme, count: int) -> Callable[[torch.Tensor, torch.Tensor], None]:
        """Returns a call that takes the packed bytes and fills a dense tensor of `count` values."""
        kernel = self._kernel("decode", scheme, tiles_in(count))
        starts, bases, escapes = scheme.sections(tiles_in(count))

        def decode(packed: torch.Tensor, target: torch.Tensor) -> None:
            at = packed.data_ptr()
            kernel(_ARGUMENTS.pack(target.data_ptr(), at, at + starts + 4, at + bases, at + escapes, count))

        return decode

    def _make_kernel(self, name: str, scheme: Scheme, tiles: int) -> Kernel:
        geometry = Geometry((-(-tiles // _WARPS), 1, 1), 32 * _WARPS)
        return self._card.kernel("lossless.cu", name, constants(scheme), geometry)
