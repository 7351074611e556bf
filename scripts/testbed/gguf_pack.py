"""Imports a checkout of the pack ComfyUI-GGUF, for comparisons. ComfyUI must be started first."""

import functools
import importlib.util
import sys
from pathlib import Path
from typing import Any


@functools.cache
def imported_pack(checkout: str | Path) -> Any:
    spec = importlib.util.spec_from_file_location("comfyui_gguf", Path(checkout) / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = pack = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(pack)
    return pack
