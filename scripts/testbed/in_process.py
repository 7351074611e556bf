"""Starts ComfyUI inside this process, without its server, and imports the checkout as `spillway`."""

import importlib.util
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from .paths import CHECKOUT, comfyui_path

_ASK_DRIVER = (
    "import ctypes, os; ctypes.CDLL('nvcuda.dll' if os.name == 'nt' else 'libcuda.so.1').cuInit(0) and os._exit(1)"
)


def device_flags() -> list[str]:
    """`--cpu` where there is no GPU. Another process asks, since ComfyUI must be the first to start CUDA here."""
    return ["--cpu"] if subprocess.run([sys.executable, "-c", _ASK_DRIVER], capture_output=True).returncode else []


def start_comfyui(base_directory: Path, flags: Sequence[str] = ()) -> None:
    """Run ComfyUI's own start-up, so that its allocator and dynamic VRAM are as users have them."""
    (base_directory / "custom_nodes").mkdir(parents=True, exist_ok=True)
    sys.path.insert(0, str(comfyui_path()))
    own_arguments = sys.argv
    sys.argv = ["main.py", "--base-directory", str(base_directory), "--disable-api-nodes", *device_flags(), *flags]
    try:
        import comfy.options

        comfy.options.enable_args_parsing()
        import cuda_malloc  # noqa: F401
        import main  # noqa: F401
    finally:
        sys.argv = own_arguments


def import_checkout(checkout: Path = CHECKOUT, name: str = "spillway") -> None:
    spec = importlib.util.spec_from_file_location(name, checkout / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
