"""How fast each disk gives weights, as the last step that waited for it has shown."""

from .engine import Engine

_SMALLEST_WAIT = 0.2  # Of a step. With less, the disk may have been idle for most of it.

_bytes_per_second: dict[frozenset[int], float] = {}


def learn_from_last_step(engine: Engine) -> None:
    stats = engine.tracer.stats
    nbytes, seconds = stats.disk_bytes_per_step, stats.step_seconds
    # The staging ring was filled before the step began. A step that skipped layers has not read what was planned.
    has_read = 2 * engine.host.staging_bytes < nbytes <= stats.streamed_bytes_per_step
    if seconds and has_read and stats.waiting_seconds_per_step > _SMALLEST_WAIT * seconds:
        _bytes_per_second[_disks_of(engine)] = nbytes / seconds


def hidden_bytes(engine: Engine) -> int:
    """What a step can read from disk without waiting. One that the link limits has no time for that."""
    spare_seconds = engine.tracer.seconds_to_spare(engine.host.streamed_from_files())
    return int(spare_seconds * _bytes_per_second.get(_disks_of(engine), 0.0))


def _disks_of(engine: Engine) -> frozenset[int]:
    return frozenset(file_map.disk for file_map in engine.parameters.files)
