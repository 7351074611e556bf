"""Runs torch modules that are larger than the device's memory. It needs no ComfyUI."""

from .errors import BudgetTooSmallError, CheckpointError
from .handle import Offloaded, offload
from .scope import Scope
from .vbar import VBAR

__all__ = ["VBAR", "BudgetTooSmallError", "CheckpointError", "Offloaded", "Scope", "offload"]
