"""Has ComfyUI run a stock loader again, which by itself never notices that its file has changed."""

import contextlib
import sys
from collections.abc import Iterator

from ...offload_core.facade import CheckpointError


@contextlib.contextmanager
def reloading_if_a_file_changed(is_adopted: bool) -> Iterator[None]:
    """This job fails. After it ComfyUI drops its cached results, as for *Unload Models and Execution Cache*."""
    try:
        yield
    except CheckpointError:
        # A program that embeds ComfyUI may have no server.
        server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
        if is_adopted and server is not None:
            server.prompt_queue.set_flag("free_memory", True)
        raise
