"""Runs the doctor in a process of its own, which gives way to any job."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable

from ...offload_core.facade import CACHE_VARIABLE
from ..comfyui import flags
from ..comfyui.running.overview import comfyui_device
from .pack_files import PACK

# The pack is not installed as a package, and its folder may have any name.
_MAIN = """import importlib.util, runpy, sys
spec = importlib.util.spec_from_file_location("spillway", sys.argv.pop(1))
spec.loader.exec_module(sys.modules.setdefault("spillway", importlib.util.module_from_spec(spec)))
runpy.run_module("spillway", run_name="__main__")"""
_SECONDS_BETWEEN_LOOKS = 0.02
_LONGEST_SECONDS = 600

_one_at_a_time = threading.Lock()


class DoctorError(RuntimeError):
    """There is no report, for the reason given."""


def doctors_report(cache_folder: str, has_jobs: Callable[[], bool]) -> str:
    if has_jobs():
        raise DoctorError("The doctor would slow the running job. Run it once the queue is empty.")
    if not _one_at_a_time.acquire(blocking=False):
        raise DoctorError("The doctor is running already.")
    try:
        return _run(cache_folder, has_jobs)
    finally:
        _one_at_a_time.release()


def _run(cache_folder: str, has_jobs: Callable[[], bool]) -> str:
    command = [sys.executable, *["-s"] * sys.flags.no_user_site, "-c", _MAIN, str(PACK / "__init__.py"), "doctor"]
    command += ["--device", str(comfyui_device()), *["--disable-pinned-memory"] * (not flags.may_lock())]
    variables = os.environ | {CACHE_VARIABLE: cache_folder, "PYTHONIOENCODING": "utf-8"}
    deadline = time.monotonic() + _LONGEST_SECONDS
    with subprocess.Popen(
        command,
        cwd=PACK / "web",  # Python looks for modules there first, and ComfyUI's own folder has `nodes` and `utils`.
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
    ) as doctor:
        while not has_jobs() and time.monotonic() < deadline:
            with contextlib.suppress(subprocess.TimeoutExpired):
                report, log = doctor.communicate(timeout=_SECONDS_BETWEEN_LOOKS)
                if report:
                    return report
                cause = "".join(log.splitlines()[-1:])
                raise DoctorError(f"The doctor ended with status {doctor.returncode} and no report. {cause}")
        doctor.kill()
    cause = "a job was queued" if time.monotonic() < deadline else f"it took over {_LONGEST_SECONDS // 60} minutes"
    raise DoctorError(f"The doctor was stopped, since {cause}.")
