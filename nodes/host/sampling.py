"""A sampler's run on an offloaded model, through ComfyUI's own wrappers."""

import contextlib
import logging
from typing import Any

import comfy.model_management
import comfy.utils
import torch
from comfy.patcher_extension import WrappersMP

from ...offload_core import Scope
from ...offload_core.sizes import format_size
from .conds import conds_on_device
from .model import OffloadedModel
from .patcher import SpillwayPatcher
from .settings import AfterUse

logger = logging.getLogger(__name__)

_WRAPPER_KEY = "spillway"


def add_sampling_wrappers(patcher: SpillwayPatcher) -> None:
    patcher.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, _WRAPPER_KEY, _sample_as_one_run)
    patcher.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, _WRAPPER_KEY, _send_conds_once)
    patcher.add_wrapper_with_key(WrappersMP.CALC_COND_BATCH, _WRAPPER_KEY, _retry_when_out_of_memory)
    patcher.add_wrapper_with_key(WrappersMP.APPLY_MODEL, _WRAPPER_KEY, _apply_as_one_step)


def watched_by_comfyui() -> Scope:
    bar = comfy.utils.ProgressBar(1)
    return Scope(check=comfy.model_management.throw_exception_if_processing_interrupted, progress=bar.update_absolute)


def _sample_as_one_run(executor: Any, noise: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    guider = executor.class_obj
    patcher = guider.model_patcher
    handle = patcher.offloaded.handle
    # Guess high: the first step copies every weight wherever it goes, and the second corrects the guess.
    conds_batched = 1 if getattr(guider, "cfg", None) == 1 else 2
    batched_shape = (conds_batched * noise.shape[0], *noise.shape[1:])
    # What a step's activations and times mostly depend on.
    workload = batched_shape, tuple(tuple(sorted(cond)) for group in guider.conds.values() for cond in group)
    try:
        with handle.run(watched_by_comfyui(), workload, int(patcher.memory_required(batched_shape))):
            return executor(noise, *args, **kwargs)
    finally:
        # The next run's sigmas are worked out where these lie, and must not depend on what stayed resident.
        patcher.model.model_sampling.to(patcher.offload_device)
        if patcher.settings.after_use is not AfterUse.KEEP or patcher.offloaded.unload_was_put_off:
            handle.free_vram()
            comfy.model_management.soft_empty_cache()
        if patcher.settings.after_use is AfterUse.FREE_VRAM_AND_RAM:
            handle.free_ram()


def _send_conds_once(executor: Any, guider: Any, *args: Any, **kwargs: Any) -> Any:
    on_host = guider.conds
    guider.conds = conds_on_device(on_host, guider.model_patcher.load_device)
    try:
        return executor(guider, *args, **kwargs)
    finally:
        guider.conds = on_host


def _offloaded(model: Any) -> OffloadedModel | None:
    """A guider may run a second, stock model under our model's wrappers."""
    return getattr(model, "spillway", None)


def _apply_as_one_step(executor: Any, *args: Any, **kwargs: Any) -> Any:
    """The network's own forward opens a step too, but a model patch may have replaced it."""
    offloaded = _offloaded(executor.class_obj)
    with offloaded.engine.step() if offloaded else contextlib.nullcontext():
        return executor(*args, **kwargs)


def _retry_when_out_of_memory(executor: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Start again from the conds: blocks change their inputs in place, and a UNet consumes its ControlNet's."""
    offloaded = _offloaded(model)
    while True:
        try:
            return executor(model, *args, **kwargs)
        except Exception as error:
            if offloaded is None or not comfy.model_management.is_oom(error):
                raise
            if not offloaded.engine.give_way():
                report = offloaded.handle.report()
                minimum = format_size(report.minimum_bytes, round_up=True)
                raise torch.OutOfMemoryError(
                    f"{report.name} is down to its smallest budget, {minimum}, and the step still does not fit. "
                    "Use a smaller image or batch, or close other programs."
                ) from error
        # Only here, outside the handler, has the traceback let go of the failed step's activations.
        comfy.model_management.soft_empty_cache()
        logger.info("Spillway: out of memory, so the step runs again with fewer weights resident.")
