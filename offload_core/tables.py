"""Tables that stay on the host, and send only the rows that are looked up."""

from collections.abc import Callable

import torch

TakeRows = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_MARK = "_spillway_take_rows"


def plain_rows(table: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """As bytes, which works for every type and needs no alignment."""
    return table.detach().contiguous().view(torch.uint8).index_select(0, indices).view(table.dtype)


def look_up_on_host(layer: torch.nn.Embedding, take_rows: TakeRows = plain_rows) -> None:
    """Mark a layer before offloading. Its forward must use its first argument only to index its weight."""
    layer.__dict__[_MARK] = take_rows


def row_taker(layer: torch.nn.Module) -> TakeRows | None:
    return layer.__dict__.get(_MARK)
