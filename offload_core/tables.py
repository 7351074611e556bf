"""Tables that stay on the host, and send only the rows that are looked up."""

from collections.abc import Callable
from typing import Any

import torch

from .file_map import reading
from .layout import is_plain
from .placeholder import Placeholder
from .weight import Weight

TakeRows = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_MARK = "_spillway_take_rows"


def plain_rows(table: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """As bytes, which works for every type and needs no alignment."""
    return table.detach().contiguous().view(torch.uint8).index_select(0, indices).view(table.dtype)


def gathered(table: Weight, take_rows: TakeRows, indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows that are asked for, each once, and the indices into those. Both are on the device."""
    wanted, positions = indices.cpu().unique(return_inverse=True)
    with reading(table.files):
        rows = take_rows(table.stored, wanted).to(table.device)
    return rows.to(table.recipe.dtype or rows.dtype), positions.to(table.device)


class TablePlaceholder(Placeholder):
    """Answers the lookup itself, so that it is right whatever the layer's forward does around it."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.embedding.default and isinstance(args[0], cls):
            table = args[0]._weight
            if is_plain(table.stored) and table.recipe.patch is None and table.detour is None:
                return func(*gathered(table, plain_rows, args[1]))
        return super().__torch_dispatch__(func, types, args, kwargs)


def gather_before_forward(layer: torch.nn.Embedding, take_rows: TakeRows) -> None:
    """For a host's own layers, which cast or dequantize all of their weight before the lookup.

    It goes with `look_up_on_cpu`. The layer's forward must use its first argument only to index its weight.
    """
    layer.__dict__[_MARK] = take_rows


def row_taker(layer: torch.nn.Module) -> TakeRows | None:
    return layer.__dict__.get(_MARK)
