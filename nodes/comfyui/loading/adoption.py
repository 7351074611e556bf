"""Turns a clone of any loader's patcher into one of ours. It keeps its module, its patches and its identity."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import comfy.controlnet
import torch
from comfy.patcher_extension import CallbacksMP

from ..choices import joined
from ..gguf.borrowing import decodes_as_we_do, files_of_its_model, is_its_patcher
from ..mixins import with_mixin
from ..origin import Kind, Origin
from ..running.capped import Capped, handles_its_own_weights, overrides_weight_methods
from ..running.graph import files_of_the_loader
from ..running.model import held_model
from ..running.patcher import ORIGIN_KEY, SpillwayPatcher
from ..running.sampling import add_sampling_wrappers
from ..running.side_model import SideForward, end_with_its_node
from ..running.stock_files import files_named_by
from ..running.stock_state import SHARED_BY_CLONES
from ..running.text_encoder import override_encoder_methods, override_small_tables
from ..running.vae import override_vae_methods

_ROOT = "_spillway_root"
_METHODS: dict[Kind, Callable[[torch.nn.Module, bool], list[Any]]] = {
    Kind.MODEL: lambda model, dynamic: [],
    Kind.CLIP: override_encoder_methods,
    Kind.VAE: override_vae_methods,
    Kind.SIDE: override_small_tables,
}


def origin_of(owner: Any, kind: Kind, name: str) -> Origin:
    stock = kind.patcher_of(owner)
    stock_class = next(each for each in type(stock).__mro__ if each.__module__ == "comfy.model_patcher")
    origin = Origin(kind, name, stock_class, stock.is_dynamic(), _compute_dtype(owner, kind), _METHODS[kind])
    return origin._replace(enclose_forward=SideForward) if kind is Kind.SIDE else origin


def stays_with_its_pack(stock: Any) -> bool:
    """Whether the engine cannot take it, since its own pack moves its weights."""
    return not _is_gguf_that_we_can_run(stock) and handles_its_own_weights(stock)


def name_and_files(stock: Any, kind: Kind) -> tuple[str, tuple[str, ...]]:
    """Many loaders do not record their files, which the running job's graph names all the same."""
    is_gguf = _is_gguf_that_we_can_run(stock)
    paths = _gguf_files_of(stock, kind) if is_gguf else files_named_by(stock) or files_of_the_loader()
    return name_of(paths, kind.network_of(stock.model)), paths


def name_of(paths: Sequence[str], model: Any) -> str:
    return joined(dict.fromkeys(Path(path).name for path in paths)) or type(model).__name__


def adopted(owner: Any, kind: Kind) -> Any:
    """Return a clone of the owner's patcher, as one of ours. The engine takes the module when that is first loaded."""
    stock = kind.patcher_of(owner)
    clone = stock.clone()
    if stays_with_its_pack(stock):
        clone.__class__ = with_mixin(Capped, type(clone))
        if kind is Kind.MODEL:
            add_sampling_wrappers(clone)
        return clone
    (name, paths), is_gguf = name_and_files(stock, kind), _is_gguf_that_we_can_run(stock)
    origin = origin_of(owner, kind, name)._replace(is_adopted=True, paths=paths, is_gguf=is_gguf)
    make_ours(clone, origin).parent = _root_for(stock, origin)
    return clone


def make_ours(patcher: Any, origin: Origin) -> SpillwayPatcher:
    getattr(patcher.model, "dynamic_patchers", set()).discard(id(patcher))
    is_stock_class = type(patcher) is origin.stock_class or origin.is_gguf
    patcher.__class__ = SpillwayPatcher if is_stock_class else with_mixin(SpillwayPatcher, type(patcher))
    patcher.set_attachments(ORIGIN_KEY, origin)
    if origin.kind is Kind.MODEL:
        add_sampling_wrappers(patcher)
    elif origin.kind in (Kind.SIDE, Kind.VAE):
        patcher.add_callback_with_key(CallbacksMP.ON_LOAD, ORIGIN_KEY, end_with_its_node)
    return patcher  # type: ignore[no-any-return]


def _is_gguf_that_we_can_run(patcher: Any) -> bool:
    return is_its_patcher(patcher) and not overrides_weight_methods(patcher) and decodes_as_we_do(patcher.model)


def _gguf_files_of(patcher: Any, kind: Kind) -> tuple[str, ...]:
    """That pack does not say which files it read."""
    if held := held_model(patcher.model):
        return held.origin.paths
    return files_of_its_model(patcher.model, "diffusion_models" if kind is Kind.MODEL else "text_encoders")


def _root_for(stock: Any, origin: Origin) -> SpillwayPatcher:
    """A patcher of ours that lives as long as the loader's, to be the parent of our clones.

    When a loaded clone is dropped, ComfyUI lists its parent in its place. Were that a stock one, nobody could ask for
    our memory.
    """
    first = stock
    while first.parent is not None and first.parent.model is stock.model:
        first = first.parent
    if _ROOT not in vars(first):
        root = vars(first)[_ROOT] = SpillwayPatcher(stock.model, stock.load_device, stock.offload_device, stock.size)
        root.__dict__.update({name: vars(stock)[name] for name in SHARED_BY_CLONES if name in vars(stock)})
        root.set_attachments(ORIGIN_KEY, origin)
    return vars(first)[_ROOT]  # type: ignore[no-any-return]


def _compute_dtype(owner: Any, kind: Kind) -> torch.dtype | None:
    """Of side models, only a ControlNet says. The widest type never counts too little scratch for the others."""
    dtype: torch.dtype | None = torch.float32
    if kind is Kind.MODEL:
        dtype = None
    elif kind is Kind.VAE:
        dtype = owner.vae_dtype
    elif isinstance(owner, comfy.controlnet.ControlNet):
        dtype = owner.manual_cast_dtype or owner.control_model.dtype
    return dtype
