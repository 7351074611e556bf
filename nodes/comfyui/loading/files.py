"""Opens a model's file, whatever its form, and refuses by name what ComfyUI cannot read."""

import contextlib
import functools
import pickle
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.utils
import torch
from torch.utils._pytree import tree_leaves

from ....offload_core.facade import (
    Checkpoint,
    CheckpointError,
    FileMap,
    changed_error,
    file_version,
    files_of,
    fits_in_ram,
    is_gguf,
    is_index,
    is_plain,
    open_checkpoint,
    open_shards,
    plain_parts,
    read_checkpoint,
    reading,
    spilled,
    whole_of,
    with_values,
)
from ..choices import NOT_A_CHECKPOINT
from ..progress import watched_by_comfyui
from .quantization_marks import refuse_unmarked_scales

_SAFETENSORS_SUFFIXES = (".safetensors", ".sft")
# By the end of a tensor's name. ComfyUI would leave these layers empty, or fail on their shapes.
_OTHER_LAYOUTS = {
    (".absmax", ".SCB"): "bitsandbytes",
    (".wscales",): "Nunchaku",
    (".qweight",): "GPTQ or AWQ",
    (".weight._data",): "Quanto",
}


def read_model_file(path: str) -> Checkpoint:
    if is_gguf(path):
        raise CheckpointError(f"{path} {NOT_A_CHECKPOINT}")
    whole = whole_of(Path(path))
    open_safetensors: Callable[[Path], Checkpoint] = open_checkpoint
    if comfy.utils.DISABLE_MMAP:
        open_safetensors = functools.partial(read_checkpoint, scope=watched_by_comfyui())
    if is_index(whole):
        checkpoint = open_shards(whole, open_safetensors)
    else:
        checkpoint = (
            open_safetensors(whole) if path.lower().endswith(_SAFETENSORS_SUFFIXES) else _read_torch_file(whole)
        )
    _refuse_other_layouts(path, checkpoint.tensors)
    with reading(_files_of([checkpoint.tensors])):
        refuse_unmarked_scales(path, checkpoint)
    return checkpoint


@contextlib.contextmanager
def blaming(name: str, kind: str, *states: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """Name the file in ComfyUI's errors about its keys and shapes.

    `states` are the tensors that ComfyUI is given. If their file changes while it loads them, that is the error.
    """
    with reading(_files_of(states)):
        try:
            yield
        except (AssertionError, LookupError, RuntimeError) as error:
            if comfy.model_management.is_oom(error):
                raise
            raise CheckpointError(f"{name} is not {kind} that this ComfyUI knows: {str(error)[:500]}") from error


def _files_of(states: Iterable[Mapping[str, Any]]) -> set[FileMap]:
    tensors = (each for state in states for each in state.values() if isinstance(each, torch.Tensor))
    parts = (part for each in tensors for part in plain_parts(each))
    return files_of(each for each in parts if is_plain(each) and each.layout == torch.strided)


def _refuse_other_layouts(path: str, tensors: Mapping[str, torch.Tensor]) -> None:
    for endings, layout in _OTHER_LAYOUTS.items():
        if any(key.endswith(endings) for key in tensors):
            raise CheckpointError(
                f"{path} is quantized in the layout of {layout}, which Spillway cannot read. "
                "Use a file that ComfyUI's own loaders open."
            )


def _read_torch_file(path: Path) -> Checkpoint:
    version = file_version(path)
    try:
        state = _torch_state(path)
    except Exception as error:
        if file_version(path) != version:
            raise changed_error(path) from None
        if isinstance(error, pickle.UnpicklingError | zipfile.BadZipFile | EOFError | LookupError | RuntimeError):
            raise CheckpointError(f"{path} is damaged, or is not a torch checkpoint of tensors alone.") from error
        raise
    if file_version(path) != version:
        raise changed_error(path)
    return Checkpoint(state, None)


def _torch_state(path: Path) -> dict[str, Any]:
    """Load a torch checkpoint. One too large for RAM goes to a spill file, if it is in torch's zip format."""
    may_map, fits = not comfy.utils.DISABLE_MMAP, fits_in_ram(path.stat().st_size)
    mapped, is_zip = may_map and comfy.utils.MMAP_TORCH_FILES, zipfile.is_zipfile(path)
    if is_zip and (mapped or not fits) and (state := _read_in_parts(path, mapped)) is not None:
        return state
    if fits or not (is_zip and may_map):
        return _loaded(path, map_location="cpu")
    state = _loaded(path, map_location="cpu", mmap=True)
    tensors = _tensors_in(state)
    return state | dict(zip(tensors, spilled(list(tensors.values()), watched_by_comfyui()), strict=True))


def _read_in_parts(path: Path, mapped: bool) -> dict[str, Any] | None:
    """Map or read the tensors ourselves, since nothing guards torch's own map. None means that torch must."""
    try:
        state = _loaded(path, map_location="meta")
    except NotImplementedError:  # Not every kind of tensor exists on that device.
        return None
    shells = _tensors_in(state)
    if sum(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(state)) > len(shells):  # Some are nested.
        return None
    tensors = with_values(shells, path, mapped, watched_by_comfyui())
    return None if tensors is None else state | tensors


def _loaded(path: Path, **options: Any) -> dict[str, Any]:
    """The weights, from where the stock loader looks for them."""
    state: dict[str, Any] = torch.load(path, weights_only=True, **options)
    if not isinstance(state, dict):
        raise LookupError("it holds no names")
    inner = state.get("state_dict", next(iter(state.values())) if len(state) == 1 else None)
    return inner if isinstance(inner, dict) else state


def _tensors_in(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
