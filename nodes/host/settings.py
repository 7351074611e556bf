"""What the budget and priority nodes attach to a model."""

from dataclasses import dataclass, field
from enum import Enum

from ...offload_core.allowance import Budget
from ...offload_core.arbiter import Priority


class Memory(Enum):
    VRAM = "vram"
    RAM = "ram"


class AfterUse(Enum):
    KEEP = "keep"
    FREE_VRAM = "free vram"
    FREE_VRAM_AND_RAM = "free vram and ram"

    @property
    def frees(self) -> set[Memory]:
        return {AfterUse.KEEP: set(), AfterUse.FREE_VRAM: {Memory.VRAM}}.get(self, set(Memory))


@dataclass(frozen=True)
class Settings:
    budget: Budget = field(default_factory=Budget)
    priority: Priority = Priority.normal
    after_use: AfterUse = AfterUse.KEEP
