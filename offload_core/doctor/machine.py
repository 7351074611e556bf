"""What the machine has: its system, packages, card and RAM."""

import importlib.metadata
import os
import platform
import re
import sys
from pathlib import Path

import torch

from ...kernels.runtime import nvrtc
from ..backends import Backend
from ..base.cache_folder import CACHE_VARIABLE
from ..base.sizes import format_size
from ..base.system_ram import system_ram

_PACKAGES = ("cuda-bindings", "comfy-aimdo", "comfy-kitchen", "gguf")


def describe_system() -> str:
    # `platform.version()` on Linux may name whoever built the kernel, and so may the rest of its release.
    release = platform.version() if sys.platform == "win32" else platform.release().partition("-")[0]
    return f"{platform.system()} {release} on {platform.machine()}, {os.cpu_count()} threads"


def describe_packages() -> str:
    versions = [f"Spillway {_own_version()}", f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    return ", ".join([*versions, *(f"{name} {_version_of(name)}" for name in _PACKAGES)])


def describe_settings() -> str:
    names = sorted(name for name in os.environ if name.startswith("SPILLWAY_"))
    return ", ".join(f"{name}={'set' if name == CACHE_VARIABLE else os.environ[name]}" for name in names) or "none"


def describe_ram() -> str:
    ram = system_ram()
    commit = f", {format_size(ram.committable)} left of the commit limit" if ram.committable < sys.maxsize else ""
    return f"{format_size(ram.available)} of {format_size(ram.total)} available{commit}"


def describe_device(backend: Backend) -> str:
    memory, device = backend.memory(), backend.device
    facts = [device.type, f"{format_size(memory.free)} of {format_size(memory.total)} free", type(backend).__name__]
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        facts[:1] = card.name, f"compute capability {card.major}.{card.minor}"
        facts.append(f"torch's {torch.cuda.get_allocator_backend()} allocator")
    return ", ".join([*facts, *["unified memory"] * backend.is_unified])


def describe_cuda() -> str:
    """The driver's version is that of the newest CUDA that it can run."""
    from cuda.bindings import driver

    major, minor = divmod(driver.cuDriverGetVersion()[1] // 10, 100)
    return f"the driver has {major}.{minor}, torch {torch.version.cuda}, and its NVRTC {nvrtc.version()}"


def describe_budgets(backend: Backend) -> str:
    if backend.adapter is None:
        return "Windows gives none for this card"
    segments = {"VRAM": backend.adapter.vram(), "shared RAM": backend.adapter.shared_ram()}
    return ", ".join(
        f"{name} {format_size(each.usage)} used of {format_size(each.budget)}" if each else f"none for {name}"
        for name, each in segments.items()
    )


def _own_version() -> str:
    """A clone is not installed, and has its version in this file alone."""
    project = Path(__file__).parents[2] / "pyproject.toml"
    found = project.exists() and re.search(r'^version = "(.*)"', project.read_text(encoding="utf-8"), re.MULTILINE)
    return found[1] if found else _version_of("spillway")


def _version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "missing"
