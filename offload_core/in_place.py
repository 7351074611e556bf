"""Tables in locked RAM that the device's kernels read across the link, with no copy in VRAM."""

import weakref

import torch

from .backends import Backend
from .ram.locked_pages import Tally, anonymous_pages
from .scope import Scope
from .sizes import MIB
from .weight import Weight

_BYTES_BETWEEN_CHECKS = 32 * MIB

# A tally counts against the system's limit on locked RAM for as long as it lives.
_tallies: weakref.WeakKeyDictionary[torch.UntypedStorage, Tally] = weakref.WeakKeyDictionary()


def is_read_in_place(tensor: torch.Tensor) -> bool:
    """Whether the tensor is, or is a view of, a table that `read_in_place` keeps in RAM."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"is_read_in_place() takes a torch.Tensor, not {type(tensor).__name__}.")
    return _is_plain(tensor) and tensor.untyped_storage() in _tallies


def show_to_device(weight: Weight, backend: Backend, scope: Scope) -> torch.Tensor:
    """Move the stored table to pages of its own, and return it as the device sees it there."""
    if not _is_plain(weight.stored):
        raise ValueError(f"{weight.name} is a {type(weight.stored).__name__}. Only a plain tensor is read in place.")
    pages = anonymous_pages(max(1, weight.stored_layout.nbytes))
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
        table = torch.nn.Parameter(weight.stored_layout.view(shown)[0], weight.stored.requires_grad)
    weight.stored.data = weight.stored_layout.view(pages)[0]
    weight.move_to(weight.stored)
    _tallies.setdefault(table.untyped_storage(), Tally()).add(pages.numel(), in_file=False)
    return table


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
