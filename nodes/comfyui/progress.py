"""ComfyUI's cancel button and progress bar, as the engine takes them."""

import comfy.model_management
import comfy.utils

from ...offload_core.facade import Scope


def watched_by_comfyui() -> Scope:
    bar = comfy.utils.ProgressBar(1)
    return Scope(check=comfy.model_management.throw_exception_if_processing_interrupted, progress=bar.update_absolute)
