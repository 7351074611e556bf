"""Who holds each device's memory and the RAM, read from any thread."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import comfy.model_management
import psutil
import torch

from ....offload_core.facade import (
    Report,
    backend_for,
    locked_by_all_models,
    resolve_device,
    system_ram,
    unlocked_available,
)
from .model import OffloadedModel

Reports = Sequence[tuple[OffloadedModel, Report]]


class Pool(NamedTuple):
    """The shares add up to the total."""

    name: str
    total_bytes: int
    model_bytes: dict[int, int]  # By each model's id.
    comfyui_bytes: int
    others_bytes: int
    free_bytes: int


def comfyui_device() -> torch.device:
    return resolve_device(comfy.model_management.get_torch_device())


def pools(reports: Reports) -> list[Pool]:
    """ComfyUI's device, any other card that holds one of our models, and the RAM."""
    names = [str(comfyui_device())]
    names += [report.device for _, report in reports if report.device != "cpu"]
    return [*(_device_pool(torch.device(name), reports) for name in dict.fromkeys(names)), _ram_pool(reports)]


def _device_pool(device: torch.device, reports: Reports) -> Pool:
    here = [(model, report) for model, report in reports if report.device == str(device)]
    memory, held = backend_for(device).memory(), {model.id: report.held_bytes for model, report in here}
    if device.type == "cpu":
        return _pool("CPU as the device", memory.total, held, _process_ram() - sum(held.values()), memory.free)
    comfyui = (
        memory.torch_reserved
        - sum(model.controls.insight.bytes_from_torch for model, _ in here)
        + _dynamic_bytes(device)
    )
    name = f"{torch.cuda.get_device_name(device)} ({device})" if device.type == "cuda" else str(device)
    return _pool(name, memory.total, held, comfyui, memory.free)


def _ram_pool(reports: Reports) -> Pool:
    held = {
        model.id: report.locked_ram_bytes + report.private_ram_bytes + report.held_bytes * (report.device == "cpu")
        for model, report in reports
    }
    ram, our_private_bytes = system_ram(), sum(held.values()) - locked_by_all_models(in_files_only=True)
    return _pool("RAM", ram.total, held, _process_ram() - our_private_bytes, unlocked_available(ram))


def _pool(name: str, total: int, held: dict[int, int], comfyui: int, free: int) -> Pool:
    """The readings are not taken at one moment, so the less certain ones give way."""
    free = max(0, min(free, total - sum(held.values())))
    rest = max(0, total - free - sum(held.values()))
    comfyui = max(0, min(comfyui, rest))
    return Pool(name, total, held, comfyui, rest - comfyui, free)


def _dynamic_bytes(device: torch.device) -> int:
    """Stock dynamic models keep their weights outside torch's allocator."""
    patchers = [entry.model for entry in list(comfy.model_management.current_loaded_models) if entry.device == device]
    dynamic = (patcher for patcher in patchers if patcher is not None and patcher.is_dynamic())
    return int(sum(patcher.loaded_size() - patcher.model.model_loaded_weight_memory for patcher in dynamic))


def _process_ram() -> int:
    """What no file backs. Windows' private bytes include what is only promised, and its working set mapped files."""
    memory: Any = psutil.Process().memory_info()
    return int(
        min(memory.private, memory.rss) if sys.platform == "win32" else memory.rss - getattr(memory, "shared", 0)
    )
