"""Runs every check, each whatever became of the others, and makes the report."""

import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...system.files import make_writable_folder, open_shared, unnamed_file
from ..backends import DeviceLike, backend_for, resolve_device
from ..base.cache_folder import cache_folder
from ..base.scope import UNWATCHED, Scope
from ..encodings.kernel_checks import KERNEL_CHECKS
from ..encodings.on_card import checked_kernels, is_nvidia
from ..ram.host_memory import ROUTES
from . import machine, speeds
from .anonymous import without_names
from .small_model import SmallModel

_LONGEST_CAUSE = 400


class Finding(NamedTuple):
    subject: str
    text: str
    has_failed: bool


class Diagnosis(NamedTuple):
    """As text, it is the report to paste."""

    findings: list[Finding]

    @property
    def is_healthy(self) -> bool:
        return not any(finding.has_failed for finding in self.findings)

    def __str__(self) -> str:
        width = max(len(finding.subject) for finding in self.findings) + 2
        lines = [f"{subject:<{width}}{'FAILED: ' * has_failed}{text}" for subject, text, has_failed in self.findings]
        failed = [finding.subject for finding in self.findings if finding.has_failed]
        return "\n".join(["Spillway doctor", *lines, f"Failed: {'; '.join(failed)}." if failed else "Nothing failed."])


def diagnose(
    device: DeviceLike = None, model_file: Path | None = None, may_lock: bool = True, scope: Scope = UNWATCHED
) -> Diagnosis:
    """Check each host route and kernel, the link and a disk. It blocks for some seconds, and any thread may call it.

    The disk is that of `model_file`, or else the cache's. Without `may_lock`, no RAM is page-locked.
    """
    checks, findings = list(_checks(resolve_device(device), model_file, may_lock, scope)), list[Finding]()
    known = {**({model_file: "the model"} if model_file else {}), cache_folder(): "the cache"}
    for subject, check in checks:
        scope.advance(len(findings), len(checks))
        try:
            findings.append(Finding(subject, check(), has_failed=False))
        except Exception as error:
            scope.checkpoint()  # A cancel is no finding.
            cause = " ".join(without_names(str(error), known).split())[:_LONGEST_CAUSE]
            findings.append(Finding(subject, f"{type(error).__name__}: {cause}", has_failed=True))
    return Diagnosis(findings)


def _checks(
    device: torch.device, model_file: Path | None, may_lock: bool, scope: Scope
) -> Iterator[tuple[str, Callable[[], str]]]:
    @functools.cache
    def small_model() -> SmallModel:
        return SmallModel(device, _scratch_folder())

    def stream(route: str) -> str:
        return small_model().stream(route, may_lock, scope)

    yield "System", machine.describe_system
    yield "Packages", machine.describe_packages
    yield "Variables", lambda: without_names(machine.describe_settings(), {})
    yield "RAM", machine.describe_ram
    yield "Device", lambda: machine.describe_device(backend_for(device))
    if is_nvidia(device):
        yield "CUDA", machine.describe_cuda
    if sys.platform == "win32" and device.type == "cuda":
        yield "Budgets", lambda: machine.describe_budgets(backend_for(device))
    yield "Link", lambda: speeds.time_link(backend_for(device), may_lock)
    yield "Disk of the model" if model_file else "Disk of the cache", lambda: _time_disk(model_file, scope)
    for route in ROUTES:
        yield f"Route {route}", functools.partial(stream, route)
    for launcher, check in KERNEL_CHECKS.items():
        yield f"Kernels, {check.name}", functools.partial(_try_kernels, launcher, device)


def _scratch_folder() -> Path:
    make_writable_folder(cache_folder())
    return cache_folder()


def _time_disk(model_file: Path | None, scope: Scope) -> str:
    with open_shared(model_file) if model_file else unnamed_file(_scratch_folder()) as file:
        if model_file is None:
            speeds.fill_with_noise(file, scope)
        return speeds.time_disk(file)


def _try_kernels(launcher: Any, device: torch.device) -> str:
    if not is_nvidia(device, KERNEL_CHECKS[launcher].since):
        return "not for this device, so torch's own ops serve"
    checked_kernels(launcher, device)
    return "equal to torch"
