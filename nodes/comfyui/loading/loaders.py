"""Runs the stock loaders so that a model's weights stay in its file.

Each function's further keywords are for the stock ones: ComfyUI passes them when it wants a model afresh.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.ops
import comfy.sd
import comfy.utils
import torch

from ....offload_core.facade import UNENCODED, CheckpointError, eight_bit_for, is_gguf, whole_of
from ..choices import WEIGHT_DTYPES, clip_types, joined
from ..gguf.diffusion import diffusion_model_in
from ..gguf.encoders import text_encoders_in
from ..gguf.layers import addresses_of_bf16, fit_shapes, settle_types
from ..mixins import recast
from ..origin import Kind
from ..progress import watched_by_comfyui
from ..running.model import OffloadedModel
from ..running.patcher import SpillwayPatcher
from ..running.text_encoder import OffloadedCLIP, offloaded_clip
from ..running.vae import OffloadedVAE
from ..settings import Compute, Settings
from .adoption import make_ours, origin_of
from .files import blaming, read_model_file
from .no_copy import finish_loading, loading_without_copies, missing_share
from .quantizing import quantize_model

Options = Mapping[str, Any]

_HOST = torch.device("cpu")
_PARTS = (Kind.MODEL, Kind.CLIP, Kind.VAE)
# Stock fills missing layers with zeros. Some files do lack a part, such as a vision tower, but never most.
_MOST_MISSING = 0.5


def options_for(weight_dtype: str, path: str) -> Options:
    """Those that Load Diffusion Model passes for this choice."""
    if weight_dtype not in WEIGHT_DTYPES:
        raise ValueError(f"weight_dtype: {weight_dtype!r} is not one of {', '.join(WEIGHT_DTYPES)}.")
    if WEIGHT_DTYPES[weight_dtype] and is_gguf(path):
        raise ValueError(f"weight_dtype must be default for {Path(path).name}, since a GGUF file has its own types.")
    return WEIGHT_DTYPES[weight_dtype]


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
    compute: Compute = Compute.AS_STOCK,
    **_: Any,
) -> SpillwayPatcher:
    name, from_gguf = name or Path(path).name, is_gguf(path)
    checkpoint = diffusion_model_in(Path(path)) if from_gguf else read_model_file(path)
    # A GGUF file's layers have many types, so each must cast its own.
    placed = _placed(options, device) | ({"custom_operations": comfy.ops.manual_cast} if from_gguf else {})
    bf16 = addresses_of_bf16([checkpoint.tensors]) if from_gguf else None
    with (
        blaming(path, "a diffusion model", checkpoint.tensors),
        loading_without_copies(fit_shapes if from_gguf else None),
    ):
        stock = comfy.sd.load_diffusion_model_state_dict(
            checkpoint.tensors, model_options=placed, metadata=checkpoint.metadata
        )
    if stock is None:
        raise CheckpointError(f"{path} is not a diffusion model that this ComfyUI knows.")

    def again(**_: Any) -> Any:
        return load_with_offload(path, name, weights, device, options, compute)

    return _taken_over(stock, Kind.MODEL, name, Settings(weights=weights, compute=compute), device, again, bf16)


def load_clip_with_offload(
    paths: Sequence[str],
    name: str | None = None,
    clip_type: Any = comfy.sd.CLIPType.STABLE_DIFFUSION,
    weights: str = UNENCODED,
    device: torch.device | None = None,
    embeddings: Any = None,
    options: Options | None = None,
    compute: Compute = Compute.AS_STOCK,
) -> OffloadedCLIP:
    name = name or joined(Path(path).name for path in paths)
    # Choosing each shard of one encoder is choosing it once.
    wholes = dict.fromkeys(whole_of(Path(path)) for path in paths)
    from_gguf = text_encoders_in([path for path in wholes if is_gguf(path)])
    states = [
        from_gguf[path] if path in from_gguf else _encoder_in(path)
        for path in wholes
        if path in from_gguf or not is_gguf(path)
    ]
    bf16 = addresses_of_bf16(from_gguf.values()) if from_gguf else None
    with blaming(name, "a text encoder", *states), loading_without_copies(fit_shapes if from_gguf else None):
        stock = comfy.sd.load_text_encoder_state_dicts(states, embeddings, clip_type, _placed(options, device))

    def again(**_: Any) -> Any:
        return load_clip_with_offload(paths, name, clip_type, weights, device, embeddings, options, compute).patcher

    settings = Settings(weights=weights, compute=compute)
    return offloaded_clip(stock, _taken_over(stock, Kind.CLIP, name, settings, device, again, bf16))


def load_checkpoint_with_offload(
    path: str,
    name: str | None = None,
    weights: str = UNENCODED,
    clip_weights: str = UNENCODED,
    device: torch.device | None = None,
    embeddings: Any = None,
    options: Options | None = None,
    clip_options: Options | None = None,
    parts: Collection[Kind] = _PARTS,
    compute: Compute = Compute.AS_STOCK,
) -> tuple[Any, Any, Any]:
    """As in stock, a part that the file lacks is None, or a VAE that refuses to run."""
    name, checkpoint = name or Path(path).name, read_model_file(path)
    with blaming(path, "a checkpoint", checkpoint.tensors), loading_without_copies():
        loaded = comfy.sd.load_state_dict_guess_config(
            checkpoint.tensors,
            **{f"output_{kind.value}": kind in parts for kind in _PARTS},
            embedding_directory=embeddings,
            model_options=_placed(options, device),
            te_model_options=_placed(clip_options, device),
            metadata=checkpoint.metadata,
        )
    if loaded is None:
        raise CheckpointError(f"{path} is not a checkpoint that this ComfyUI knows.")

    def again(kind: Kind) -> tuple[Any, Any, Any]:
        settings = name, weights, clip_weights, device, embeddings, options, clip_options
        return load_checkpoint_with_offload(path, *settings, parts=[kind], compute=compute)

    model, clip, vae = loaded[:3]
    if model is not None:
        settings = Settings(weights=weights, compute=compute)
        model = _taken_over(model, Kind.MODEL, name, settings, device, lambda **_: again(Kind.MODEL)[0])
    if clip is not None:
        clip = offloaded_clip(
            clip,
            _taken_over(
                clip, Kind.CLIP, name, Settings(weights=clip_weights), device, lambda **_: again(Kind.CLIP)[1].patcher
            ),
        )
    if vae is not None and vae.first_stage_model is not None:
        vae = _vae(vae, name, device, lambda **_: again(Kind.VAE)[2].patcher)
    return model, clip, vae


def _placed(options: Options | None, device: torch.device | None) -> dict[str, Any]:
    # As text it equals no device, so a text encoder that runs on the CPU is not loaded as soon as it is built.
    placed = {**(options or {}), "offload_device": _HOST, "initial_device": "cpu"}
    return placed if device is None else {**placed, "load_device": device}


def _encoder_in(path: Path) -> dict[str, torch.Tensor]:
    checkpoint = read_model_file(str(path))
    return comfy.utils.convert_old_quants(checkpoint.tensors, "", metadata=checkpoint.metadata)[0]  # type: ignore[no-any-return]


def _vae(stock: Any, name: str, device: torch.device | None, again: Callable[..., Any]) -> Any:
    patcher = _taken_over(stock, Kind.VAE, name, Settings(), device, again)
    stock.device = patcher.load_device
    return recast(stock, OffloadedVAE, patcher)


def _taken_over(
    owner: Any,
    kind: Kind,
    name: str,
    settings: Settings,
    device: torch.device | None,
    again: Callable[..., Any],
    bf16_from_gguf: set[int] | None = None,
) -> SpillwayPatcher:
    """`bf16_from_gguf` is None unless one of the model's files is GGUF."""
    stock, (quantizing, _, product) = kind.patcher_of(owner), kind.choice_named(settings.weights)
    model, origin = (
        stock.model,
        origin_of(owner, kind, name)._replace(quantized_to=settings.weights if quantizing else None),
    )
    if (missing := missing_share(model)) > _MOST_MISSING:
        raise CheckpointError(
            f"{name} lacks {missing:.0%} of the weights of the model that ComfyUI takes it for. "
            "Check that it is the right file and, for a text encoder, the right type."
        )
    channels_last = kind is Kind.MODEL and comfy.model_management.force_channels_last() and not origin.dynamic
    if bf16_from_gguf is not None:
        settle_types(model, bf16_from_gguf, origin.dynamic, model.get_dtype_inference() if kind is Kind.MODEL else None)
        origin = origin._replace(is_gguf=True, dynamic=False)
    finish_loading(model, origin.dynamic, channels_last)
    patcher = make_ours(stock, origin)
    patcher.load_device, patcher.offload_device = device or stock.load_device, _HOST
    patcher.cached_patcher_init, patcher.settings = (again, ()), settings
    if settings.compute is Compute.EIGHT_BIT:  # Before minutes of quantizing.
        eight_bit_for(patcher.load_device)
    if quantizing is not None:
        dtype = origin.compute_dtype or model.get_dtype_inference()
        quantize_model(
            kind.network_of(model), quantizing, product, dtype, patcher.load_device, name, watched_by_comfyui()
        )
    OffloadedModel(patcher, origin)
    return patcher
