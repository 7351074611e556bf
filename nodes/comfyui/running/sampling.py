"""A sampler's run on an offloaded model, through ComfyUI's own wrappers."""

import contextlib
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP

from ....offload_core.facade import FEWEST_PASSES_TO_DISPLACE
from .companions import running_beside
from .conds import conds_on_device
from .model import held_model
from .neighbours import make_room_for_controls
from .patcher import SpillwayPatcher
from .runs import retrying, running

_WRAPPER_KEY = "spillway"


def add_sampling_wrappers(patcher: Any) -> None:
    """They come first, and so enclose those of other nodes."""
    for kind, wrapper in {
        WrappersMP.OUTER_SAMPLE: _sample_as_one_run,
        WrappersMP.SAMPLER_SAMPLE: _send_conds_once,
        WrappersMP.CALC_COND_BATCH: _retry_when_out_of_memory,
        WrappersMP.APPLY_MODEL: _apply_as_one_step,
    }.items():
        patcher.wrappers[kind] = {_WRAPPER_KEY: [wrapper], **patcher.wrappers.get(kind, {})}


def _sample_as_one_run(executor: Any, noise: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    guider = executor.class_obj
    patcher = guider.model_patcher
    if not isinstance(patcher, SpillwayPatcher):
        with running(patcher, None, 0):
            return executor(noise, *args, **kwargs)
    # Guess high: the first step copies every weight wherever it goes, and the second corrects the guess.
    conds_batched = 1 if getattr(guider, "cfg", None) == 1 else 2
    batched_shape = (conds_batched * noise.shape[0], *noise.shape[1:])
    workload = batched_shape, tuple(tuple(sorted(cond)) for group in guider.conds.values() for cond in group)
    activation_bytes = int(patcher.memory_required(batched_shape))
    # A sampler of one or two steps has larger activations than the other models, and makes room for them anyway.
    steps = max(FEWEST_PASSES_TO_DISPLACE, len(kwargs["sigmas"] if "sigmas" in kwargs else args[2]) - 1)
    try:
        with (
            running(patcher, workload, activation_bytes, passes=steps),
            running_beside(patcher, guider.conds, workload, activation_bytes),
        ):
            make_room_for_controls(patcher, guider.conds, activation_bytes)
            return executor(noise, *args, **kwargs)
    finally:
        # The next run's sigmas are worked out where these lie, and must not depend on what stayed resident.
        patcher.model.model_sampling.to(patcher.offload_device)


def _send_conds_once(executor: Any, guider: Any, *args: Any, **kwargs: Any) -> Any:
    on_host = guider.conds
    guider.conds = conds_on_device(on_host, guider.model_patcher.load_device)
    try:
        return executor(guider, *args, **kwargs)
    finally:
        guider.conds = on_host


def _apply_as_one_step(executor: Any, *args: Any, **kwargs: Any) -> Any:
    """The network's own forward opens a step too, but a model patch may have replaced it."""
    offloaded = held_model(executor.class_obj)  # A guider may run a second, stock model under our model's wrappers.
    with contextlib.ExitStack() as steps:
        for model in (*offloaded.patch_models, offloaded) if offloaded else ():
            steps.enter_context(model.controls.step())
        return executor(*args, **kwargs)


def _retry_when_out_of_memory(executor: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Start again from the conds: blocks change their inputs in place, and a UNet consumes its ControlNet's."""
    offloaded = held_model(model)
    if offloaded is None:
        return executor(model, *args, **kwargs)
    return retrying(offloaded, lambda: executor(model, *args, **kwargs))
