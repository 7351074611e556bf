"""The kinds of weight. Each says where its weights live and what is particular about reading and writing them."""

import weakref
from enum import Enum

import torch

from ..weights.placeholder import Lender, placeholder_for
from ..weights.weight import Weight


class Home(Enum):
    VBAR = "resident or streamed, as the plan says"
    WORKSPACE = "on the device whenever the model runs"
    HOST = "in RAM or in a file, and never on the device"


class WeightKind:
    """An ordinary weight. Tables and experts have subclasses."""

    def __init__(self, home: Home) -> None:
        self._home = home

    def home(self, weight: Weight) -> Home:
        return self._home

    def members(self, weight: Weight) -> list[Weight]:
        """The weights that are fetched in its place."""
        return [weight]

    def placeholder(self, weight: Weight, lender: "weakref.ref[Lender]") -> torch.Tensor:
        return placeholder_for(weight, lender)

    def write(self, weight: Weight, values: torch.Tensor | Weight, is_served: bool) -> list[Weight]:
        """Returns the weights that have changed."""
        weight.write(values, is_served)
        return [weight]

    def before_reading_whole(self, weight: Weight, model_name: str) -> None:
        """A step is about to copy all of it to the device."""

    def after_spilling(self) -> None:
        """Its stored tensor has moved to a file."""


LARGE, SMALL, UNUSED = WeightKind(Home.VBAR), WeightKind(Home.WORKSPACE), WeightKind(Home.HOST)
