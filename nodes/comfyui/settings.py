"""What the budget and priority nodes attach to a model."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from ...offload_core.facade import Budget, Priority

_SETTINGS_KEY = "spillway"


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


class HasSettings:
    """A mixin for patchers. The settings are an attachment, since clones copy those and no other attributes."""

    @property
    def settings(self: Any) -> Settings:
        return self.get_attachment(_SETTINGS_KEY) or Settings()

    @settings.setter
    def settings(self: Any, settings: Settings) -> None:
        self.set_attachments(_SETTINGS_KEY, settings)
