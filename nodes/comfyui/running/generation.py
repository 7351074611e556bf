"""Generating token by token, which reads every weight of a text encoder hundreds of times."""

from typing import Any

import comfy.model_management
from comfy.cli_args import args

from ....offload_core.facade import arbiter_for, resolve_device
from ..settings import Settings
from .compiler import graphed_blocks
from .model import held_model
from .neighbours import listed_clones
from .patcher import SpillwayPatcher


def encoding_generates(tokens: Any) -> bool:
    """Encoders for music generate as they encode. Only those are given a seed."""
    if not isinstance(tokens, dict) or not tokens.get("generate_audio_codes", True):
        return False
    return "seed" in tokens or any(map(encoding_generates, tokens.values()))


def is_left_to_stock(ours: Any, stock: Any, generates: bool) -> bool:
    """Whether a clone of the loader's patcher should make this run, since CUDA graphs beat a call for each layer.

    Once stock has the encoder loaded, it also makes the runs that only encode, which saves loading it again.
    """
    if stock is None or not isinstance(ours, SpillwayPatcher) or ours.settings != Settings() or ours.origin.is_gguf:
        return False
    if (ours.model, ours.load_device) != (stock.model, stock.load_device) or not replays_graphs(stock):
        return False
    if not generates and (held_model(ours.model) or not listed_clones(ours)):
        return False
    room = ours.get_free_memory(ours.load_device) - comfy.model_management.minimum_inference_memory()
    return bool(stock.model_size() <= min(room, arbiter_for(resolve_device(ours.load_device)).limit()))


def replays_graphs(stock: Any) -> bool:
    return bool(stock.is_dynamic() and graphed_blocks(stock.model) and not getattr(args, "disable_cuda_graphs", True))


def stock_clone_like(ours: SpillwayPatcher, stock: Any) -> Any:
    """A clone of the loader's patcher, with all that nodes have since put on ours."""
    clone = stock.clone()
    vars(clone).update(vars(ours.clone()), parent=stock, size=clone.size)
    return clone
