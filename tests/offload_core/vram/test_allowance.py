"""The room that is left for weights beside a run's activations."""

import torch

from spillway.offload_core.backends.base import DeviceMemory
from spillway.offload_core.base.sizes import GIB
from spillway.offload_core.vram.allowance import Allowance
from spillway.offload_core.vram.arbiter import arbiter_for
from spillway.offload_core.vram.shared_budget import SharedBudget

CARD = 8 * GIB


def memory(in_use, reserved):
    return DeviceMemory(CARD, CARD - reserved * GIB, in_use * GIB, reserved * GIB)


def test_a_cache_that_steps_fill_is_counted_once_and_has_room_before_the_next_run_fills_it():
    arbiter = arbiter_for(torch.device("cpu"))
    allowance = Allowance(arbiter, SharedBudget(arbiter))
    allowance.auto_keep_free = 0
    allowance.expect("picture", 0)
    # Each of two conds keeps 1 GiB, and a step takes 2 GiB more while it runs.
    allowance.measure(memory(0, 0), memory(1, 3))
    allowance.measure(memory(1, 3), memory(2, 4))
    assert allowance.pool(memory(2, 4), 0) == CARD - 4 * GIB
    allowance.measure(memory(2, 4), memory(2, 4))
    assert allowance.pool(memory(3, 4), 0) == CARD - 5 * GIB  # Something else took that GiB, between steps.
    allowance.end_run()
    allowance.expect("picture", 0)
    assert allowance.pool(memory(0, 0), 0) == CARD - 4 * GIB
