"""A weight that alone exceeds the VRAM budget. The layer's kernel reads it over PCIe, from a page-locked copy in RAM.

Multiplying it slice by slice would need no copy, but cuBLAS picks its kernel, and so the last bits, by the shape.
"""

import weakref
from typing import NamedTuple

import torch

from ..backends import backend_for
from ..base.layout import is_plain
from ..base.sizes import MIB, format_size
from ..base.system_ram import anonymous_pages
from ..files.file_map import reading
from ..ram.locked_pages import Tally
from ..weights.source import Source
from ..weights.weight import Weight
from .kinds import Home
from .tables import LookedUp

# A budget that cannot hold a smaller weight is too small for good speed in any case, and is refused.
SMALLEST_OVERSIZED = 512 * MIB
_VALUES_CAST_AT_ONCE = 1 << 23


def may_be_oversized(weight: Weight) -> bool:
    stored = weight.stored
    is_matrix = is_plain(stored) and stored.dim() == 2 and stored.is_contiguous()
    is_as_stored = weight.storage.to_serve(stored) is stored and not _is_changed_whole(weight)
    return is_matrix and is_as_stored and stored.nbytes >= SMALLEST_OVERSIZED


def copy_bytes(weight: Weight) -> int:
    """The most that its copy takes: scratch counts the wider type that its layer may ask for."""
    return max(weight.form.served.nbytes, weight.form.scratch_bytes)


class Oversized(LookedUp):
    """If it is a table, its rows are still gathered on the host."""

    def home(self, weight: Weight) -> Home:
        return Home.WORKSPACE if _is_changed_whole(weight) else Home.HOST

    def before_reading_whole(self, weight: Weight, model_name: str) -> None:
        """That takes no VRAM."""


class _Copy(NamedTuple):
    source: "weakref.ref[Source]"
    values: torch.Tensor
    version: int
    tally: Tally


class LockedCopy:
    """Of one weight at a time. It lasts until `drop`, since generating text reads it again for each token."""

    def __init__(self) -> None:
        self._copy: _Copy | None = None

    @property
    def nbytes(self) -> int:
        return 0 if (held := self._copy) is None else held.values.nbytes

    def of(self, weight: Weight, dtype: torch.dtype) -> torch.Tensor:
        """The weight as the device sees it in RAM, after its recipe's cast and one to `dtype`."""
        held = self._copy
        is_current = held and held.source() is weight.source and held.values._version == held.version
        if held is None or not is_current or held.values.dtype != dtype:
            held = self._copy = None  # First, so that there are never two.
            held = self._copy = _copied(weight, dtype)
        return held.values

    def drop(self) -> None:
        self._copy = None


def _is_changed_whole(weight: Weight) -> bool:
    return weight.recipe.patch is not None or weight.recipe.is_wrapped


def _copied(weight: Weight, dtype: torch.dtype) -> _Copy:
    stored, nbytes = weight.stored.detach().view(-1), weight.stored.numel() * dtype.itemsize
    pages = anonymous_pages(nbytes)
    with torch.inference_mode(False), torch.no_grad():
        targets = pages[:nbytes].view(dtype).split(_VALUES_CAST_AT_ONCE)
        with reading(weight.source.files):
            weight.require_readable()
            for target, chunk in zip(targets, stored.split(_VALUES_CAST_AT_ONCE), strict=True):
                target.copy_(weight.recipe.cast(chunk))
        try:
            shown = backend_for(weight.device).view_of_host(pages)
        except (OSError, torch.OutOfMemoryError) as error:
            raise ValueError(
                f"{weight.name} takes {format_size(nbytes)}, which the vram budget does not leave, and it cannot be "
                f"read from RAM instead: {error}. Raise vram."
            ) from None
        values = shown[:nbytes].view(dtype).view(weight.stored.shape)
    tally = Tally()
    tally.add(pages.numel(), in_file=False)
    return _Copy(weakref.ref(weight.source), values, values._version, tally)
