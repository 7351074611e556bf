"""Tables in locked RAM that the device's kernels read across the link, with no copy in VRAM."""

import weakref
from collections.abc import Mapping

import torch
from torch.utils.dlpack import from_dlpack

from .backends import Backend
from .file_map import reading
from .layout import is_plain
from .ram.locked_pages import Tally, anonymous_pages
from .ram.share import fits_in_ram
from .scope import Scope
from .sizes import MIB, Size, format_size
from .system_ram import system_ram
from .weight import Weight

_BYTES_BETWEEN_CHECKS = 32 * MIB

# A tally counts against the system's limit on locked RAM for as long as it lives.
_tallies: weakref.WeakKeyDictionary[torch.UntypedStorage, Tally] = weakref.WeakKeyDictionary()


def is_read_in_place(tensor: torch.Tensor) -> bool:
    """Whether the tensor is, or is a view of, a table that `read_in_place` keeps in RAM."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"is_read_in_place() takes a torch.Tensor, not {type(tensor).__name__}.")
    return is_plain(tensor) and tensor.layout == torch.strided and tensor.untyped_storage() in _tallies


def ram_left(ram: Size, table_bytes: Mapping[str, int]) -> Size:
    """What these tables, by name, leave of a budget. They cannot be spilled, so one that is too small is refused."""
    needed = sum(table_bytes.values())
    if not needed or (cap := ram.resolve(system_ram().total)) is None:
        return ram
    if cap < needed:
        raise ValueError(
            f"ram: {format_size(cap)} is too little for what is read in place, which cannot be spilled: "
            f"{', '.join(table_bytes)} ({format_size(needed, round_up=True)})."
        )
    return Size(cap - needed)


def show_to_device(weight: Weight, backend: Backend, scope: Scope) -> torch.Tensor:
    """Move the stored table to pages of its own, and return it as the device sees it there."""
    (part,) = weight.stored_layout.parts
    if not (weight.is_private or fits_in_ram(part.nbytes)):
        raise ValueError(f"{weight.name} cannot be read in place: {format_size(part.nbytes)} of RAM is not free.")
    pages = anonymous_pages(max(1, part.nbytes))
    with reading(weight.origin.files):
        for offset, data in weight.origin.pieces:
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
