"""What a model's author may say of its modules before offloading it."""

import torch

from ..base.errors import AnyModule, require_module
from ..engine.registry import engine_of
from ..model.expert_banks import CONTAINERS, stacks_of
from ..model.marks import Mark, set_mark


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


def expert_bank(experts: AnyModule) -> AnyModule:
    """Once offloaded, an expert is fetched when it is used, and the most used get the VRAM that other layers leave."""
    require_module(experts, "expert_bank")
    if not isinstance(experts, CONTAINERS) and not stacks_of(experts):
        raise TypeError(
            "expert_bank() takes a ModuleList or ModuleDict of experts, or a module whose own parameters have three "
            f"dimensions, the first for the expert. {type(experts).__name__} is neither."
        )
    return _marked(experts, Mark.EXPERT_BANK)


def _marked(module: AnyModule, mark: Mark) -> AnyModule:
    if engine_of(module) is not None:
        raise ValueError(f"This {type(module).__name__} is offloaded already. Call {mark.value}() before offload().")
    set_mark(module, mark)
    return module
