"""The Marlin layout in plain torch: packing it, and the reference for the kernels that read it."""

from typing import NamedTuple

import torch

STRIP = 16  # Outputs are padded to this,
SPAN = 128  # and inputs to this.
TILE_BYTES = 512
SCALE_DTYPE = torch.bfloat16
# From a matrix's order (strip, half, output, tile, run, lane, word, byte, nibble, parity) to the tiles'. A lane's 16
# bytes are then its operand for the tensor cores, and one shift and mask takes two neighbouring inputs from a word.
_TILE_ORDER = (0, 3, 2, 5, 4, 1, 6, 9, 7, 8)


class Format(NamedTuple):
    bits: int
    group_size: int  # 0 is one group for each output.

    def groups(self, inputs: int) -> int:
        return padded(inputs, SPAN) // self.group_size if self.group_size else 1

    def codes_shape(self, outputs: int, inputs: int) -> tuple[int, int, int]:
        return padded(outputs, STRIP) // STRIP, padded(inputs, SPAN) * STRIP * self.bits // 8 // TILE_BYTES, TILE_BYTES

    def scales_shape(self, outputs: int, inputs: int) -> tuple[int, int, int]:
        return padded(outputs, STRIP) // STRIP, self.groups(inputs), STRIP


def padded(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def pack_codes(values: torch.Tensor, bits: int) -> torch.Tensor:
    """`values` is an int8 matrix of whole strips and spans, each within the range of `bits`."""
    tiles = _in_tile_order(values, bits)
    codes = tiles[..., 0] if bits == 8 else (tiles[..., 0] & 0xF) | (tiles[..., 1] << 4)
    return codes.reshape(len(tiles), -1, TILE_BYTES).contiguous()


def pack_scales(scales: torch.Tensor) -> torch.Tensor:
    """From (output, group). A lane's two outputs, eight apart, become neighbours."""
    return scales.view(-1, 2, STRIP // 2, scales.shape[1]).permute(0, 3, 2, 1).flatten(2).contiguous()


def decode(codes: torch.Tensor, scales: torch.Tensor, packed_as: Format, dtype: torch.dtype) -> torch.Tensor:
    """The padded matrix. Beside it, this takes up to one byte a weight."""
    (strips, groups, _), bits = scales.shape, packed_as.bits
    weights = torch.empty(
        strips * STRIP, codes.shape[1] * TILE_BYTES * 8 // bits // STRIP, dtype=dtype, device=codes.device
    )
    # Whole words go to the matrix's order first. torch is several times slower at moving single codes so far.
    words = codes.view(torch.int32).view(strips, -1, 8, 4, 8 // bits, 2, bits // 4).permute(0, 5, 2, 1, 4, 3, 6)
    in_words = words.contiguous().view(torch.int8).view(-1, 4)
    for place, column in enumerate(weights.view(len(in_words), -1).unbind(1)):
        byte, lowest_bit = divmod(place % 2 * 16 + place // 2 * bits, 8)
        code = in_words[:, byte]
        column.copy_(code if bits == 8 else (code << (4 - lowest_bit)).bitwise_right_shift_(4))
    by_output = scales.view(strips, groups, STRIP // 2, 2).permute(0, 3, 2, 1).to(dtype)
    weights.view(*by_output.shape, -1).mul_(by_output[..., None])
    return weights


def _in_tile_order(matrix: torch.Tensor, bits: int) -> torch.Tensor:
    in_byte = 8 // bits
    return matrix.view(len(matrix) // STRIP, 2, 8, -1, in_byte, 4, bits // 4, 2, in_byte, 2).permute(_TILE_ORDER)
