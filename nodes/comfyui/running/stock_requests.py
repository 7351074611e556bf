"""How much of ComfyUI's request for VRAM a `high` model must meet.

To load a stock model, ComfyUI asks for room for all its weights, though it can stream them. It needs only the room
for its activations. It passes on just the larger number, so the smaller one is read from its loading function's frame.
"""

import inspect

import comfy.model_management
import torch

from ....offload_core.facade import GIB

_ROOM_TO_STREAM = GIB


def bytes_really_lacking(device: torch.device) -> int | None:
    """None if the request must be met whole: it is for no stock model, or for a model that cannot stream."""
    manager, frame = comfy.model_management, inspect.currentframe()
    while frame is not None and (frame.f_code.co_name != "load_models_gpu" or frame.f_globals is not vars(manager)):
        frame = frame.f_back
    load = {} if frame is None else frame.f_locals
    streams = manager.lowvram_available and manager.vram_state is not manager.VRAMState.HIGH_VRAM
    if "extra_mem" not in load or load.get("force_full_load", True) or not streams:
        return None
    if any(hasattr(type(model), "offloaded") for model in load["models"]):  # The arbiter makes room for ours.
        return None
    weight_bytes = sum(
        min(each.model_size(), _ROOM_TO_STREAM + _unstreamable_bytes(each.model)) for each in load["models"]
    )
    return int(load["extra_mem"] + weight_bytes - manager.get_free_memory(device))


def _unstreamable_bytes(model: torch.nn.Module) -> int:
    """ComfyUI leaves a layer of torch's own on the CPU if it does not fit, and the model then fails."""
    plain = (module for module in model.modules() if not hasattr(module, "comfy_cast_weights"))
    return sum(each.nbytes for module in plain for each in module.parameters(recurse=False))
