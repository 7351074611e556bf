"""Launches the Marlin kernels on one card."""

import functools
import struct
from collections.abc import Callable

import torch

from ..runtime.launch import Card, Geometry, Kernel
from .packing import SPAN, STRIP, TILE_BYTES, Format, padded
from .work_split import Block, WorkSplit, split_work

_DECODE_ARGUMENTS, _FUSED_ARGUMENTS = struct.Struct("3P2i"), struct.Struct("7P6i")
_THREADS = 256
_LONGEST_GRID_SIDE = 65535
_SHAPES_REMEMBERED = 4096


def decode_constants(packed_as: Format, dtype: torch.dtype) -> dict[str, int]:
    return {"BITS": packed_as.bits, "GROUP": packed_as.group_size, "IS_BF16": dtype == torch.bfloat16}


def fused_constants(packed_as: Format, dtype: torch.dtype, block: Block, loops: bool) -> dict[str, int | str]:
    sizes = {name.upper(): value for name, value in block._asdict().items()}
    own = {"SHARED_BYTES": block.shared_bytes(packed_as), "LOOPS": loops}
    return {
        **decode_constants(packed_as, dtype),
        **sizes,
        **own,
        **(_group_text(block.rows) if block.in_groups else {}),
    }


def _group_text(rows: int) -> dict[str, str]:
    """A thread has one sum for every two rows. Four registers of weights and the address of x follow them."""
    *sums, a, b, c, d, x = (f"%{index}" for index in range(rows // 2 + 5))
    return {
        "GROUP_SHAPE": f'"m64n{rows}k16"',
        "SUM_NAMES": f'"{{{",".join(sums)}}},{{{a},{b},{c},{d}}},{x}"',
        "SUM_OPERANDS": ",".join(f'"+f"(sums[{index // 4}][{index % 4}])' for index in range(len(sums))),
    }


class Marlin:
    """Every tensor must be on this card, and the codes and scales contiguous and aligned to 16 bytes."""

    def __init__(self, card: Card, overlaps_and_clusters: bool = True) -> None:
        self.card = card
        self._overlaps = self._clusters = overlaps_and_clusters and card.capability >= 90
        self._has_warp_groups = overlaps_and_clusters and card.capability == 90
        self._decoder: Callable[..., Kernel] = functools.lru_cache(_SHAPES_REMEMBERED)(self._make_decoder)
        self._product: Callable[..., FusedProduct] = functools.lru_cache(_SHAPES_REMEMBERED)(self._make_product)
        self._decoder(Format(4, 64), torch.bfloat16, 1)  # So that a card that cannot run them says so now.

    def decode(self, codes: torch.Tensor, scales: torch.Tensor, packed_as: Format, dtype: torch.dtype) -> torch.Tensor:
        strips, tiles, _ = codes.shape
        inputs = tiles * TILE_BYTES * 8 // packed_as.bits // STRIP
        weights = torch.empty(strips * STRIP, inputs, dtype=dtype, device=codes.device)
        arguments = _DECODE_ARGUMENTS.pack(codes.data_ptr(), scales.data_ptr(), weights.data_ptr(), strips, inputs)
        self._decoder(packed_as, dtype, strips * inputs // SPAN)(arguments)
        return weights

    def multiply(
        self,
        x: torch.Tensor,
        codes: torch.Tensor,
        scales: torch.Tensor,
        packed_as: Format,
        outputs: int,
        bias: torch.Tensor | None,
        max_multiprocessors: int | None,
        live_rows: torch.Tensor | None,
    ) -> torch.Tensor:
        rows, inputs = x.shape
        if inputs % SPAN:
            x = torch.nn.functional.pad(x, (0, -inputs % SPAN))
        if not x.is_contiguous() or x.data_ptr() % 16:
            x = x.clone(memory_format=torch.contiguous_format)
        product = self._product(packed_as, x.dtype, (rows, outputs, padded(inputs, SPAN)), max_multiprocessors)
        return product(x, codes, scales, None if bias is None else bias.contiguous(), live_rows)

    def _make_product(
        self, packed_as: Format, dtype: torch.dtype, shape: tuple[int, int, int], cap: int | None
    ) -> "FusedProduct":
        # A cap on blocks is one on multiprocessors too.
        cap = cap if cap and cap < self.card.multiprocessors else None
        split = split_work(*shape, packed_as, cap or self.card.multiprocessors, self._has_warp_groups)
        return FusedProduct(self, packed_as, dtype, shape, split, cap)

    def _make_decoder(self, packed_as: Format, dtype: torch.dtype, warps: int) -> Kernel:
        geometry = Geometry((-(-32 * warps // _THREADS), 1, 1), _THREADS, starts_early=self._overlaps)
        return self.card.kernel("decode.cu", "decode", decode_constants(packed_as, dtype), geometry)


class FusedProduct:
    """The fused kernel, made ready for one shape. It keeps no state on the card, so any stream or graph may call it."""

    def __init__(
        self,
        marlin: Marlin,
        packed_as: Format,
        dtype: torch.dtype,
        shape: tuple[int, int, int],
        split: WorkSplit,
        most_blocks: int | None,
    ) -> None:
        (rows, outputs, inputs), (block, splits) = shape, split
        parts = block.parts(rows, outputs)
        most_parts = most_blocks // splits if most_blocks else _LONGEST_GRID_SIDE
        across = min(parts[1], most_parts, _LONGEST_GRID_SIDE)
        grid = splits, min(parts[0], most_parts // across, _LONGEST_GRID_SIDE), across
        clustered = splits > 1 and marlin._clusters
        constants = fused_constants(packed_as, dtype, block, loops=grid[1:] != parts)
        geometry = Geometry(grid, block.threads, block.shared_bytes(packed_as), clustered, marlin._overlaps)
        self._multiply = marlin.card.kernel("fused.cu", "fused", constants, geometry)
        self._sum_shares = None
        if splits > 1 and not clustered:
            geometry = Geometry((-(-outputs // (4 * _THREADS)), rows, 1), _THREADS)
            self._sum_shares = marlin.card.kernel("fused.cu", "sum_shares", constants, geometry)
        self._shares_shape = splits, rows, padded(outputs, STRIP)
        self._sizes = rows, outputs, inputs, splits, *divmod(inputs // block.depth, splits * block.teams)

    def __call__(
        self,
        x: torch.Tensor,
        codes: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None,
        live_rows: torch.Tensor | None,
    ) -> torch.Tensor:
        y = x.new_empty(self._sizes[:2])
        shares = x.new_empty(self._shares_shape, dtype=torch.float32) if self._sum_shares else None
        pointers = [0 if each is None else each.data_ptr() for each in (x, codes, scales, bias, y, shares, live_rows)]
        arguments = _FUSED_ARGUMENTS.pack(*pointers, *self._sizes)
        self._multiply(arguments)
        if self._sum_shares:
            self._sum_shares(arguments)
        return y
