"""What a model's author says of its modules before offloading, and what that means for each parameter."""

from collections import defaultdict
from collections.abc import Callable
from enum import Enum

import torch

from ..base.layout import is_plain
from .tables import row_taker

_ATTRIBUTE = "_spillway_mark"


class Mark(Enum):
    LOOKED_UP = "look_up_on_cpu"
    READ_IN_PLACE = "read_in_place"
    NEVER_RUNS = "never_runs"
    EXPERT_BANK = "expert_bank"


_OF_WEIGHTS = (Mark.LOOKED_UP, Mark.READ_IN_PLACE)


def set_mark(module: torch.nn.Module, mark: Mark) -> None:
    module.__dict__[_ATTRIBUTE] = mark


def mark_of(module: torch.nn.Module) -> Mark | None:
    return module.__dict__.get(_ATTRIBUTE)


def running_modules(root: torch.nn.Module) -> list[torch.nn.Module]:
    """The modules that may be called. The child of a `never_runs` module counts only if another has it too."""
    found: dict[torch.nn.Module, None] = {}
    waiting = [root]
    while waiting:
        module = waiting.pop()
        if module not in found and mark_of(module) is not Mark.NEVER_RUNS:
            found[module] = None
            # Not `children`, which a wrapper may answer for the module that it passes itself off as.
            waiting.extend(child for child in reversed(module._modules.values()) if child is not None)
    return list(found)


def parameter_marks(
    root: torch.nn.Module, stored: Callable[[torch.Tensor], torch.Tensor] = lambda parameter: parameter
) -> dict[int, Mark]:
    """Each marked parameter's mark, by its id, so that a tied one follows. A tie that cannot is refused.

    `stored` gives the tensor that a placeholder stands for.
    """
    running = set(running_modules(root))
    users: dict[int, dict[str, tuple[torch.nn.Module, Mark | None]]] = defaultdict(dict)
    for prefix, module in root.named_modules():
        for name, parameter in module._parameters.items() if module in running else ():
            mark = mark_of(module) if name == "weight" and mark_of(module) in _OF_WEIGHTS else None
            users[id(parameter)][f"{prefix}.{name}".lstrip(".")] = module, mark
    marks = {
        id(each): _agreed(users[id(each)], stored(each)) if id(each) in users else Mark.NEVER_RUNS
        for each in root.parameters()
    }
    return {identity: mark for identity, mark in marks.items() if mark is not None}


def _agreed(users: dict[str, tuple[torch.nn.Module, Mark | None]], weight: torch.Tensor) -> Mark | None:
    name_by_mark = {mark: name for name, (_, mark) in users.items() if mark is not None}
    for mark, name in name_by_mark.items():
        if not (is_plain(weight) or row_taker(users[name][0])):
            raise ValueError(f"{name} is a {type(weight).__name__}, and {mark.value}() needs a plain tensor.")
    if len(name_by_mark) > 1:
        both = " and ".join(f"{name} ({mark.value})" for mark, name in name_by_mark.items())
        raise ValueError(f"{both} are tied, and have different marks. Keep one.")
    if Mark.LOOKED_UP in name_by_mark:
        for name, (module, _) in users.items():
            if not isinstance(module, torch.nn.Embedding):
                raise ValueError(
                    f"{name_by_mark[Mark.LOOKED_UP]} cannot be looked up on the CPU: it is tied to {name}, "
                    "which needs all of it. Leave out the mark, or untie the two."
                )
    return next(iter(name_by_mark), None)
