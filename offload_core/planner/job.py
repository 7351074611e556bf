"""Divides VRAM and RAM among the models of a job that repeats, from sizes and counts.

Evicting the least recently used weight fails on such a job: each goes just before its next turn. So every model keeps a
fixed part of its weights, and the rest passes through memory that the models use in turn.
"""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

# Taking another model's VRAM saves all passes but the first, and costs that model one. So it pays from three.
FEWEST_PASSES_TO_DISPLACE = 3
_AREAS_TRIED = 64
# A byte that the device waits for weighs as much as this many that are read while it computes.
_COST_OF_WAITING = 10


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
    streamed_bytes: int = 0  # Of `ram_bytes`, in a pass of its last run. The plan counts on no less.
    hidden_bytes: int = 0  # What the disk can read during a pass without slowing it.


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
    readers = [
        _Reader(stage, _not_resident(stage, running[index]), _not_resident(stage, lasting[index]))
        for index, stage in enumerate(stages)
    ]
    area, kept = _best_area(readers, ranked, max(0, ram_bytes))
    shares = {}
    for index in sorted(ranked, key=lambda index: not stages[index].passes):
        stage, every_pass, every_job = readers[index]
        passing = min(area, max(0, every_job - kept[index]))
        wanted = kept[index] + passing * (stage.passes > 1)  # Locking pays only for a second use.
        wanted = wanted if stage.lock_cap is None else min(wanted, stage.lock_cap)
        # What it does not stream now is not set aside, though it may lock that too if nobody else has.
        lockable = min(wanted, max(0, lockable_bytes))
        lockable_bytes -= min(lockable, kept[index], every_pass)
        is_modest = stage.passes and not _displaces(stage) and lasting[index] < stage.vram_bytes
        cap = lasting[index] + stage.streaming_bytes if is_modest else None
        shares[index] = Share(cap, kept[index], passing, lockable)
    return [shares[index] for index in range(len(stages))]


def _displaces(stage: Stage) -> bool:
    return stage.passes >= FEWEST_PASSES_TO_DISPLACE


def _not_resident(stage: Stage, resident_bytes: int) -> int:
    expected = stage.ram_bytes - stage.ram_bytes * resident_bytes // max(1, stage.vram_bytes)
    return min(stage.ram_bytes, max(expected, stage.streamed_bytes))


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


class _Reader(NamedTuple):
    """A stage, with the bytes that it needs from RAM or the disk."""

    stage: Stage
    every_pass: int
    every_job: int

    def cost(self, kept: int, area: int) -> int:
        def of_reading(nbytes: int) -> int:
            return max(0, nbytes) + _COST_OF_WAITING * max(0, nbytes - self.stage.hidden_bytes)

        return of_reading(self.every_job - kept) + (self.stage.passes - 1) * of_reading(self.every_pass - kept - area)

    def gains(self, area: int) -> Iterator[tuple[int, int]]:
        """What each further byte that it keeps saves, and up to how many. That only ever falls."""
        bends = (
            each - less for each in (self.every_pass - area, self.every_job) for less in (0, self.stage.hidden_bytes)
        )
        for start, end in itertools.pairwise(sorted({max(0, each) for each in (0, self.every_pass, *bends)})):
            yield self.cost(start, area) - self.cost(start + 1, area), end


def _best_area(readers: Sequence[_Reader], ranked: Sequence[int], ram_bytes: int) -> tuple[int, list[int]]:
    """The size of the RAM that models use in turn, and what each then keeps, such that the disk costs least."""
    in_job = {index: readers[index] for index in ranked if readers[index].stage.passes}

    def kept_beside(area: int) -> list[int]:
        offers = [
            ((-reader.stage.priority, -gain, wanted > reader.every_pass), index, wanted)
            for index, reader in in_job.items()
            for gain, wanted in reader.gains(area)
        ]
        rounds = [(index, wanted) for _, index, wanted in sorted(offers, key=lambda offer: offer[0])]
        # Bytes that stay in VRAM come last, even after models that this job does not run.
        rounds += [(index, readers[index].stage.ram_bytes) for index in sorted(ranked, key=in_job.__contains__)]
        kept, left = [0] * len(readers), ram_bytes - area
        for index, wanted in rounds:
            taken = min(left, max(0, wanted - kept[index]))
            kept[index], left = kept[index] + taken, left - taken
        return kept

    def cost(area: int) -> int:
        kept = kept_beside(area)
        return sum(reader.cost(kept[index], area) for index, reader in in_job.items())

    fits = sum(reader.every_job for reader in in_job.values()) <= ram_bytes
    area = 0 if fits else min((ram_bytes * part // _AREAS_TRIED for part in range(_AREAS_TRIED + 1)), key=cost)
    return area, kept_beside(area)
