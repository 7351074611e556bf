"""Keeps ComfyUI's own model compiler, and its CUDA graphs, away from the engine's steps.

That compiler records a forward's allocations and replays them from memory outside torch's cache. It expects each block
to allocate the same every time and to keep nothing, which streaming does not do. Activations in its memory cannot be
measured, and a recording that ran out of memory cannot be started again.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import comfy.model_prefetch
import torch
from comfy.cli_args import args

_lock = threading.Lock()
_threads_in_steps: set[int] = set()
_was_disabled = False


@contextlib.contextmanager
def without_comfy_compiler() -> Iterator[None]:
    """Acts as `--disable-comfy-compiler`, and pauses the recording of a stock model that has called ours."""
    global _was_disabled
    if (thread := threading.get_ident()) in _threads_in_steps:  # Pauses do not nest.
        yield
        return
    try:
        with _lock:
            if not _threads_in_steps:
                _was_disabled = getattr(args, "disable_comfy_compiler", False)
            _threads_in_steps.add(thread)
            args.disable_comfy_compiler = True
        with getattr(comfy.model_prefetch, "pause_malloc_graph", contextlib.nullcontext)():
            yield
    finally:
        with _lock:
            _threads_in_steps.discard(thread)
            if not _threads_in_steps:
                args.disable_comfy_compiler = _was_disabled


def graphed_blocks(model: Any) -> list[torch.nn.Module]:
    """The blocks that dynamic VRAM would replay as CUDA graphs, while their weights stay where they are."""
    groups = model.get_dynamic_vram__units() if hasattr(model, "get_dynamic_vram__units") else ()
    return [unit[0] if isinstance(unit, list | tuple) else unit for group in groups for unit in group]


def forbid_graphs(model: torch.nn.Module) -> None:
    """A graph would go on reading addresses that the engine has since given to other weights.

    Stock sets this handle anew whenever it loads. A model that finds none at all computes its attention another way.
    """
    for block in graphed_blocks(model):
        vars(block)["_v_block"] = None
