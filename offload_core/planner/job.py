"""Divides VRAM and RAM among the models of a job that repeats, from sizes and counts alone.

Evicting the least recently used weight fails on such a job: each goes just before its next turn. So every model keeps a
fixed part of its weights, and the rest passes through memory that the models use in turn.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

# Taking another model's VRAM saves all passes but the first, and costs that model one. So it pays from three.
FEWEST_PASSES_TO_DISPLACE = 3
_AREAS_TRIED = 64


class Stage(NamedTuple):
    """One model of the job."""

    device: Hashable
    vram_bytes: int  # With all weights resident.
    ram_bytes: int  # Of the weights that lie in files.
    passes: int  # How often a job reads each weight. A model that is loaded and no part of the job has 0.
    streaming_bytes: int = 0  # The VRAM in which it streams well, with nothing resident.
    beside_bytes: int = 0  # What must be free beside the weights while it runs.
    vram_cap: int | None = None
    lock_cap: int | None = None
    priority: int = 0


class Share(NamedTuple):
    vram_bytes: int | None  # The most that it may hold. None is all that it can get.
    kept_bytes: int  # In RAM for the whole job.
    passing_bytes: int  # In RAM from its run until another model needs the room.
    lockable_bytes: int  # Of those two.


def plan_job(
    stages: Sequence[Stage], vram_bytes: Mapping[Hashable, int], ram_bytes: int, lockable_bytes: int
) -> list[Share]:
    """`vram_bytes` has what each device offers to weights and activations together."""
    ranked = sorted(range(len(stages)), key=lambda index: (-stages[index].priority, -stages[index].passes))
    running, lasting = _residents(stages, ranked, vram_bytes)
    every_pass = [_not_resident(stage, each) for stage, each in zip(stages, running, strict=True)]
    every_job = [_not_resident(stage, each) for stage, each in zip(stages, lasting, strict=True)]
    area, kept = _best_area(stages, ranked, every_pass, every_job, max(0, ram_bytes))
    shares = {}
    for index in sorted(ranked, key=lambda index: not stages[index].passes):
        stage, passing = stages[index], min(area, max(0, every_job[index] - kept[index]))
        wanted = kept[index] + passing * (stage.passes > 1)  # Locking pays only for a second use.
        wanted = wanted if stage.lock_cap is None else min(wanted, stage.lock_cap)
        # What it does not stream now is not set aside, though it may lock that too if nobody else has.
        lockable = min(wanted, max(0, lockable_bytes))
        lockable_bytes -= min(lockable, kept[index], every_pass[index])
        is_modest = stage.passes and not _displaces(stage) and lasting[index] < stage.vram_bytes
        cap = lasting[index] + stage.streaming_bytes if is_modest else None
        shares[index] = Share(cap, kept[index], passing, lockable)
    return [shares[index] for index in range(len(stages))]


def _displaces(stage: Stage) -> bool:
    return stage.passes >= FEWEST_PASSES_TO_DISPLACE


def _not_resident(stage: Stage, resident_bytes: int) -> int:
    return stage.ram_bytes - stage.ram_bytes * resident_bytes // max(1, stage.vram_bytes)


def _residents(
    stages: Sequence[Stage], ranked: Sequence[int], vram_bytes: Mapping[Hashable, int]
) -> tuple[list[int], list[int]]:
    """Each model's resident bytes while it runs, and those of them that no other model of the job takes away."""
    running, lasting = [0] * len(stages), [0] * len(stages)
    for device, capacity in vram_bytes.items():
        own = [index for index in ranked if stages[index].device == device and stages[index].passes]
        # What is still free while each model runs. Streaming is paid for until a model turns out to fit.
        free = {index: capacity - stages[index].beside_bytes - stages[index].streaming_bytes for index in own}
        for priority in sorted({stages[index].priority for index in own}, reverse=True):
            equals = [index for index in own if stages[index].priority == priority]
            for index in (index for index in equals if _displaces(stages[index])):
                running[index] = _fitting(stages[index], free[index])
                free[index] -= _beyond_streaming(stages[index], running[index])
            for index in equals:
                stage, others = stages[index], [each for each in own if each != index]
                spared = max(0, min((free[each] for each in others), default=capacity))
                if not _displaces(stage):
                    fitting = _fitting(stage, free[index])
                    running[index] = min(fitting, spared)
                    free[index] -= _beyond_streaming(stage, running[index])
                lasting[index] = min(running[index], spared)
                for each in others:
                    free[each] -= lasting[index]
    return running, lasting


def _fitting(stage: Stage, free_bytes: int) -> int:
    """The resident bytes that fit in `free_bytes` more than it needs to stream."""
    room = free_bytes + stage.streaming_bytes
    room = room if stage.vram_cap is None else min(room, stage.vram_cap)
    return stage.vram_bytes if stage.vram_bytes <= room else max(0, room - stage.streaming_bytes)


def _beyond_streaming(stage: Stage, resident_bytes: int) -> int:
    return resident_bytes - stage.streaming_bytes * (resident_bytes == stage.vram_bytes)


def _best_area(
    stages: Sequence[Stage], ranked: Sequence[int], every_pass: Sequence[int], every_job: Sequence[int], ram_bytes: int
) -> tuple[int, list[int]]:
    """The size of the RAM that models use in turn, and what each then keeps, such that the least is read from disk."""

    def kept_beside(area: int) -> list[int]:
        kept, left = [0] * len(stages), ram_bytes - area
        in_job = [index for index in ranked if stages[index].passes]
        repeated = [max(0, each - area) * (stage.passes > 1) for stage, each in zip(stages, every_pass, strict=True)]
        rounds = [
            (index, wanted[index])
            for priority in sorted({stage.priority for stage in stages}, reverse=True)
            for wanted in (repeated, every_pass, every_job)
            for index in in_job
            if stages[index].priority == priority
        ]
        # Bytes that stay in VRAM come last, even after models that this job does not run.
        rounds += [(index, stages[index].ram_bytes) for index in sorted(ranked, key=lambda each: each in in_job)]
        for index, wanted in rounds:
            taken = min(left, max(0, wanted - kept[index]))
            kept[index], left = kept[index] + taken, left - taken
        return kept

    def disk_bytes(area: int) -> int:
        return sum(
            max(0, once - kept) + (stage.passes - 1) * max(0, again - kept - area)
            for stage, kept, again, once in zip(stages, kept_beside(area), every_pass, every_job, strict=True)
            if stage.passes
        )

    fits = sum(each for stage, each in zip(stages, every_job, strict=True) if stage.passes) <= ram_bytes
    area = 0 if fits else min((ram_bytes * part // _AREAS_TRIED for part in range(_AREAS_TRIED + 1)), key=disk_bytes)
    return area, kept_beside(area)
