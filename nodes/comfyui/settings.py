"""What the budget and priority nodes attach to a model."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from ...offload_core.facade import UNENCODED, Budget, Priority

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


class Compute(Enum):
    AS_STOCK = "as stock"
    EIGHT_BIT = "8-bit"

    @classmethod
    def named(cls, name: str) -> "Compute":
        if name not in (names := [each.value for each in cls]):
            raise ValueError(f"compute: {name!r} is not one of: {', '.join(names)}.")
        return cls(name)


@dataclass(frozen=True)
class Settings:
    budget: Budget = field(default_factory=Budget)
    priority: Priority = Priority.normal
    after_use: AfterUse = AfterUse.KEEP
    weights: str = UNENCODED
    compute: Compute = Compute.AS_STOCK

    @property
    def is_converted(self) -> bool:
        return self.weights != UNENCODED or self.compute is not Compute.AS_STOCK


class HasSettings:
    """A mixin for patchers. The settings are an attachment, since clones copy those and no other attributes."""

    @property
    def settings(self: Any) -> Settings:
        return self.get_attachment(_SETTINGS_KEY) or Settings()

    @settings.setter
    def settings(self: Any, settings: Settings) -> None:
        self.set_attachments(_SETTINGS_KEY, settings)
