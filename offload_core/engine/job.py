"""Gives each model of a job its share of VRAM and RAM, and has the later ones read ahead."""

import functools
import sys
import weakref
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, cast

from ..base.priority import Priority
from ..files.file_versions import file_version
from ..planner.job import FEWEST_PASSES_TO_DISPLACE, Share, Stage, plan_job
from ..ram import read_ahead
from ..ram.locker import locked_size
from ..ram.share import Planned
from . import disk_rates
from .engine import Engine

# A ring of so many of the largest weight keeps the link busy.
_STREAMING_DEPTH = 4
_FILES_REMEMBERED = 64


class Expected(NamedTuple):
    """A model, and how often the job reads each of its weights. One that is not loaded yet is known by its files."""

    model: Engine | Sequence[Path]
    passes: int


_files_read: dict[object, None] = {}  # Their versions. One that a stock loader keeps is not read again at every job.


def share_out(running: Engine, job: Sequence[Expected], next_job: Sequence[Path] = ()) -> None:
    """`job` starts with the running model, and goes on in the order of use, round to the one before it."""
    read_ahead.stop()
    engines = [each.model for each in job if isinstance(each.model, Engine)]
    for engine in engines:
        disk_rates.learn_from_last_step(engine)
    ram_bytes, lockable_bytes = running.host.share.of_all_models()
    staging_bytes = running.host.room().staging_bytes + sum(each.host.staging_bytes for each in engines[1:])
    stages = [_stage(each, running) for each in job]
    vram_bytes: dict[Hashable, int] = {
        engine.backend.device: engine.arbiter.pool(engine.arbiter.capacity(), 0) for engine in engines
    }
    shares = plan_job(stages, vram_bytes, ram_bytes - staging_bytes, lockable_bytes - staging_bytes)
    area = max(share.passing_bytes for share in shares)
    planned = [
        each for each in zip((model for model, _ in job), stages, shares, strict=True) if isinstance(each[0], Engine)
    ]
    _apply(cast(list[tuple[Engine, Stage, Share]], planned), area)

    spare_bytes = ram_bytes - staging_bytes - area - sum(share.kept_bytes for share in shares)
    later = [*(model for model, passes in job[1:] if passes), next_job]
    # The models may be dropped meanwhile, and must not be kept for this.
    readings = _readings([weakref.ref(each) if isinstance(each, Engine) else each for each in later], spare_bytes)
    running.steps.after_next_step = functools.partial(read_ahead.start, readings)


def leave_unplanned(engine: Engine) -> None:
    engine.placement.allowance.planned_bytes, engine.host.share.planned = sys.maxsize, Planned()


def _stage(expected: Expected, running: Engine) -> Stage:
    engine, passes = expected
    if not isinstance(engine, Engine):  # It may never be ours, so it is promised no RAM.
        nbytes = sum(path.stat().st_size for path in engine if path.exists())
        return Stage(
            running.backend.device,
            nbytes,
            0,
            passes,
            beside_bytes=_taken_from_pool(running, running.placement.allowance.keep_free),
            priority=Priority.normal,
        )
    needs, allowance, host = engine.placement.needs, engine.placement.allowance, engine.host
    largest_bytes = needs.scheduled.least_bytes
    ring_bytes = _STREAMING_DEPTH * largest_bytes
    if passes >= FEWEST_PASSES_TO_DISPLACE:  # Too low a guess would have it read from disk at every step.
        ring_bytes = max(ring_bytes, engine.placement.plan.split.ring_bytes) + largest_bytes
    return Stage(
        device=engine.backend.device,
        vram_bytes=needs.most_bytes,
        ram_bytes=sum(
            locked_size(each) for weight in engine.parameters.large for each in weight.form.sources if each.files
        ),
        passes=passes,
        streaming_bytes=min(needs.fixed_bytes + ring_bytes, needs.most_bytes),
        beside_bytes=_taken_from_pool(engine, allowance.beside_weights),
        vram_cap=allowance.cap,
        lock_cap=host.share.budget.resolve(host.share.total_bytes),
        priority=host.priority,
        streamed_bytes=host.streamed_from_files(),
        hidden_bytes=disk_rates.hidden_bytes(engine),
    )


def _taken_from_pool(engine: Engine, beside_bytes: int) -> int:
    """A limit on the device is one on weights, so what lies beside them may fit above it."""
    capacity = engine.arbiter.capacity()
    return engine.arbiter.pool(capacity, 0) - engine.arbiter.pool(capacity, beside_bytes)


def _apply(planned: Sequence[tuple[Engine, Stage, Share]], area: int) -> None:
    """The running model comes first in the RAM that they use in turn, then one that has it, since it may run again."""
    (running, *_), *others = planned
    for engine, stage, share in (
        planned[0],
        *sorted(others, key=lambda each: not each[0].host.share.planned.passing_bytes),
    ):
        allowance, host = engine.placement.allowance, engine.host
        allowance.planned_bytes = (
            share.vram_bytes if share.vram_bytes is not None and allowance.is_auto else sys.maxsize
        )
        # What covers the whole model sets no limit, since patches may yet make it larger.
        kept, lockable = (
            sys.maxsize if each >= stage.ram_bytes else each for each in (share.kept_bytes, share.lockable_bytes)
        )
        before, host.share.planned = host.share.planned, Planned(kept, min(share.passing_bytes, area), lockable)
        area -= host.share.planned.passing_bytes
        if engine is not running and host.share.planned != before:
            host.relieve()


def _readings(
    later: Sequence["weakref.ref[Engine] | Sequence[Path]"], spare_bytes: int
) -> Iterator[read_ahead.Reading]:
    """A file is read only if it fits whole, since nothing says yet which part of it will be kept."""
    for model in later:
        if isinstance(model, weakref.ref):
            yield from _readings_of(model())
            continue
        for path in model:
            if file_version(path) not in (None, *_files_read) and (nbytes := path.stat().st_size) <= spare_bytes:
                spare_bytes -= nbytes
                yield read_ahead.of_file(path, _note_read)


def _readings_of(engine: Engine | None) -> list[read_ahead.Reading]:
    return [] if engine is None or engine.is_released else engine.host.readings_ahead(engine.residents.by_rank)


def _note_read(path: Path) -> None:
    _files_read[file_version(path)] = None
    if len(_files_read) > _FILES_REMEMBERED:
        del _files_read[next(iter(_files_read))]
