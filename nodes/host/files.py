"""Opens a model's file, whatever its form, and refuses by name what ComfyUI cannot read."""

import contextlib
import pickle
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import comfy.model_management
import comfy.utils
import torch

from ...offload_core.checkpoint import Checkpoint, open_checkpoint
from ...offload_core.errors import CheckpointError
from ...offload_core.ram.share import fits_in_ram
from ...offload_core.shards import is_index, open_shards, whole_of
from ...offload_core.spill import spilled
from .progress import watched_by_comfyui

_SAFETENSORS_SUFFIXES = (".safetensors", ".sft")
# By the end of a tensor's name. ComfyUI would leave these layers empty, or fail on their shapes.
_OTHER_LAYOUTS = {
    (".absmax", ".SCB"): "bitsandbytes",
    (".wscales",): "Nunchaku",
    (".qweight",): "GPTQ or AWQ",
    (".weight._data",): "Quanto",
}


def joined(names: Iterable[str]) -> str:
    return " + ".join(names)


def complaint_about_name(name: str) -> str | None:
    if name.lower().endswith(".gguf"):
        return f"{name} is a GGUF file, which Spillway cannot read. Use the model's safetensors file."
    return None


def read_model_file(path: str) -> Checkpoint:
    if complaint := complaint_about_name(path):
        raise CheckpointError(complaint)
    whole = whole_of(Path(path))
    if is_index(whole):
        checkpoint = open_shards(whole)
    else:
        checkpoint = open_checkpoint(path) if path.lower().endswith(_SAFETENSORS_SUFFIXES) else _read_torch_file(path)
    _refuse_other_layouts(path, checkpoint.tensors)
    return checkpoint


@contextlib.contextmanager
def blaming(name: str, kind: str) -> Iterator[None]:
    """ComfyUI's errors about a file's keys and shapes do not say which file it was."""
    try:
        yield
    except (AssertionError, LookupError, RuntimeError) as error:
        if comfy.model_management.is_oom(error):
            raise
        raise CheckpointError(f"{name} is not {kind} that this ComfyUI knows: {str(error)[:500]}") from error


def _refuse_other_layouts(path: str, tensors: Mapping[str, torch.Tensor]) -> None:
    for endings, layout in _OTHER_LAYOUTS.items():
        if any(key.endswith(endings) for key in tensors):
            raise CheckpointError(
                f"{path} is quantized in the layout of {layout}, which Spillway cannot read. "
                "Use a file that ComfyUI's own loaders open."
            )


def _read_torch_file(path: str) -> Checkpoint:
    """One too large for RAM goes straight to a spill file. torch can map only its zip format."""
    try:
        if fits_in_ram(Path(path).stat().st_size) or not zipfile.is_zipfile(path):
            return Checkpoint(*comfy.utils.load_torch_file(path, return_metadata=True))
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, EOFError, LookupError, RuntimeError) as error:
        raise CheckpointError(f"{path} is damaged, or is not a torch checkpoint of tensors alone.") from error
    # Where the stock loader looks for the weights.
    inner = state.get("state_dict", next(iter(state.values())) if len(state) == 1 else None)
    state = inner if isinstance(inner, dict) else state
    tensors = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
    copies = spilled(list(tensors.values()), watched_by_comfyui())
    return Checkpoint(state | dict(zip(tensors, copies, strict=True)), None)
