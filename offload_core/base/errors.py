"""The errors that a user can mend."""

from typing import TypeVar

import torch

from .sizes import format_size

AnyModule = TypeVar("AnyModule", bound=torch.nn.Module)


class CheckpointError(ValueError):
    """A model file is damaged, or is not what its name says."""


class SpillError(OSError):
    """Weights could not be written to the cache folder."""


class BudgetTooSmallError(ValueError):
    """A model cannot run in the memory that it was given."""

    def __init__(self, model_name: str, cause: str, minimum_bytes: int, setting: str | None = None) -> None:
        """`setting` is the one to blame, unless the device is."""
        super().__init__(
            f"{model_name} cannot run: {cause}. "
            f"The smallest budget that runs it is {format_size(minimum_bytes, round_up=True)}."
        )
        self.minimum_bytes = minimum_bytes
        self.model_name, self.setting = model_name, setting


def require_module(value: object, function: str) -> None:
    if not isinstance(value, torch.nn.Module):
        raise TypeError(f"{function}() takes a torch.nn.Module, not {type(value).__name__}.")
