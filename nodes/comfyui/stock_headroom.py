"""On Windows, keeps stock dynamic models out of the VRAM that ours hold.

comfy-aimdo compares the budget of Windows with the allocations that it has hooked, and our pages are not among those.
No allocation fails there to tell it, so it would fill the card a second time. Its headroom grows by what we hold.
"""

import threading

import comfy_aimdo.control
import torch
from comfy.cli_args import args

from ...offload_core.facade import GIB, MIB, Backend, backend_for, resolve_device

# comfy-aimdo's own: what it leaves of the card by default, and of the budget.
_DEFAULT_HEADROOM, _BELOW_BUDGET = 256 * MIB, 512 * MIB

_card_bytes: dict[Backend, int] = {}
_lock = threading.Lock()
_is_outdated = False
_own_headroom = _last_set = -1


def show_our_vram_to_stock(device: torch.device) -> None:
    backend = backend_for(resolve_device(device))
    if backend.adapter is not None and hasattr(comfy_aimdo.control.lib, "set_simple_vram_headroom"):
        _card_bytes[backend] = backend.memory().total
        backend.paged.watchers.add(_follow_our_vram)


def _follow_our_vram() -> None:
    """Finalizers call this too, so it never waits: whoever has the lock goes round again."""
    global _is_outdated
    _is_outdated = True
    while _is_outdated and _lock.acquire(blocking=False):
        try:
            _is_outdated = False
            _set_headroom()
        finally:
            _lock.release()


def _set_headroom() -> None:
    """There is one headroom for all cards. Once we hold nothing, it is as it was."""
    global _own_headroom, _last_set
    _own_headroom = _stocks_own_headroom()
    _last_set = max(_headroom_on(backend, _own_headroom) for backend in [*_card_bytes])
    comfy_aimdo.control.lib.set_simple_vram_headroom(_last_set)


def _headroom_on(backend: Backend, own: int) -> int:
    held, vram = backend.paged.nbytes, backend.adapter.vram() if backend.adapter else None
    if not held or vram is None:
        return own + held
    return held + max(own, _card_bytes[backend] - vram.budget + _BELOW_BUDGET)


def _stocks_own_headroom() -> int:
    # Newer versions tell it, and let other packs change it.
    if ask := getattr(comfy_aimdo.control, "get_simple_vram_headroom", None):
        return _own_headroom if (current := int(ask())) == _last_set else current
    return _DEFAULT_HEADROOM if args.reserve_vram is None else int(args.reserve_vram * GIB)
