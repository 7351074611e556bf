"""What a model's author says of its modules before offloading, and what that means for each parameter."""

from collections import defaultdict
from collections.abc import Callable
from enum import Enum

import torch

from .layout import is_plain
from .registry import AnyModule, engine_of, require_module
from .tables import row_taker

_ATTRIBUTE = "_spillway_mark"


class Mark(Enum):
    LOOKED_UP = "look_up_on_cpu"
    READ_IN_PLACE = "read_in_place"
    NEVER_RUNS = "never_runs"


def look_up_on_cpu(embedding: AnyModule) -> AnyModule:
    """Once offloaded, the table stays on the host, and only the rows asked for go to the device."""
    if not isinstance(embedding, torch.nn.Embedding):
        raise TypeError(f"look_up_on_cpu() takes a torch.nn.Embedding, not {type(embedding).__name__}.")
    if embedding.max_norm is not None:
        raise ValueError("look_up_on_cpu() cannot take an embedding with max_norm, which changes its own table.")
    return _marked(embedding, Mark.LOOKED_UP)


def read_in_place(table: AnyModule) -> AnyModule:
    """Once offloaded, the module's `weight` lies in locked RAM, where the device's kernels read it."""
    require_module(table, "read_in_place")
    if table._parameters.get("weight") is None:
        raise TypeError(f"read_in_place() takes a module with a parameter `weight`. {type(table).__name__} has none.")
    return _marked(table, Mark.READ_IN_PLACE)


def never_runs(module: AnyModule) -> AnyModule:
    """Once offloaded, its weights wait in a file, and calling it raises."""
    require_module(module, "never_runs")
    return _marked(module, Mark.NEVER_RUNS)


def require_not_offloaded(module: torch.nn.Module, function: str) -> None:
    if engine_of(module) is not None:
        raise ValueError(f"This {type(module).__name__} is offloaded already. Call {function}() before offload().")


def _marked(module: AnyModule, mark: Mark) -> AnyModule:
    require_not_offloaded(module, mark.value)
    module.__dict__[_ATTRIBUTE] = mark
    return module


def running_modules(root: torch.nn.Module) -> list[torch.nn.Module]:
    """A child of a module that never runs is among them only if one that runs has it too."""
    found: dict[torch.nn.Module, None] = {}
    waiting = [root]
    while waiting:
        module = waiting.pop()
        if module not in found and module.__dict__.get(_ATTRIBUTE) is not Mark.NEVER_RUNS:
            found[module] = None
            # Not `children`, which a wrapper may answer for the module that it passes itself off as.
            waiting.extend(child for child in reversed(module._modules.values()) if child is not None)
    return list(found)


def parameter_marks(
    root: torch.nn.Module, stored: Callable[[torch.Tensor], torch.Tensor] = lambda parameter: parameter
) -> dict[int, Mark]:
    """By the parameter's identity, so that a tied one follows its mark. A tie that cannot is refused.

    `stored` gives the tensor that a placeholder stands for.
    """
    running = set(running_modules(root))
    users: dict[int, dict[str, tuple[torch.nn.Module, Mark | None]]] = defaultdict(dict)
    for prefix, module in root.named_modules():
        for name, parameter in module._parameters.items() if module in running else ():
            mark = module.__dict__.get(_ATTRIBUTE) if name == "weight" else None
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
