"""ComfyUI's launch flags about memory, each meaning for our models what it means for stock's."""

import dataclasses

import comfy.memory_management
import comfy.model_management
from comfy.cli_args import args

from ...offload_core.facade import AUTO, DEFAULT_KEEP_FREE, GIB, ApplicationRam, Budget, Size


def may_lock() -> bool:
    return not args.disable_pinned_memory


def may_overlap() -> bool:
    return not (args.disable_async_offload or args.async_offload == 0)


def may_map_files() -> bool:
    return not args.disable_mmap


def reserved_vram() -> int:
    """What `keep_free = auto` is."""
    reserved = DEFAULT_KEEP_FREE if args.reserve_vram is None else comfy.model_management.extra_reserved_memory()
    return int(reserved + args.vram_headroom * GIB)


def within_flags(budget: Budget, least_bytes: int) -> Budget:
    """`--novram` keeps as little on the card as will run, unless a node says otherwise."""
    return dataclasses.replace(budget, vram=Size(least_bytes)) if args.novram and budget.vram == AUTO else budget


def own_ram() -> ApplicationRam:
    # Below this headroom ComfyUI drops nodes' outputs, the conditioning among them.
    headroom = comfy.memory_management.RAM_CACHE_HEADROOM
    return ApplicationRam(int(comfy.model_management.TOTAL_PINNED_MEMORY), int(headroom))
