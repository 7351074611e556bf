"""Decodes blocks with torch's own ops, on any device."""

import functools

import torch

from .blocks import LEVELS, Bits, BlockFormat, Integers

_VALUES_AT_ONCE = 1 << 22
_BYTES_FOR_EACH = 12  # Of the temporaries, at their most.


def decoding_bytes(count: int) -> int:
    """What `decode` allocates beside its result."""
    return min(count, _VALUES_AT_ONCE) * _BYTES_FOR_EACH


def decode(data: torch.Tensor, block: BlockFormat, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """`data` is whole blocks, as bytes."""
    blocks, step = data.reshape(-1, block.nbytes), _VALUES_AT_ONCE // block.values
    values = torch.empty(shape, dtype=dtype, device=data.device)
    grouped = values.view(len(blocks), block.values // block.group, block.group)
    for start in range(0, len(blocks), step):
        grouped[start : start + step] = _decoded(blocks[start : start + step], block)
    return values


def _decoded(blocks: torch.Tensor, block: BlockFormat) -> torch.Tensor:
    groups = block.values // block.group

    def factors(byte: int, integers: Integers) -> torch.Tensor:
        number = blocks[:, byte : byte + 2].contiguous().view(torch.float16)
        return (number * _integers(blocks, integers, groups) if integers.low.width else number)[:, :, None]

    codes = _integers(blocks, block.codes, block.values)
    if block.looks_up:
        codes = codes.new_tensor(LEVELS).index_select(0, codes.flatten().int())
    values = factors(block.d_at, block.scales) * codes.view(-1, groups, block.group)
    if block.dmin_at is None:
        return values
    offsets = factors(block.dmin_at, block.minimums)
    return values.sub_(offsets) if block.minimums.low.width else values.add_(offsets)


def _integers(blocks: torch.Tensor, integers: Integers, count: int) -> torch.Tensor:
    whole = _bits(blocks, integers.low, count)
    if integers.high.width:
        whole |= _bits(blocks, integers.high, count) << integers.low.width
    return whole.view(torch.int8).sub_(integers.zero)


def _bits(blocks: torch.Tensor, bits: Bits, count: int) -> torch.Tensor:
    positions, shifts = _places(bits, count, blocks.device)
    return blocks.gather(1, positions.expand(len(blocks), -1)).bitwise_right_shift_(shifts) & (1 << bits.width) - 1


@functools.cache
def _places(bits: Bits, count: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    with torch.inference_mode(False):
        positions = torch.tensor([*map(bits.position, range(count))], device=device)
        return positions // 8, (positions % 8).to(torch.uint8)
