"""Runs torch modules that are larger than the device's memory. It needs no ComfyUI."""

from .block_state import store_block_state
from .errors import BudgetTooSmallError, CheckpointError, SpillError
from .expert_banks import expert_bank
from .handle import Offloaded
from .in_place import is_read_in_place
from .marks import look_up_on_cpu, never_runs, read_in_place
from .marlin_linear import MarlinLinear
from .offloading import offload
from .parts import OffloadedParts
from .preloading import preload
from .questions import block_runs, execution_device, has_automatic_residency, is_resident, weights_may_move
from .resources import SharedResource
from .scope import Scope
from .spill import model_to_mmap, to_mmap
from .vbar import VBAR

__all__ = [
    "VBAR",
    "BudgetTooSmallError",
    "CheckpointError",
    "MarlinLinear",
    "Offloaded",
    "OffloadedParts",
    "Scope",
    "SharedResource",
    "SpillError",
    "block_runs",
    "execution_device",
    "expert_bank",
    "has_automatic_residency",
    "is_read_in_place",
    "is_resident",
    "look_up_on_cpu",
    "model_to_mmap",
    "never_runs",
    "offload",
    "preload",
    "read_in_place",
    "store_block_state",
    "to_mmap",
    "weights_may_move",
]
