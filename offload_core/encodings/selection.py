"""Which linears are worth encoding, told from a model's structure alone."""

from collections import Counter

import torch

_FEWEST_WEIGHTS = 1 << 15
_NARROWEST = 64
# Embedders and refiners may have blocks of their own, but few.
_SMALLEST_TRUNK_SHARE = 0.05
_CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)


def trunk_linears(root: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """The large linears inside a model's repeated blocks. Input, time and final layers lie outside those.

    In a model that is not made of blocks, it is all but the first and the last. Tied weights are left out.
    """
    linears = {name: module for name, module in root.named_modules() if _is_linear(module)}
    sizes = {name: _weight(module).numel() for name, module in linears.items()}
    stack_of = {name: _stack_around(root, name) for name in linears}
    stack_sizes: Counter[str | None] = Counter()
    for name, stack in stack_of.items():
        stack_sizes[stack] += sizes[name]
    total = sum(sizes.values())
    trunk = [
        name
        for name, stack in stack_of.items()
        if stack is not None and stack_sizes[stack] >= _SMALLEST_TRUNK_SHARE * total
    ]
    if 2 * sum(sizes[name] for name in trunk) < total:
        trunk = list(linears)[1:-1]
    uses = Counter(id(each) for module in root.modules() for each in module._parameters.values())
    weights = {name: _weight(linears[name]) for name in trunk}
    return {
        name: linears[name]
        for name, weight in weights.items()
        if sizes[name] >= _FEWEST_WEIGHTS and min(weight.shape) >= _NARROWEST and uses[id(weight)] == 1
    }


def _weight(layer: torch.nn.Module) -> torch.Tensor:
    return layer.get_parameter("weight")


def _is_linear(module: torch.nn.Module) -> bool:
    """Told by its attributes, since applications have linears that are not torch's."""
    weight = module._parameters.get("weight")
    features = getattr(module, "out_features", None), getattr(module, "in_features", None)
    return weight is not None and weight.is_floating_point() and weight.shape == features


def _stack_around(root: torch.nn.Module, name: str) -> str | None:
    """The outermost container in which the layer is part of an element, and not an element itself."""
    path = name.split(".")
    prefixes = (".".join(path[:length]) for length in range(len(path) - 1))
    return next((prefix for prefix in prefixes if isinstance(root.get_submodule(prefix), _CONTAINERS)), None)
