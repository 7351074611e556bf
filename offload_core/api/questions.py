"""What a model's own code may ask, from any thread and inside its forward too. Nothing here waits for a step."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from ..base.errors import require_module
from ..engine.engine import Engine
from ..engine.registry import engine_of, engines_within
from ..model.kinds import Home
from ..model.tables import LookedUp
from ..weights.weight import Weight


class BlockRun(NamedTuple):
    """The blocks `[start:stop]`."""

    start: int
    stop: int
    resident: bool


def execution_device(module: torch.nn.Module) -> torch.device:
    """Where its inputs belong. For a module that is not offloaded, that is where its first tensor is."""
    require_module(module, "execution_device")
    for each in module.modules():
        if engine := engine_of(each):
            return engine.backend.device
        for tensor in itertools.chain(each.parameters(recurse=False), each.buffers(recurse=False)):
            return tensor.device
    return torch.empty(0).device


def is_resident(module: torch.nn.Module) -> bool:
    """Whether a call now would find all its weights on the device."""
    require_module(module, "is_resident")
    buffers_are_in = all(engine.workspace.is_loaded for engine in _movers_of_buffers(module))
    return buffers_are_in and all(engine.placement.holds(weight) for engine, weight in _movable_weights(module))


def block_runs(blocks: Iterable[torch.nn.Module]) -> list[BlockRun]:
    """A block is resident if none of its weights streams, once the step in progress has loaded what it may keep."""
    runs, start = [], 0
    for resident, alike in itertools.groupby(map(_stays, blocks)):
        runs.append(BlockRun(start, start := start + len(list(alike)), resident))
    return runs


def has_automatic_residency(module: torch.nn.Module) -> bool:
    """Whether free memory, and no `vram` budget, decides how much of it is resident."""
    require_module(module, "has_automatic_residency")
    return any(engine.placement.allowance.is_auto for engine in engines_within(module))


def weights_may_move(module: torch.nn.Module) -> bool:
    """Whether a weight's address may change between calls, which rules out capturing a CUDA graph.

    It is true of residents too: a graph replays behind the engine's back, so nothing would hold their pages.
    """
    require_module(module, "weights_may_move")
    looks_up = any(isinstance(engine.parameters.kind_of(weight), LookedUp) for engine, weight in _weights(module))
    return looks_up or any(_movable_weights(module)) or any(_movers_of_buffers(module))


def _stays(block: torch.nn.Module) -> bool:
    require_module(block, "block_runs")
    return all(engine.placement.keeps(weight) for engine, weight in _movable_weights(block))


def _movable_weights(module: torch.nn.Module) -> Iterator[tuple[Engine, Weight]]:
    return (
        (engine, weight) for engine, weight in _weights(module) if engine.parameters.home_of(weight) is not Home.HOST
    )


def _movers_of_buffers(module: torch.nn.Module) -> Iterator[Engine]:
    for each in module.modules():
        if (engine := engine_of(each)) and engine.workspace.moves_others_of(each):
            yield engine


def _weights(module: torch.nn.Module) -> Iterator[tuple[Engine, Weight]]:
    for each in module.modules():
        if engine := engine_of(each):
            yield from ((engine, weight) for weight in engine.weights_of(each))
