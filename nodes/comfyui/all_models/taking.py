"""Puts one model on Spillway, or says why it stays with ComfyUI."""

import logging
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import comfy.model_management

from ....offload_core.facade import Budget, CheckpointError
from ..loading.adoption import name_and_files, name_of, stays_with_its_pack
from ..loading.control import with_settings
from ..origin import Kind
from ..running.graph import files_of_the_loader
from ..settings import HasSettings

logger = logging.getLogger(__name__)

_LONGEST_CAUSE = 300


@dataclass(frozen=True, eq=False)
class LeftAlone:
    """It is listed for as long as something holds it, which ComfyUI's cache does beside the model."""

    name: str
    reason: str


_left_alone: weakref.WeakSet[LeftAlone] = weakref.WeakSet()
_lock = threading.Lock()


def left_alone() -> list[tuple[str, str]]:
    """Names and reasons. Safe from any thread."""
    with _lock:
        return sorted({(each.name, each.reason) for each in _left_alone})


def take(owner: Any, is_trained: bool) -> tuple[Any, LeftAlone | None]:
    """The model as Set VRAM Budget gives it with `auto` sizes, or else the very one that was given."""
    kind = Kind.of(owner)
    if owner is None or (kind is Kind.VAE and owner.first_stage_model is None):  # Its checkpoint lacks that part.
        return owner, None
    if kind is None:
        return owner, _leave(name_of(files_of_the_loader(), owner), "ComfyUI does not manage its memory.")
    stock = kind.patcher_of(owner)
    if isinstance(stock, HasSettings):
        return owner, None
    try:
        if (reason := "This job trains it." if is_trained else _why_it_would_not_gain(stock)) is None:
            return _on_the_engine(owner, kind), None
    except (CheckpointError, comfy.model_management.InterruptProcessingException):
        raise  # Neither is a reason to run it as stock.
    except Exception as error:
        logger.debug("Spillway: could not take a model.", exc_info=True)
        reason = f"Spillway could not take it: {str(error)[:_LONGEST_CAUSE] or type(error).__name__}"
    return owner, _leave(name_and_files(stock, kind)[0], reason)


def _why_it_would_not_gain(stock: Any) -> str | None:
    manager, device = comfy.model_management, stock.load_device
    if manager.vram_state is manager.VRAMState.SHARED:
        return "This device shares its memory with the CPU, so there is nowhere to offload to."
    if device.type == "cpu" and manager.get_torch_device().type != "cpu":
        return "It runs on the CPU, where its weights are already."
    if device.type != "cpu" and stock.offload_device == device:
        return "ComfyUI was started with --highvram or --gpu-only, and keeps it on the card."
    if stays_with_its_pack(stock):
        return "Its own pack moves its weights."
    if not any(each.dim() > 1 for each in stock.model.parameters()):
        return "It has no weights to stream."
    return None


def _on_the_engine(owner: Any, kind: Kind) -> Any:
    """The engine takes the module now, while a failure can still leave the job to ComfyUI."""
    ours = with_settings(owner, "Use Spillway for all models", budget=Budget())
    kind.patcher_of(ours).offloaded.rest()
    return ours


def _leave(name: str, reason: str) -> LeftAlone:
    logger.info("Spillway: %s stays with ComfyUI. %s", name, reason)
    with _lock:
        _left_alone.add(note := LeftAlone(name, reason))
    return note
