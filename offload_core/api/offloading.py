"""`offload`: puts a module, or several, under the engine."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, overload

import torch

from ..backends import DeviceLike, resolve_device
from ..base.priority import Priority
from ..base.scope import UNWATCHED, Scope
from ..base.sizes import AUTO, SizeLike
from ..encodings.choices import Choice, encoding_named
from ..encodings.packed import packed_weights
from ..engine.engine import Engine
from ..files.spill import spill_in_place
from ..model.quantizing import encoded_layers
from ..model.resources import owns_resources
from ..model.sites import Site, plug_in, require_values
from ..vram.allowance import Budget
from ..vram.arbiter import arbiter_for
from ..vram.shared_budget import SharedBudget
from .components import OffloadedParts, RamDivision
from .handle import Offloaded


class _Request(NamedTuple):
    device: torch.device
    budget: Budget
    shared: SharedBudget
    priority: Priority
    choice: Choice
    scope: Scope


@overload
def offload(
    module: torch.nn.Module,
    device: DeviceLike = ...,
    vram: SizeLike = ...,
    ram: SizeLike = ...,
    weights: str = ...,
    *,
    keep_free: SizeLike = ...,
    priority: str = ...,
    name: str | None = ...,
    entry: torch.nn.Module | None = ...,
    scope: Scope = ...,
) -> Offloaded: ...


@overload
def offload(
    module: Mapping[str, object],
    device: DeviceLike = ...,
    vram: SizeLike = ...,
    ram: SizeLike = ...,
    weights: str = ...,
    *,
    keep_free: SizeLike = ...,
    priority: str = ...,
    name: str | None = ...,
    scope: Scope = ...,
) -> OffloadedParts: ...


def offload(
    module: torch.nn.Module | Mapping[str, object],
    device: DeviceLike = None,
    vram: SizeLike = "auto",
    ram: SizeLike = "auto",
    weights: str = "as stored",
    *,
    keep_free: SizeLike = "auto",
    priority: str = "normal",
    name: str | None = None,
    entry: torch.nn.Module | None = None,
    scope: Scope = UNWATCHED,
) -> Offloaded | OffloadedParts:
    """Make `module` run on `device` with at most `vram` of its weights there. It is changed in place.

    The modules in a mapping, such as a pipeline's `components`, share the budgets. Its other values are left alone.
    Sizes are text (`6 GB`, `50%`, `auto`) or whole bytes. A step is one call of `entry`, by default the module.
    `scope` watches the copying, spilling and encoding that this call does.
    """
    if not isinstance(module, torch.nn.Module | Mapping):
        raise TypeError(f"offload() takes a torch.nn.Module or a dict of them, not {type(module).__name__}.")
    budget, rank, encoding = Budget.parse(vram, keep_free, ram), Priority.named(priority), encoding_named(weights)
    target = resolve_device(device)
    request = _Request(target, budget, SharedBudget(arbiter_for(target)), rank, encoding, scope)
    if isinstance(module, torch.nn.Module):
        return _offload_one(module, module if entry is None else entry, name or type(module).__name__, request)
    if entry is not None:
        raise TypeError("offload() takes an entry only with one module. Of several, each is its own.")
    return _offload_components(module, f"{name}." if name else "", request)


def _offload_one(module: torch.nn.Module, entry: torch.nn.Module, name: str, request: _Request) -> Offloaded:
    device, budget, shared, priority, (quantizing, packing, product), scope = request
    for key, parameter in module.named_parameters():
        require_values(key, parameter)
    encoded = encoded_layers(module, quantizing, product, device, name, scope) if quantizing else {}
    # Only `release` needs the originals again, and until then they must take neither VRAM nor RAM.
    sites = [Site(layer._parameters, "weight") for layer in encoded]
    originals = list(zip(sites, spill_in_place([tensors[key] for tensors, key in sites], scope), strict=True))
    try:
        plug_in(zip(sites, encoded.values(), strict=True))
        engine = Engine(module, device, name, budget.ram, shared, scope)
        packed = packed_weights(engine.parameters.large, packing, device, name, scope) if packing else {}
        with engine.between_steps(), engine.turn.watched_by(scope):
            engine.changes.set_storage(packed)
            engine.placement.set_priority(priority)
            engine.placement.set_budget(budget, scope)
            engine.changes.store_states(engine.states.assigned())
            return Offloaded(engine, module, entry, originals)
    except BaseException:
        plug_in(originals)
        raise


def _offload_components(values: Mapping[str, object], prefix: str, request: _Request) -> OffloadedParts:
    modules = {key: value for key, value in values.items() if isinstance(value, torch.nn.Module)}
    if not modules:
        raise ValueError("offload() found no torch.nn.Module in the dict.")
    names = {module: key for key, module in modules.items()}
    _require_separate(names)
    ram, handles = RamDivision(names), {}
    with contextlib.ExitStack() as undo:
        for (module, key), share in zip(names.items(), ram.shares(request.budget.ram), strict=True):
            own = request._replace(budget=dataclasses.replace(request.budget, vram=AUTO, ram=share))
            handles[module] = undo.enter_context(_offload_one(module, module, f"{prefix}{key}", own))
        parts = OffloadedParts({key: handles[module] for key, module in modules.items()}, request.shared, ram)
        parts.rebudget(request.budget.vram)
        undo.pop_all()
    return parts


def _require_separate(names: Mapping[torch.nn.Module, str]) -> None:
    """Refuse components that share a parameter or a buffer: unloading one would take it from the other."""
    first_uses: dict[int, tuple[str, str]] = {}
    for root, key in names.items():
        loaded = [(name, module) for name, module in root.named_modules(prefix=str(key)) if _has_state(module)]
        for name, each in (*root.named_parameters(prefix=str(key)), *loaded):
            first_key, first = first_uses.setdefault(id(each), (key, name))
            if first_key != key:
                raise ValueError(f"{first} and {name} are tied. Offload those two as one torch.nn.ModuleDict.")


def _has_state(module: torch.nn.Module) -> bool:
    return owns_resources(module) or any(True for _ in module.buffers(recurse=False))
