"""Finds a model's experts: the children of a bank, or the slices of its stacked parameters."""

import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .encodings.tensor import needs_gradient
from .layout import is_dense, is_plain
from .marks import require_not_offloaded, running_modules
from .placeholder import Placeholder, call_on_values
from .registry import AnyModule, require_module
from .weight import Weight

_ATTRIBUTE = "_spillway_expert_bank"
_CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict)


def expert_bank(experts: AnyModule) -> AnyModule:
    """Once offloaded, an expert is fetched when it is used, and the most used get the VRAM that other layers leave."""
    require_module(experts, "expert_bank")
    require_not_offloaded(experts, "expert_bank")
    if not isinstance(experts, _CONTAINERS) and not _stacks_of(experts):
        raise TypeError(
            "expert_bank() takes a ModuleList or ModuleDict of experts, or a module whose own parameters have three "
            f"dimensions, the first for the expert. {type(experts).__name__} is neither."
        )
    experts.__dict__[_ATTRIBUTE] = True
    return experts


class Stack:
    """A parameter that stays on the host, and a weight for each of its experts."""

    def __init__(self, whole: Weight) -> None:
        self.whole = whole
        self.experts = [Weight(f"{whole.name}[{index}]", each, whole.device) for index, each in enumerate(self._cut())]

    def follow_move(self) -> None:
        for expert, stored in zip(self.experts, self._cut(), strict=True):
            expert.move_to(stored)

    def write(self, weight: Weight, values: torch.Tensor | Weight) -> list[Weight]:
        """To the whole or to one expert. Returns the weights that have changed."""
        if weight is not self.whole:
            with torch.inference_mode(False), torch.no_grad():
                whole = self.whole.unpatched.stored.detach().clone()
                whole[self.experts.index(weight)] = values.stored if isinstance(values, Weight) else values
            values = whole
        self.whole.write(values, is_served=False)
        for expert, stored in zip(self.experts, self._cut(), strict=False):
            expert.write(Weight(expert.name, stored, expert.device), is_served=False)
        return [self.whole, *self.experts]

    def _cut(self) -> list[torch.Tensor]:
        stored = self.whole.unpatched.stored
        with torch.inference_mode(stored.is_inference()):
            return [each.detach().requires_grad_(stored.requires_grad) for each in stored.detach()]


def find_experts(
    root: torch.nn.Module, weight_of: Callable[[torch.Tensor], Weight | None], known: Mapping[Weight, Stack]
) -> tuple[list[Weight], dict[Weight, Stack]]:
    """The experts' matrices, each bank's first expert first, and the stacks that some are cut from."""
    stacks: dict[Weight, Stack] = {}
    banks: list[Sequence[Sequence[Weight]]] = []
    for bank in (module for module in running_modules(root) if _ATTRIBUTE in module.__dict__):
        if isinstance(bank, _CONTAINERS):
            banks.append([[*filter(None, map(weight_of, _matrices(expert)))] for expert in bank.children()])
            continue
        for whole in filter(None, map(weight_of, _stacks_of(bank))):
            if whole not in stacks:
                is_known = whole in known and len(known[whole].experts) == len(whole.stored)
                stacks[whole] = known[whole] if is_known else Stack(whole)
                banks.append([[expert] for expert in stacks[whole].experts])
    rounds = itertools.zip_longest(*banks, fillvalue=())
    found = (weight for turn in rounds for expert in turn for weight in expert if weight not in stacks)
    return list(dict.fromkeys(found)), stacks


def _matrices(expert: torch.nn.Module) -> Iterator[torch.Tensor]:
    return (each for each in expert.parameters() if each.dim() > 1 and each.numel())


def _stacks_of(bank: torch.nn.Module) -> list[torch.Tensor]:
    stacks = {name: each for name, each in bank.named_parameters(recurse=False) if each.dim() == 3 and each.numel()}
    for name, stack in stacks.items():
        if not ((is_plain(stack) or isinstance(stack, Placeholder)) and is_dense(stack[0])):
            raise ValueError(f"expert_bank() needs {name} to be a plain tensor with each expert in one piece.")
    return list(stacks.values())


def warn_of_whole_read(model_name: str) -> None:
    warnings.warn(
        f"{model_name} reads a bank's stacked experts all at once, which copies them all, outside its budget. "
        'Index them by one number at a time. In transformers, pass experts_implementation="eager".',
        stacklevel=1,
    )


class StackPlaceholder(Placeholder):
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
        """torch would take `linear` apart, and its transpose of a placeholder is a copy."""
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch.nn.functional.linear and not kwargs and not needs_gradient(*args):
                return call_on_values(func, args, {})
            return func(*args, **(kwargs or {}))
