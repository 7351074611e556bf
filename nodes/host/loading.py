"""Runs the stock loader so that the model's weights stay in the file."""

from pathlib import Path
from typing import Any

import comfy.sd
import comfy.utils
import torch

from ...offload_core.checkpoint import Checkpoint, open_checkpoint
from ...offload_core.errors import CheckpointError
from .model import OffloadedModel
from .no_copy import loading_without_copies
from .patcher import SpillwayPatcher
from .sampling import add_sampling_wrappers

_SAFETENSORS_SUFFIXES = (".safetensors", ".sft")


def load_with_offload(path: str, name: str | None = None, weights: str = "as stored", **_: Any) -> SpillwayPatcher:
    """Further keywords are for the stock loaders: ComfyUI passes them when it wants the model afresh."""
    name = name or Path(path).name
    if path.lower().endswith(_SAFETENSORS_SUFFIXES):
        checkpoint = open_checkpoint(path)
    else:
        checkpoint = Checkpoint(*comfy.utils.load_torch_file(path, return_metadata=True))
    host = torch.device("cpu")
    with loading_without_copies():
        stock = comfy.sd.load_diffusion_model_state_dict(
            checkpoint.tensors, model_options={"offload_device": host}, metadata=checkpoint.metadata
        )
    if stock is None:
        raise CheckpointError(f"{path} is not a diffusion model that this ComfyUI knows.")
    stock.model.spillway = OffloadedModel(stock.model, stock.load_device, name, weights, dynamic=stock.is_dynamic())
    patcher = SpillwayPatcher(stock.model, stock.load_device, host)
    patcher.cached_patcher_init = (load_with_offload, (path, name, weights))
    add_sampling_wrappers(patcher)
    return patcher
