"""The lossless layout of docs/formats.md in plain torch: the reference for the kernels that write and read it."""

from typing import NamedTuple

import torch

TILE = 1024
ROW_BYTES = 128
_POSITION_BITS = 10
_INTEGERS = {8: torch.int8, 16: torch.int16, 32: torch.int32}
_TILES_AT_ONCE = 256


class Scheme(NamedTuple):
    """A code keeps the sign, `window` bits of the exponent, and the mantissa but for its `dropped` lowest bits."""

    exponent: int
    mantissa: int
    window: int = 3
    dropped: int = 0

    @property
    def bits(self) -> int:
        return 1 + self.exponent + self.mantissa

    @property
    def code_bits(self) -> int:
        return 1 + self.window + self.mantissa - self.dropped

    @property
    def escape_dtype(self) -> torch.dtype:
        return torch.int16 if _POSITION_BITS + self.bits - self.code_bits <= 16 else torch.int32

    def sections(self, tiles: int) -> tuple[int, int, int]:
        """Where the starts, the bases and the escapes begin."""
        starts = tiles * self.code_bits * ROW_BYTES
        bases = starts + 4 * (tiles + 1)
        return starts, bases, bases + tiles + -tiles % 4


# The first of each suits any values. The others suit values that were rounded to a narrower type before, or fp8 that
# was not scaled, and so uses few of its exponents.
SCHEMES = {
    torch.bfloat16: (Scheme(8, 7),),
    torch.float16: (Scheme(5, 10), Scheme(5, 10, dropped=3)),
    torch.float32: (Scheme(8, 23), Scheme(8, 23, dropped=13), Scheme(8, 23, dropped=16)),
    torch.float8_e4m3fn: (Scheme(4, 3), Scheme(4, 3, window=2)),
    torch.float8_e5m2: (Scheme(5, 2),),
}


class Tiles(NamedTuple):
    codes: torch.Tensor  # Bytes.
    ends: torch.Tensor  # Of each tile's escapes.
    bases: torch.Tensor
    escapes: torch.Tensor


def tiles_in(count: int) -> int:
    return -(-count // TILE)


def survey(data: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
    """Each tile's base and its count of escapes. `data` is the bytes of whole tiles."""
    values, width = data.view(_INTEGERS[scheme.bits]).view(-1, TILE), 1 << scheme.window
    exponents = (values >> scheme.mantissa).long() & _mask(scheme.exponent)
    counts = torch.zeros(len(values), 1 << scheme.exponent, dtype=torch.int32, device=data.device)
    counts.scatter_add_(1, exponents, ((values & _mask(scheme.dropped)) == 0).int())
    covered = counts.unfold(1, width, 1).sum(2, dtype=torch.int32)
    bases = covered.argmax(1)
    return bases.to(torch.uint8), TILE - covered.amax(1)


def encode(data: torch.Tensor, scheme: Scheme) -> Tiles:
    bases, counts = survey(data, scheme)
    values = data.view(_INTEGERS[scheme.bits]).view(-1, TILE)
    kept, dropped = scheme.mantissa + scheme.window, scheme.dropped
    magnitudes = values & _mask(scheme.bits - 1)
    relative = magnitudes - (bases.to(values.dtype) << scheme.mantissa)[:, None]
    codes = ((relative & _mask(kept)) >> dropped) | ((values < 0).to(values.dtype) << (scheme.code_bits - 1))
    places = (relative & ~(_mask(kept) ^ _mask(dropped))).flatten().nonzero()[:, 0]
    missed = magnitudes.flatten()[places].long()
    lost = (missed >> kept) | ((missed & _mask(dropped)) << (scheme.exponent - scheme.window))
    escapes = ((places % TILE) | (lost << _POSITION_BITS)).to(scheme.escape_dtype)
    return Tiles(_interleaved(codes, scheme), counts.cumsum(0, dtype=torch.int32), bases, escapes)


def decode(scheme: Scheme, packed: torch.Tensor, target: torch.Tensor) -> None:
    """Fills a dense tensor, in the order of its memory."""
    values = target.as_strided((target.numel(),), (1,)).view(_INTEGERS[scheme.bits])
    tiles = tiles_in(len(values))
    at_starts, at_bases, at_escapes = scheme.sections(tiles)
    codes, starts = packed[:at_starts].view(values.dtype).view(tiles, -1), packed[at_starts:at_bases].view(torch.int32)
    bases, escapes = packed[at_bases:at_escapes], packed[at_escapes:].view(scheme.escape_dtype)
    for first in range(0, tiles, _TILES_AT_ONCE):
        last = min(tiles, first + _TILES_AT_ONCE)
        ends = starts[first + 1 : last + 1] - starts[first]
        some = Tiles(codes[first:last], ends, bases[first:last], escapes[int(starts[first]) : int(starts[last])])
        part = values[first * TILE : last * TILE]
        part.copy_(_decoded(some, scheme)[: len(part)])


def decoding_bytes(count: int, scheme: Scheme) -> int:
    """About what `decode` takes beside its target."""
    return min(tiles_in(count), _TILES_AT_ONCE) * TILE * scheme.bits // 2


def _decoded(tiles: Tiles, scheme: Scheme) -> torch.Tensor:
    codes, kept, dropped = _separated(tiles.codes, scheme), scheme.mantissa + scheme.window, scheme.dropped
    values = (codes & _mask(scheme.code_bits - 1)).bitwise_left_shift_(dropped)
    values += (tiles.bases.to(codes.dtype) << scheme.mantissa)[:, None]
    values |= codes.bitwise_right_shift_(scheme.code_bits - 1).bitwise_left_shift_(scheme.bits - 1)
    escapes, values = tiles.escapes.long(), values.view(-1)
    tile_of = torch.repeat_interleave(tiles.ends.diff(prepend=tiles.ends.new_zeros(1)).long())
    places, lost = tile_of * TILE + escapes % TILE, escapes >> _POSITION_BITS
    high_bits = scheme.exponent - scheme.window
    restored = ((lost & _mask(high_bits)) << kept) | (lost >> high_bits)
    values[places] = (values[places] & ~(_mask(high_bits) << kept)) | restored.to(values.dtype)
    return values


def _interleaved(codes: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    """A tile has as many rows as a value has bits. Each column's codes follow one another in fewer rows."""
    rows = codes.view(len(codes), scheme.bits, -1)
    slots = rows.new_zeros(len(codes), scheme.code_bits, rows.shape[2])
    for row in range(scheme.bits):
        slot, shift = divmod(row * scheme.code_bits, scheme.bits)
        slots[:, slot] |= rows[:, row] << shift
        if shift + scheme.code_bits > scheme.bits:
            slots[:, slot + 1] |= rows[:, row] >> (scheme.bits - shift)
    return slots.view(torch.uint8).flatten()


def _separated(codes: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    """Undoes `_interleaved`, but leaves junk above each code."""
    slots = codes.view(len(codes), scheme.code_bits, -1)
    first_bits = torch.arange(scheme.bits, device=codes.device) * scheme.code_bits
    slot, shift = first_bits // scheme.bits, (first_bits % scheme.bits).to(codes.dtype)[:, None]
    rows = slots.index_select(1, slot).bitwise_right_shift_(shift)
    following = slots.index_select(1, (slot + 1).clamp_(max=scheme.code_bits - 1))
    # Shifting in two steps never shifts by a value's whole width.
    rows &= ~(-2 << (scheme.bits - 1 - shift))
    rows |= following.bitwise_left_shift_(scheme.bits - 1 - shift).bitwise_left_shift_(1)
    return rows.view(len(codes), TILE)


def _mask(bits: int) -> int:
    return (1 << bits) - 1
