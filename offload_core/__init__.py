"""Runs torch modules that are larger than the device's memory. It needs no ComfyUI."""

from .api.block_state import store_block_state
from .api.components import OffloadedParts
from .api.handle import Offloaded
from .api.marking import expert_bank, look_up_on_cpu, never_runs, read_in_place
from .api.marlin_linear import MarlinLinear
from .api.offloading import offload
from .api.preloading import preload
from .api.questions import block_runs, execution_device, has_automatic_residency, is_resident, weights_may_move
from .api.spilling import model_to_mmap, to_mmap
from .base.errors import BudgetTooSmallError, CheckpointError, SpillError
from .base.scope import Scope
from .model.in_place import is_read_in_place
from .model.resources import SharedResource
from .vram.vbar import VBAR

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
