"""Puts a model from a stock loader under the engine: the same file is opened again, and its patches carried over."""

import inspect
import logging
import weakref
from pathlib import Path
from typing import Any

import torch

from ...offload_core import CheckpointError
from ...offload_core.checkpoint import Checkpoint
from . import loading
from .files import read_model_file
from .foreign import ForeignModelError, require_alike, require_same_settings, require_stock
from .model import Kind
from .neighbours import unload_clones
from .patcher import SpillwayPatcher
from .sampling import add_sampling_wrappers

logger = logging.getLogger(__name__)

# By the stock model, so that all its branches share one, and changing a setting or a LoRA loads nothing again.
_twins: weakref.WeakKeyDictionary[torch.nn.Module, SpillwayPatcher] = weakref.WeakKeyDictionary()


def adopted(owner: Any, kind: Kind) -> SpillwayPatcher:
    """A clone with all that nodes have done to the stock MODEL, CLIP or VAE, which stays as it is."""
    stock = kind.patcher_of(owner)
    require_stock(owner, stock)
    twin = _twins.get(stock.model)
    if twin is None or twin.offloaded.has_lost_a_file():
        twin = kind.patcher_of(_load_again(owner, stock, kind))
        require_alike(stock, twin)
        if stock.cached_patcher_init is None:
            require_same_settings(stock, twin)
        twin.offloaded.is_adopted, _twins[stock.model] = True, twin
        unload_clones(stock)
        copy = "" if stock.is_dynamic() else " The stock loader keeps its own copy in RAM, which `ram` does not cover."
        logger.info("Spillway: %s from a stock loader now runs on Spillway.%s", twin.offloaded.name, copy)
    else:
        require_alike(stock, twin)
    clone: SpillwayPatcher = twin.clone()
    clone.take_patches_of(stock)
    clone.load_device = stock.load_device
    if kind is Kind.MODEL:
        add_sampling_wrappers(clone)
    return clone


def _load_again(owner: Any, stock: Any, kind: Kind) -> Any:
    if stock.cached_patcher_init is None and kind is Kind.VAE:  # Small ones, and all in older ComfyUI, name no file.
        state = {**owner.get_sd(), **{key: kept.weight for key, kept in stock.backup.items()}}
        with torch.inference_mode(False):
            tensors = {key: tensor.detach().to("cpu", copy=True) for key, tensor in state.items()}
        try:
            name, checkpoint = type(stock.model).__name__, Checkpoint(tensors, None)
            return loading.load_vae_with_offload(checkpoint, name, stock.load_device, owner.vae_dtype)
        except CheckpointError as error:
            raise ForeignModelError("its loader does not say which file it came from") from error
    loader, arguments = (stock.cached_patcher_init or (None, ()))[:2]
    if loader is None or loader.__module__ != "comfy.sd":
        raise ForeignModelError("it does not come from one of ComfyUI's own loaders")
    given, device = inspect.signature(loader).bind(*arguments).arguments, stock.load_device
    options, embeddings = given.get("model_options") or {}, given.get("embedding_directory")
    clip_options = given.get("te_model_options") or {}
    if options.get("custom_operations") or clip_options.get("custom_operations"):
        raise ForeignModelError("it runs on another pack's layers")
    match given:
        case {"unet_path": path}:
            return loading.load_with_offload(path, device=device, options=options)
        case {"vae_path": path}:
            checkpoint = read_model_file(path)
            checkpoint = checkpoint._replace(metadata=given.get("metadata") or checkpoint.metadata)
            return loading.load_vae_with_offload(checkpoint, Path(path).name, device, owner.vae_dtype)
        case {"ckpt_paths": paths, "clip_type": clip_type}:
            settings = {"device": device, "embeddings": embeddings, "options": options}
            return loading.load_clip_with_offload(paths, clip_type=clip_type, **settings)
        case {"ckpt_path": path}:
            settings = {"device": device, "embeddings": embeddings, "options": options, "clip_options": clip_options}
            parts = loading.load_checkpoint_with_offload(path, Path(path).name, parts=[kind], **settings)
            return parts[list(Kind).index(kind)]
    raise ForeignModelError("its loader does not say which file it came from")
