"""The ControlNets and model patches of a sampler, which share the device with its model for the whole run."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from ....offload_core.facade import Priority
from .. import flags
from .neighbours import control_models
from .patcher import SpillwayPatcher
from .runs import running


class Claim(NamedTuple):
    priority: Priority
    nbytes: int


def share_of(own: Claim, claims: Sequence[Claim], room_bytes: int) -> int:
    """Higher priorities are served first. Equals keep the same part of themselves, so that each has room to stream."""
    left = room_bytes - sum(each.nbytes for each in claims if each.priority > own.priority)
    among_equals = sum(each.nbytes for each in claims if each.priority is own.priority)
    return max(0, min(own.nbytes, left * own.nbytes // max(1, among_equals)))


@contextlib.contextmanager
def running_beside(patcher: SpillwayPatcher, conds: Any, workload: Hashable, activation_bytes: int) -> Iterator[None]:
    """Each keeps a fixed share. They take turns with the model at every step, and would displace it each time."""
    inside = _ours(patcher.model_patches_models(), patcher)
    sides = _ours(control_models(conds), patcher) | inside
    main = patcher.offloaded
    with contextlib.ExitStack() as runs:
        for side in sides.values():
            if main.neighbours is not None:
                main.neighbours.put_back_clones_of(side)
            runs.enter_context(running(side, workload, activation_bytes, is_companion=True))
            runs.enter_context(side.offloaded.controls.keeping_its_memory())
        if sides:
            claims = [_claim(each) for each in (patcher, *sides.values())]
            room = _room(patcher, activation_bytes)
            for side in sides.values():
                side.offloaded.share_bytes = share_of(_claim(side), claims, room)
        main.companions = [side.offloaded for side in sides.values()]
        main.patch_models = [side.offloaded for side in inside.values()]
        try:
            yield
        finally:
            main.companions, main.patch_models = [], []


def _ours(patchers: Sequence[Any], main: SpillwayPatcher) -> dict[Any, SpillwayPatcher]:
    """Those on its device, one for each module."""
    ours = (each for each in patchers if isinstance(each, SpillwayPatcher) and each.load_device == main.load_device)
    return {each.model: each for each in ours if each.model is not main.model}


def _claim(patcher: SpillwayPatcher) -> Claim:
    controls, settings = patcher.offloaded.controls, patcher.settings
    return Claim(settings.priority, min(settings.budget.cap(controls.arbiter), controls.most_bytes))


def _room(patcher: SpillwayPatcher, activation_bytes: int) -> int:
    arbiter = patcher.offloaded.controls.arbiter
    keep_free = patcher.settings.budget.keep_free.resolve(arbiter.total_bytes)
    capacity = arbiter.capacity() - (flags.reserved_vram() if keep_free is None else keep_free)
    # The estimate is often far too high. Should memory run out, the model gives way, and then its companions.
    return arbiter.pool(capacity, min(activation_bytes, capacity // 2))
