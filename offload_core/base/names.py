"""Names of modules and parameters, without the level that `torch.compile` adds around a module."""

from collections.abc import Iterator
from typing import Any

import torch

_COMPILED = "_orig_mod"


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != _COMPILED) if _COMPILED in name else name


def named_modules(root: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """A compiled module comes after its wrapper, under the same name."""
    return ((plain_name(name), module) for name, module in root.named_modules())
