"""Runs the rows here. One thread reads the next row's pictures, and another encodes and records the last row's."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from ..nodes.comfyui.batch.embedded import WorkerLostError
from .stages import Runner, Setup, encode, read_pictures
from .work import BatchError, Row

_MOST_UNRECORDED = 2


def run_in_process(setup: Setup, rows: Iterable[Row], record: Callable[[Row], None]) -> None:
    run = Runner(setup)
    unrecorded: deque[Future[None]] = deque()
    # Leaving the block, on Ctrl+C too, waits for the rows that have run to be recorded.
    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
        for reading in _one_ahead(reader.submit(read_pictures, setup, row) for row in rows):
            try:
                row = run(reading.result())
            except WorkerLostError as error:
                raise BatchError(f"{error} Run the batch again to go on.") from None
            unrecorded.append(writer.submit(lambda finished: record(encode(finished)), row))
            while unrecorded and (row.stops_batch or unrecorded[0].done() or len(unrecorded) > _MOST_UNRECORDED):
                unrecorded.popleft().result()
        for recording in unrecorded:
            recording.result()


def _one_ahead(readings: Iterator[Future[Row]]) -> Iterator[Future[Row]]:
    current = next(readings, None)
    while current is not None:
        following = next(readings, None)
        yield current
        current = following
