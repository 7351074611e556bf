"""Gives a model of any kind the settings of a budget or priority node."""

import copy
import dataclasses
from typing import Any

from ....offload_core.facade import eight_bit_for, encoding_named
from ..mixins import carry_over, recast
from ..origin import Kind, patchers_in
from ..running.capped import Capped, require_can_hold
from ..running.text_encoder import offloaded_clip
from ..running.vae import OffloadedVAE
from ..settings import Compute, HasSettings
from .adoption import adopted


def with_settings(owner: Any, node_name: str, **changes: Any) -> Any:
    """Return a clone that carries the settings. ComfyUI skips cached nodes, so they cannot act by side effect."""
    kind = Kind.of(owner)
    if kind is None:
        given = "nothing: the file that was loaded lacks that part" if owner is None else type(owner).__name__
        raise TypeError(f"{node_name} takes a model whose memory ComfyUI manages, and was given {given}.")
    if kind is Kind.VAE:
        owner.throw_exception_if_invalid()
    patcher = kind.patcher_of(owner)
    clone: Any = patcher.clone() if isinstance(patcher, HasSettings) else adopted(owner, kind)  # type: ignore[attr-defined]
    carry_over(patcher, clone)
    clone.settings = dataclasses.replace(clone.settings, **changes)
    if isinstance(clone, Capped):
        require_can_hold(clone.settings, patcher, node_name)
    else:
        _require_can_convert(clone, node_name)
    if owner is patcher:
        return clone
    if kind is Kind.SIDE:
        ours = copy.copy(owner)
        vars(ours).update(dict.fromkeys(patchers_in(owner), clone))
        return ours
    return offloaded_clip(owner, clone) if kind is Kind.CLIP else recast(owner, OffloadedVAE, clone)


def _require_can_convert(patcher: Any, node_name: str) -> None:
    settings, quantized_to = patcher.settings, patcher.origin.quantized_to
    encoding_named(settings.weights)
    if patcher.origin.kind is Kind.SIDE and settings.is_converted:
        raise ValueError(f"{node_name}: `weights` and `compute` are only for a MODEL, CLIP or VAE.")
    if quantized_to not in (None, settings.weights):
        raise ValueError(
            f"{node_name} cannot make the weights {settings.weights}, since the loader has made them {quantized_to}. "
            "Leave the loader's at 'as stored'."
        )
    if settings.compute is Compute.EIGHT_BIT:
        eight_bit_for(patcher.load_device)
