"""Embedding tables that stay on the host. Only the rows that are looked up go to the device."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..base.layout import is_plain, with_parts
from ..files.file_map import reading
from ..weights.placeholder import Lender, Placeholder, placeholder_for
from ..weights.weight import Weight
from .kinds import Home, WeightKind

TakeRows = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_MARK = "_spillway_take_rows"


def plain_rows(table: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """Gather rows as bytes, which works for every type and needs no alignment."""
    return table.detach().contiguous().view(torch.uint8).index_select(0, indices).view(table.dtype)


def gathered(table: Weight, take_rows: TakeRows, indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows that are asked for, each once, and the indices into those. Both are on the device."""
    wanted, positions = indices.cpu().unique(return_inverse=True)
    with reading(table.files):
        rows = with_parts(take_rows(table.stored, wanted), lambda part: part.to(table.device))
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


class LookedUp(WeightKind):
    """An embedding's weight that stays on the host, unless a patch, a wrapper or `is_held` needs all of it."""

    def __init__(self) -> None:
        self.is_held = False
        self._before_whole_read: Callable[[], None] | None = None

    def home(self, weight: Weight) -> Home:
        needs_whole = self.is_held or weight.recipe.patch is not None or weight.recipe.is_wrapped
        return Home.WORKSPACE if needs_whole else Home.HOST

    def placeholder(self, weight: Weight, lender: "weakref.ref[Lender]") -> torch.Tensor:
        return placeholder_for(weight, lender, TablePlaceholder)

    def before_reading_whole(self, weight: Weight, model_name: str) -> None:
        if self._before_whole_read is not None and self.home(weight) is Home.HOST:
            self._before_whole_read()

    @contextlib.contextmanager
    def calling_before_whole_reads(self, callback: Callable[[], None]) -> Iterator[None]:
        self._before_whole_read = callback
        try:
            yield
        finally:
            self._before_whole_read = None


def gather_before_forward(layer: torch.nn.Embedding, take_rows: TakeRows) -> None:
    """Run the layer's forward on just the rows asked for, where it would cast or dequantize its whole weight.

    It goes with `look_up_on_cpu`. The forward must use its first argument only to index its weight.
    """
    layer.__dict__[_MARK] = take_rows


def row_taker(layer: torch.nn.Module) -> TakeRows | None:
    return layer.__dict__.get(_MARK)
