"""Runs the stock loaders so that a model's weights stay in its file.

Each function's further keywords are for the stock ones: ComfyUI passes them when it wants a model afresh.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import comfy.sd
import comfy.utils
import torch

from ...offload_core.checkpoint import Checkpoint
from ...offload_core.encodings.table import UNENCODED, encoding_named
from ...offload_core.errors import CheckpointError
from ...offload_core.shards import whole_of
from .encoding import pack_model, quantize_model
from .files import blaming, joined, read_model_file
from .model import Kind, OffloadedModel
from .no_copy import finish_loading, loading_without_copies, missing_share
from .patcher import SpillwayPatcher
from .progress import watched_by_comfyui
from .sampling import add_sampling_wrappers
from .text_encoder import OffloadedCLIP, prepare_text_encoder
from .vae import OffloadedVAE, prepare_vae

Options = Mapping[str, Any]

_HOST = torch.device("cpu")
# Stock fills missing layers with zeros. Some files do lack a part, such as a vision tower, but never most.
_MOST_MISSING = 0.5


def clip_types() -> list[str]:
    """Stock's `sdxl` is another name for its default."""
    first, *others = (each.name.lower() for each in comfy.sd.CLIPType)
    return [first, "sdxl", *others]


def clip_type_named(name: str) -> Any:
    if name not in clip_types():
        raise ValueError(f"type: {name!r} is not one of {', '.join(clip_types())}.")
    return getattr(comfy.sd.CLIPType, name.upper(), comfy.sd.CLIPType.STABLE_DIFFUSION)


def load_with_offload(
    path: str,
    name: str | None = None,
    weights: str = UNENCODED,
    device: torch.device | None = None,
    options: Options | None = None,
    **_: Any,
) -> SpillwayPatcher:
    name, checkpoint = name or Path(path).name, read_model_file(path)
    with blaming(path, "a diffusion model"), loading_without_copies():
        stock = comfy.sd.load_diffusion_model_state_dict(
            checkpoint.tensors, model_options=_placed(options, device), metadata=checkpoint.metadata
        )
    if stock is None:
        raise CheckpointError(f"{path} is not a diffusion model that this ComfyUI knows.")
    return _model(stock, name, weights, device, lambda **_: load_with_offload(path, name, weights, device, options))


def load_clip_with_offload(
    paths: Sequence[str],
    name: str | None = None,
    clip_type: Any = comfy.sd.CLIPType.STABLE_DIFFUSION,
    weights: str = UNENCODED,
    device: torch.device | None = None,
    embeddings: Any = None,
    options: Options | None = None,
) -> OffloadedCLIP:
    name, states = name or joined(Path(path).name for path in paths), []
    # Choosing each shard of one encoder is choosing it once.
    wholes = [str(whole_of(Path(path))) for path in paths]
    for path in dict.fromkeys(wholes):
        checkpoint = read_model_file(path)
        states.append(comfy.utils.convert_old_quants(checkpoint.tensors, "", metadata=checkpoint.metadata)[0])
    with blaming(name, "a text encoder"), loading_without_copies():
        stock = comfy.sd.load_text_encoder_state_dicts(states, embeddings, clip_type, _placed(options, device))

    def again(**_: Any) -> Any:
        return load_clip_with_offload(paths, name, clip_type, weights, device, embeddings, options).patcher

    return _clip(stock, name, weights, device, again)


def load_vae_with_offload(
    checkpoint: Checkpoint, name: str, device: torch.device | None, dtype: torch.dtype | None
) -> OffloadedVAE:
    with blaming(name, "a VAE"), loading_without_copies():
        stock = comfy.sd.VAE(sd=dict(checkpoint.tensors), metadata=checkpoint.metadata, device=device, dtype=dtype)
        stock.throw_exception_if_invalid()
    return _vae(stock, name, device, lambda **_: load_vae_with_offload(checkpoint, name, device, dtype).patcher)


def load_checkpoint_with_offload(
    path: str,
    name: str | None = None,
    weights: str = UNENCODED,
    clip_weights: str = UNENCODED,
    device: torch.device | None = None,
    embeddings: Any = None,
    options: Options | None = None,
    clip_options: Options | None = None,
    parts: Collection[Kind] = tuple(Kind),
) -> tuple[Any, Any, Any]:
    """As in stock, a part that the file lacks is None, or a VAE that refuses to run."""
    name, checkpoint = name or Path(path).name, read_model_file(path)
    with blaming(path, "a checkpoint"), loading_without_copies():
        loaded = comfy.sd.load_state_dict_guess_config(
            checkpoint.tensors,
            **{f"output_{kind.value}": kind in parts for kind in Kind},
            embedding_directory=embeddings,
            model_options=_placed(options, device),
            te_model_options=_placed(clip_options, device),
            metadata=checkpoint.metadata,
        )
    if loaded is None:
        raise CheckpointError(f"{path} is not a checkpoint that this ComfyUI knows.")

    def again(kind: Kind) -> tuple[Any, Any, Any]:
        settings = name, weights, clip_weights, device, embeddings, options, clip_options
        return load_checkpoint_with_offload(path, *settings, parts=[kind])

    model, clip, vae = loaded[:3]
    if model is not None:
        model = _model(model, name, weights, device, lambda **_: again(Kind.MODEL)[0])
    if clip is not None:
        clip = _clip(clip, name, clip_weights, device, lambda **_: again(Kind.CLIP)[1].patcher)
    if vae is not None and vae.first_stage_model is not None:
        vae = _vae(vae, name, device, lambda **_: again(Kind.VAE)[2].patcher)
    return model, clip, vae


def _placed(options: Options | None, device: torch.device | None) -> dict[str, Any]:
    # As text it equals no device, so a text encoder that runs on the CPU is not loaded as soon as it is built.
    placed = {**(options or {}), "offload_device": _HOST, "initial_device": "cpu"}
    return placed if device is None else {**placed, "load_device": device}


def _model(
    stock: Any, name: str, weights: str, device: torch.device | None, again: Callable[..., Any]
) -> SpillwayPatcher:
    patcher = _taken_over(stock, Kind.MODEL, name, weights, device, again)
    add_sampling_wrappers(patcher)
    return patcher


def _clip(stock: Any, name: str, weights: str, device: torch.device | None, again: Callable[..., Any]) -> OffloadedCLIP:
    prepare_text_encoder(stock.cond_stage_model, stock.patcher.is_dynamic())
    return OffloadedCLIP(stock, _taken_over(stock.patcher, Kind.CLIP, name, weights, device, again, torch.float32))


def _vae(stock: Any, name: str, device: torch.device | None, again: Callable[..., Any]) -> OffloadedVAE:
    prepare_vae(stock.first_stage_model)
    stock.patcher = _taken_over(stock.patcher, Kind.VAE, name, UNENCODED, device, again, stock.vae_dtype)
    stock.device = stock.patcher.load_device
    return OffloadedVAE(stock, stock.patcher)


def _taken_over(
    stock: Any,
    kind: Kind,
    name: str,
    weights: str,
    device: torch.device | None,
    again: Callable[..., Any],
    compute_dtype: torch.dtype | None = None,
) -> SpillwayPatcher:
    model, device, (quantizing, packing) = stock.model, device or stock.load_device, encoding_named(weights)
    if (missing := missing_share(model)) > _MOST_MISSING:
        raise CheckpointError(
            f"{name} lacks {missing:.0%} of the weights of the model that ComfyUI takes it for. "
            "Check that it is the right file and, for a text encoder, the right type."
        )
    finish_loading(model, stock.is_dynamic())
    if quantizing is not None:
        quantize_model(kind.network_of(model), quantizing, device, name, watched_by_comfyui())
    model.spillway = OffloadedModel(model, kind, name, device, stock.is_dynamic(), compute_dtype)
    if packing is not None:
        pack_model(model.spillway, packing, device, watched_by_comfyui())
    patcher = SpillwayPatcher(model, device, _HOST)
    patcher.take_patches_of(stock)
    patcher.cached_patcher_init = (again, ())
    return patcher
