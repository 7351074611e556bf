"""What the budget and priority nodes attach to a model."""

from dataclasses import dataclass, field
from enum import Enum

from ...offload_core.allowance import Budget
from ...offload_core.arbiter import Priority


class AfterUse(Enum):
    KEEP = "keep"
    FREE_VRAM = "free vram"
    FREE_VRAM_AND_RAM = "free vram and ram"


@dataclass(frozen=True)
class Settings:
    budget: Budget = field(default_factory=Budget)
    priority: Priority = Priority.normal
    after_use: AfterUse = AfterUse.KEEP
