"""Finds a model's experts: the children of a bank, or the slices of its stacked parameters."""

import itertools
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ..base.layout import is_dense, is_plain
from ..encodings.tensor import needs_gradient
from ..weights.placeholder import Lender, Placeholder, call_on_values, placeholder_for
from ..weights.weight import Precedence, Weight
from .kinds import LARGE, Home, WeightKind
from .marks import Mark, mark_of, running_modules

CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict)


class Stack(WeightKind):
    """A parameter whose first dimension is the expert. It stays on the host, and each slice is a weight of its own."""

    def __init__(self, whole: Weight) -> None:
        self.whole = whole
        self.experts = [Weight(f"{whole.name}[{index}]", each, whole.device) for index, each in enumerate(self._cut())]

    def home(self, weight: Weight) -> Home:
        return Home.HOST if weight is self.whole else Home.VBAR

    def members(self, weight: Weight) -> list[Weight]:
        return self.experts

    def placeholder(self, weight: Weight, lender: "weakref.ref[Lender]") -> torch.Tensor:
        placeholder = placeholder_for(weight, lender, _StackPlaceholder)
        placeholder.__dict__["experts"] = self.experts
        return placeholder

    def write(self, weight: Weight, values: torch.Tensor | Weight, is_served: bool) -> list[Weight]:
        """To the whole or to one expert. They change together."""
        if weight is not self.whole:
            with torch.inference_mode(False), torch.no_grad():
                whole = self.whole.unpatched.stored.detach().clone()
                whole[self.experts.index(weight)] = values.stored if isinstance(values, Weight) else values
            values = whole
        self.whole.write(values, is_served=False)
        # The stack may have another number of experts now.
        self.experts[:] = self.experts[: len(slices := self._cut())]
        for index, stored in enumerate(slices):
            written = Weight(f"{self.whole.name}[{index}]", stored, weight.device)
            if index < len(self.experts):
                self.experts[index].write(written, is_served=False)
            else:
                self.experts.append(written)
        return [self.whole, *self.experts]

    def before_reading_whole(self, weight: Weight, model_name: str) -> None:
        if weight is self.whole:
            warnings.warn(
                f"{model_name} reads a bank's stacked experts all at once, which copies them all, outside its budget. "
                'Index them by one number at a time. In transformers, pass experts_implementation="eager".',
                stacklevel=1,
            )

    def after_spilling(self) -> None:
        for expert, stored in zip(self.experts, self._cut(), strict=True):
            expert.move_to(stored)

    def _cut(self) -> list[torch.Tensor]:
        stored = self.whole.unpatched.stored
        with torch.inference_mode(stored.is_inference()):
            return [each.detach().requires_grad_(stored.requires_grad) for each in stored.detach()]


def find_experts(
    root: torch.nn.Module, weight_of: Callable[[torch.Tensor], Weight | None], known: Mapping[Weight, WeightKind]
) -> dict[Weight, WeightKind]:
    """The kind of each expert's matrices, and of the stacks that some are cut from. Banks take turns in the order."""
    stacks: dict[Weight, Stack] = {}
    banks: list[Sequence[Sequence[Weight]]] = []
    for bank in (module for module in running_modules(root) if mark_of(module) is Mark.EXPERT_BANK):
        if isinstance(bank, CONTAINERS):
            banks.append([[*filter(None, map(weight_of, _matrices(expert)))] for expert in bank.children()])
            continue
        for whole in filter(None, map(weight_of, stacks_of(bank))):
            if whole not in stacks:
                stacks[whole] = kind if isinstance(kind := known.get(whole), Stack) else Stack(whole)
                banks.append([[expert] for expert in stacks[whole].experts])
    rounds = itertools.zip_longest(*banks, fillvalue=())
    experts = [weight for turn in rounds for expert in turn for weight in expert if weight not in stacks]
    for weight in experts:
        weight.precedence = Precedence.ON_DEMAND
    slices = {expert: stack for stack in stacks.values() for expert in stack.experts}
    return {**dict.fromkeys(experts, LARGE), **slices, **stacks}


def _matrices(expert: torch.nn.Module) -> Iterator[torch.Tensor]:
    return (each for each in expert.parameters() if each.dim() > 1 and each.numel())


def stacks_of(bank: torch.nn.Module) -> list[torch.Tensor]:
    stacks = {name: each for name, each in bank.named_parameters(recurse=False) if each.dim() == 3 and each.numel()}
    for name, stack in stacks.items():
        if not ((is_plain(stack) or isinstance(stack, Placeholder)) and is_dense(stack[0])):
            raise ValueError(f"expert_bank() needs {name} to be a plain tensor with each expert in one piece.")
    return list(stacks.values())


class _StackPlaceholder(Placeholder):
    """Indexing it by one number gives that expert's placeholder, and copies nothing."""

    experts: Sequence[Weight]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.select.int and args[1] in (0, -3):
            stack, _, index = args
            if not -len(stack) <= index < len(stack):
                raise IndexError(f"{stack._weight.name} has {len(stack)} experts, and no expert {index}.")
            with torch.inference_mode(stack.is_inference()):
                return _ExpertPlaceholder(stack.experts[index], 0, stack._lender)
        return super().__torch_dispatch__(func, types, args, kwargs)

    def alias(self) -> Placeholder:
        alias = super().alias()
        alias.__dict__["experts"] = self.experts
        return alias


class _ExpertPlaceholder(Placeholder):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Run `linear` whole. torch would take it apart, and its transpose of a placeholder is a copy."""
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch.nn.functional.linear and not kwargs and not needs_gradient(*args):
                return call_on_values(func, args, {})
            return func(*args, **(kwargs or {}))
