"""Opens a GGUF file as ComfyUI's flags allow, and turns what it stores into tensors that ComfyUI can load."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ....offload_core.facade import (
    PLAIN_KINDS,
    CheckpointError,
    GgufFile,
    GgufTensor,
    files_of,
    open_gguf,
    reading,
    tensor_of,
)
from .. import flags
from ..progress import watched_by_comfyui

TOKEN_TABLE = "token_embd.weight"  # Every language model of llama.cpp's has one.


class UnusableError(Exception):
    """Its message is the rest of a sentence that starts with the file's name."""


@contextmanager
def opened_gguf(path: Path) -> Iterator[GgufFile]:
    """Names the file in an `UnusableError` that the block raises."""
    file = open_gguf(path, copying=None if flags.may_map_files() else watched_by_comfyui())
    with reading(files_of(each.data for each in file.tensors.values())):
        try:
            yield file
        except UnusableError as error:
            raise CheckpointError(f"{path} {error}.") from None


def is_vision_tower(file: GgufFile) -> bool:
    return TOKEN_TABLE not in file.tensors and any(name.startswith("v.blk.") for name in file.tensors)


def as_tensor(
    stored: GgufTensor, dtype: torch.dtype, interleaved_heads: int = 0, as_blocks: bool = False
) -> torch.Tensor:
    """`dtype` is what quantized values read as. A vector is decoded at once, since models use those in any way."""
    is_vector = len(stored.shape) < 2
    try:
        tensor = tensor_of(stored, torch.float32 if is_vector else dtype, interleaved_heads, as_blocks)
    except NotImplementedError:
        raise UnusableError(f"has weights of the type {stored.kind}, which the gguf package cannot decode") from None
    is_decoded = is_vector and (stored.kind not in PLAIN_KINDS or stored.kind == "BF16" or interleaved_heads)
    return tensor.to(torch.float32, copy=True) if is_decoded else tensor
