"""Puts a model from a stock loader under the engine: the same file is opened again, and its patches carried over."""

import inspect
import logging
import weakref
from pathlib import Path
from typing import Any

import comfy.model_patcher
import comfy.sd
import torch

from ...offload_core import CheckpointError
from . import loading
from .model import Kind
from .neighbours import unload_clones
from .patcher import COMPILE_KEY, SpillwayPatcher
from .sampling import add_sampling_wrappers

logger = logging.getLogger(__name__)

_STOCK_PATCHERS = (comfy.model_patcher.ModelPatcher, comfy.model_patcher.CoreModelPatcher)
# By the stock model, so that all its branches share one, and changing a setting or a LoRA loads nothing again.
_twins: weakref.WeakKeyDictionary[torch.nn.Module, SpillwayPatcher] = weakref.WeakKeyDictionary()


class ForeignModelError(TypeError):
    """Its text is the reason, as a clause."""


def adopted(owner: Any, kind: Kind) -> SpillwayPatcher:
    """A clone with all that nodes have done to the stock MODEL, CLIP or VAE, which stays as it is."""
    stock = owner if kind is Kind.MODEL else owner.patcher
    _require_stock(owner, stock)
    twin = _twins.get(stock.model)
    if twin is None or twin.offloaded.has_lost_a_file():
        twin = _load_again(owner, stock, kind)
        _require_alike(stock, twin, compare_settings=stock.cached_patcher_init is None)
        twin.offloaded.is_adopted, _twins[stock.model] = True, twin
        unload_clones(stock)
        copy = "" if stock.is_dynamic() else " The stock loader keeps its own copy in RAM, which `ram` does not cover."
        logger.info("Spillway: %s from a stock loader now runs on Spillway.%s", twin.offloaded.name, copy)
    clone: SpillwayPatcher = twin.clone()
    clone.take_patches_of(stock)
    clone.load_device = stock.load_device
    if kind is Kind.MODEL:
        add_sampling_wrappers(clone)
    return clone


def _require_stock(owner: Any, stock: Any) -> None:
    if type(stock) not in _STOCK_PATCHERS or (owner is not stock and type(owner) not in (comfy.sd.CLIP, comfy.sd.VAE)):
        raise ForeignModelError(f"another pack manages its memory ({type(stock).__name__}, {type(owner).__name__})")
    # These hold on to the stock model's own layers, and would do nothing to ours.
    tied = [
        *(f"the injection {key!r}" for key in stock.injections),
        *(f"the patch of {key}" for key, value in stock.object_patches.items() if "." in key and callable(value)),
        *("torch.compile" for keyed in stock.wrappers.values() if COMPILE_KEY in keyed),
        *("the patch of diffusion_model" for key in stock.object_patches if key == "diffusion_model"),
    ]
    if tied:
        raise ForeignModelError(f"an earlier node has tied {tied[0]} to its layers. Put this node before that one")


def _load_again(owner: Any, stock: Any, kind: Kind) -> SpillwayPatcher:
    if stock.cached_patcher_init is None and kind is Kind.VAE:  # Small ones, and all in older ComfyUI, name no file.
        state = {**owner.get_sd(), **{key: kept.weight for key, kept in stock.backup.items()}}
        with torch.inference_mode(False):
            tensors = {key: tensor.detach().to("cpu", copy=True) for key, tensor in state.items()}
        try:
            return _patcher(loading.vae_from_tensors(tensors, type(stock.model).__name__, None, stock.load_device))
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
            return _patcher(loading.load_vae_with_offload(path, given.get("metadata"), device))
        case {"ckpt_paths": paths, "clip_type": clip_type}:
            settings = {"device": device, "embeddings": embeddings, "options": options}
            return _patcher(loading.load_clip_with_offload(paths, clip_type=clip_type, **settings))
        case {"ckpt_path": path}:
            settings = {"device": device, "embeddings": embeddings, "options": options, "clip_options": clip_options}
            parts = loading.load_checkpoint_with_offload(path, Path(path).name, parts=[kind], **settings)
            return _patcher(parts[list(Kind).index(kind)])
    raise ForeignModelError("its loader does not say which file it came from")


def _patcher(loaded: Any) -> SpillwayPatcher:
    patcher: SpillwayPatcher = getattr(loaded, "patcher", loaded)
    return patcher


def _require_alike(stock: Any, twin: SpillwayPatcher, compare_settings: bool) -> None:
    """Some packs change a model in place, which the file does not have."""
    fresh, patched = dict(twin.model.named_modules()), tuple(stock.object_patches_backup)
    for path, module in stock.model.named_modules():
        if any(f"{path}.".startswith(f"{key}.") for key in patched):  # By whichever clone ran last.
            continue
        other = fresh.get(path)
        if type(module).__qualname__ != type(other).__qualname__:
            raise ForeignModelError(f"another pack has changed its layer {path}")
        for name, value in vars(module).items():
            is_replaced = callable(value) and callable(getattr(type(module), name, None))
            is_foreign = not getattr(value, "__module__", "").startswith(("comfy.", "torch."))
            if is_replaced and is_foreign and f"{path}.{name}" not in patched:
                raise ForeignModelError(f"another pack has replaced {path}.{name}")
        for name, value in vars(other).items() if compare_settings else ():
            is_setting = isinstance(value, bool | int | float | str) and not name.startswith(("comfy_", "model_"))
            if is_setting and name != "lowvram_patch_counter" and getattr(module, name, None) != value:
                raise ForeignModelError(f"its loader does not say which file it came from, and {name} is set there")
