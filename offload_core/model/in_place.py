"""Embedding tables in page-locked RAM, which CUDA kernels read over PCIe, with no copy in VRAM."""

import weakref
from collections.abc import Mapping

import torch
from torch.utils.dlpack import from_dlpack

from ..backends import Backend
from ..base.layout import is_plain
from ..base.scope import Scope
from ..base.sizes import MIB, Size, format_size
from ..base.system_ram import anonymous_pages, fits_in_ram, system_ram
from ..files.file_map import reading
from ..ram.locked_pages import Tally
from ..weights.placeholder import Lender
from ..weights.weight import Weight
from .kinds import Home, WeightKind

_BYTES_BETWEEN_CHECKS = 32 * MIB

# A tally counts against the system's limit on locked RAM for as long as it lives.
_tallies: weakref.WeakKeyDictionary[torch.UntypedStorage, Tally] = weakref.WeakKeyDictionary()


def is_read_in_place(tensor: torch.Tensor) -> bool:
    """Whether the tensor is, or is a view of, a table that `read_in_place` keeps in RAM."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"is_read_in_place() takes a torch.Tensor, not {type(tensor).__name__}.")
    return is_plain(tensor) and tensor.layout == torch.strided and tensor.untyped_storage() in _tallies


def ram_left(ram: Size, table_bytes: Mapping[str, int]) -> Size:
    """The budget, less these tables' bytes. They cannot be spilled, so a budget below them is refused."""
    needed = sum(table_bytes.values())
    if not needed or (cap := ram.resolve(system_ram().total)) is None:
        return ram
    if cap < needed:
        raise ValueError(
            f"ram: {format_size(cap)} is too little for what is read in place, which cannot be spilled: "
            f"{', '.join(table_bytes)} ({format_size(needed, round_up=True)})."
        )
    return Size(cap - needed)


class ReadInPlace(WeightKind):
    def __init__(self, weight: Weight, backend: Backend, scope: Scope) -> None:
        super().__init__(Home.HOST)
        self._on_device = _show_to_device(weight, backend, scope)

    def placeholder(self, weight: Weight, lender: "weakref.ref[Lender]") -> torch.Tensor:
        return self._on_device

    def write(self, weight: Weight, values: torch.Tensor | Weight, is_served: bool) -> list[Weight]:
        if isinstance(values, torch.Tensor):  # Else it has been written where it lies.
            with torch.no_grad():
                self._on_device.copy_(values)
        return []

    def unlock(self) -> None:
        """Drop our view. The pages are unlocked when the last one goes."""
        self._on_device = torch.empty(0)


def _show_to_device(weight: Weight, backend: Backend, scope: Scope) -> torch.Tensor:
    """Move the stored table to pages of its own, and return it as the device sees it there."""
    (part,) = weight.stored_layout.parts
    if not (weight.is_private or fits_in_ram(part.nbytes)):
        raise ValueError(f"{weight.name} cannot be read in place: {format_size(part.nbytes)} of RAM is not free.")
    pages = anonymous_pages(max(1, part.nbytes))
    with reading(weight.source.files):
        for offset, data in weight.source.pieces:
            for start in range(0, data.numel(), _BYTES_BETWEEN_CHECKS):
                scope.checkpoint()
                chunk = data[start : start + _BYTES_BETWEEN_CHECKS]
                pages[offset + start :][: chunk.numel()].copy_(chunk)
    with torch.inference_mode(False):
        try:
            shown = backend.view_of_host(pages)
        except (OSError, torch.OutOfMemoryError) as error:
            raise ValueError(f"{weight.name} cannot be read in place: {error}. Try look_up_on_cpu().") from None
        table = torch.nn.Parameter(part.view(shown), weight.stored.requires_grad)
    with torch.inference_mode(weight.stored.is_inference()):
        # A storage of just its size, or safetensors would take it for a slice and refuse to save it.
        weight.stored.data = part.view(from_dlpack(pages[: part.nbytes]))
    weight.move_to(weight.stored)
    _tallies.setdefault(table.untyped_storage(), Tally()).add(pages.numel(), in_file=False)
    return table
