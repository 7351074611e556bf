"""Runs in a process of its own: one contender, in a real ComfyUI, through its KSampler."""

import contextlib
import dataclasses
import gc
import os
import shutil
import time
from pathlib import Path
from typing import Any
from unittest import mock

import comfy.model_patcher
import comfy.sd
import comfy.utils
import torch
from cases import (
    ALL_IN_VRAM,
    AMPLE_RAM,
    LESS_VRAM,
    LOSSLESS,
    MMGP,
    MORE_VRAM,
    PACKING,
    ROUTES,
    STAGED,
    STAGED_RAM,
    UNCHANGED,
    Case,
    Result,
)
from steps import compiled_by_block, free_vram, leave_the_card, on_card, timed

from spillway.nodes.comfyui.loading.loaders import load_with_offload
from spillway.nodes.definitions.set_vram_budget import SetVRAMBudget
from spillway.offload_core.base.cache_folder import CACHE_VARIABLE
from spillway.offload_core.base.sizes import GIB, parse_size
from spillway.offload_core.base.system_ram import Ram, headroom, system_ram
from spillway.offload_core.encodings.choices import UNENCODED
from spillway.offload_core.insight.insight import Insight
from spillway.offload_core.ram import share
from spillway.offload_core.ram.host_memory import ROUTE_VARIABLE

_MMGP_BUDGET_MB = 4000


def run_case(contender: str, case: Case, folder: Path, stand_in: bool = False, encodes: bool = True) -> list[Result]:
    """`encodes` is false where the run before has left this case's weights in the cache."""
    os.environ[CACHE_VARIABLE] = str(folder / "cache")
    if contender == PACKING:
        shutil.rmtree(folder / "cache", ignore_errors=True)
        case = dataclasses.replace(case, latents=dict([*case.latents.items()][:1]), steps=2)
    with torch.inference_mode(contender != MMGP), _short_of_ram(case) if case.from_disk else contextlib.nullcontext():
        encoding_seconds = _encode(case, folder) if encodes and case.weights != UNENCODED else 0.0
        with on_card(stand_in) as slowdown:
            results = _sample_each_size(contender, case, folder)
    leave_the_card()
    return [
        dataclasses.replace(each, encoding_seconds=encoding_seconds, stand_in_slowdown=slowdown) for each in results
    ]


def _sample_each_size(contender: str, case: Case, folder: Path) -> list[Result]:
    free_before, started = free_vram(), time.perf_counter()
    model, results = _load(contender, case, folder), []
    for size in case.latents:
        result = timed(model, contender, case, size, started, free_before)
        if contender in ROUTES:
            result.report = dataclasses.asdict(model.offloaded.handle.report())
            result.forecasts = _forecasts(model.offloaded.controls.insight)
        results.append(result)
        started = time.perf_counter()
    return results


def _encode(case: Case, folder: Path) -> float:
    """Fills the benchmark's own cache."""
    if not case.shares_cache:
        shutil.rmtree(folder / "cache", ignore_errors=True)
    started = time.perf_counter()
    load_with_offload(str(folder / f"{case.model}.safetensors"), weights=case.weights)
    seconds = time.perf_counter() - started
    gc.collect()
    return 0.0 if case.shares_cache else seconds


def _short_of_ram(case: Case) -> contextlib.AbstractContextManager[object]:
    """It gets no more of the page cache than its budget. What it leaves to the disk is read past that cache."""
    total = system_ram().total
    reading = Ram(total, headroom(total) + (parse_size(case.ram).nbytes or 0))
    return mock.patch.multiple(share, system_ram=lambda: reading, _only_for_cache=lambda *_: 0)


def _load(contender: str, case: Case, folder: Path) -> Any:
    path = str(folder / f"{case.model}.safetensors")
    if contender in ROUTES:
        os.environ[ROUTE_VARIABLE] = ROUTES[contender]
        ram = STAGED_RAM if contender == STAGED and case.ram == "auto" else case.ram
        weights = "lossless" if contender in (PACKING, LOSSLESS) else case.weights
        model = SetVRAMBudget.execute(
            load_with_offload(path, weights=weights), vram=case.vram, ram=ram, compute=case.compute
        )[0]
    elif contender == MMGP:
        model = _load_with_mmgp(path)
    else:
        model = comfy.sd.load_diffusion_model(path)
    if case.lora:
        lora = comfy.utils.load_torch_file(str(folder / "lora.safetensors"))
        model = comfy.sd.load_lora_for_models(model, None, lora, 1.0, 0.0)[0]
    return compiled_by_block(model) if case.compiled else model


class _LeftAlone(comfy.model_patcher.ModelPatcher):
    """Keeps ComfyUI's memory manager away from a model that mmgp moves."""

    def partially_load(self, *args: Any, **kwargs: Any) -> int:
        return 0

    def unpatch_model(self, *args: Any, **kwargs: Any) -> None:
        return


def _load_with_mmgp(path: str) -> Any:
    from spillway.nodes.comfyui.loading.no_copy import loading_without_copies

    with loading_without_copies():
        stock = comfy.sd.load_diffusion_model(path)
    from mmgp import offload

    network = {"transformer": stock.model.diffusion_model}
    stock.model.mmgp = offload.all(
        network, pinnedMemory=True, quantizeTransformer=False, budgets={"*": _MMGP_BUDGET_MB}
    )
    torch.set_default_device(None)
    return _LeftAlone(stock.model, stock.load_device, stock.offload_device)


def _forecasts(insight: Insight) -> dict[str, tuple[float, bool]]:
    if (outlook := insight.outlook()) is None:
        return {}
    own, now = outlook.forecasts.own, outlook.budget_bytes
    budgets = {UNCHANGED: now, MORE_VRAM: now + 2 * GIB, LESS_VRAM: now - 2 * GIB, ALL_IN_VRAM: own.most_bytes}
    expected = {change: outlook.with_vram(nbytes) for change, nbytes in budgets.items() if nbytes >= own.least_bytes}
    expected |= outlook.by_encoding()
    if (lockable_bytes := insight.headroom().lockable_bytes) is not None:
        expected[AMPLE_RAM] = outlook.with_locked_ram(lockable_bytes)
    if in_eight_bits := outlook.in_eight_bits():
        expected["8-bit"] = in_eight_bits
    return {change: (each.seconds, each.is_trusted) for change, each in expected.items()}
