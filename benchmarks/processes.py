"""A real ComfyUI in a child process, to which functions are submitted."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from testbed.in_process import import_checkout, start_comfyui
from testbed.paths import CHECKOUT


def comfyui_process(folder: Path, *flags: str, checkout: Path = CHECKOUT) -> ProcessPoolExecutor:
    import_checkout()  # Or an error of Spillway's could not be unpickled here, and would pass for a crash.
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (folder, flags, checkout))


def _start(folder: Path, flags: tuple[str, ...], checkout: Path) -> None:
    start_comfyui(folder / "comfyui", ["--verbose", "WARNING", *flags])
    import_checkout(checkout)
