"""Runs torch modules that are larger than the device's memory. It needs no ComfyUI."""

from .errors import BudgetTooSmallError, CheckpointError, SpillError
from .handle import Offloaded, offload
from .marlin_linear import MarlinLinear
from .scope import Scope
from .spill import model_to_mmap, to_mmap
from .vbar import VBAR

__all__ = [
    "VBAR",
    "BudgetTooSmallError",
    "CheckpointError",
    "MarlinLinear",
    "Offloaded",
    "Scope",
    "SpillError",
    "model_to_mmap",
    "offload",
    "to_mmap",
]
