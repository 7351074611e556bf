"""Samples a loaded model through ComfyUI's KSampler and times its steps. It imports nothing of Spillway."""

import contextlib
import gc
import hashlib
import itertools
import time
from typing import Any

import comfy.memory_management
import comfy.model_management
import comfy.model_prefetch
import comfy.nested_tensor
import comfy.sample
import torch
from cases import Case, Result
from comfy_api.torch_helpers import set_torch_compile_wrapper
from comfy_extras.nodes_torch_compile import skip_torch_compile_dict

from testbed.green_context import on_stand_in
from testbed.process_ram import private_ram
from testbed.stand_in_nodes import random_conditioning


def on_card(stand_in: bool) -> contextlib.AbstractContextManager[float | None]:
    """Gives the stand-in's slowdown, or None for the whole card."""
    return on_stand_in() if stand_in else contextlib.nullcontext()


def compiled_by_block(model: Any) -> Any:
    network, compiled = model.get_model_object("diffusion_model"), model.clone(disable_dynamic=True)
    stacks = {name: each for name, each in network.named_children() if isinstance(each, torch.nn.ModuleList)}
    keys = [f"diffusion_model.{name}.{index}" for name, each in stacks.items() for index in range(len(each))]
    torch.compiler.reset()
    set_torch_compile_wrapper(compiled, "inductor", {"guard_filter_fn": skip_torch_compile_dict}, keys=keys)
    return compiled


def timed(model: Any, contender: str, case: Case, size: str, started: float, free_before: int = 0) -> Result:
    step_ends, drops = [], [0]

    def after_step(*_: Any) -> None:
        if model.load_device.type == "cuda":
            torch.cuda.current_stream().synchronize()  # As a preview would.
        step_ends.append(time.perf_counter())
        if case.counts_memory:
            drops.append(free_before - free_vram())

    latent = torch.zeros(case.latents[size])
    if case.audio:
        latent = comfy.nested_tensor.NestedTensor([latent, torch.zeros(case.audio)])
    noise = comfy.sample.prepare_noise(latent, 0)
    positive, negative = (random_conditioning(model, seed, case.text_tokens) for seed in (0, 1))
    settings = case.steps, case.cfg, "euler", "simple", positive, negative, latent
    result = comfy.sample.sample(model, noise, *settings, callback=after_step, disable_pbar=True, seed=0)
    result = torch.cat([each.flatten() for each in result.unbind()]) if case.audio else result
    if not result.isfinite().all():
        raise ArithmeticError(f"{contender} gave a result that is not finite, which would compare equal to any other.")
    outcome = Result(
        case=case.name,
        size=size,
        contender=contender,
        first_step_seconds=step_ends[0] - started,
        step_seconds=[end - start for start, end in itertools.pairwise(step_ends)],
        digest=hashlib.sha256(result.numpy().tobytes()).hexdigest(),
        private_ram_bytes=private_ram(),
        vram_drop_bytes=max(drops),
    )
    _finish_node()
    return outcome


def leave_the_card() -> None:
    """Call it once nothing refers to the model."""
    comfy.model_management.unload_all_models()
    gc.collect()
    comfy.model_management.soft_empty_cache()


def free_vram() -> int:
    if comfy.model_management.get_torch_device().type != "cuda":
        return 0
    comfy.model_management.soft_empty_cache()
    return torch.cuda.mem_get_info()[0]


def _finish_node() -> None:
    """What ComfyUI's executor does after each node. Without it the default would start its next run handicapped."""
    if comfy.memory_management.aimdo_enabled:
        import comfy_aimdo.model_vbar

        comfy.model_management.reset_cast_buffers()
        comfy.model_prefetch.cleanup_prefetch_queues()
        comfy_aimdo.model_vbar.vbars_reset_watermark_limits()
