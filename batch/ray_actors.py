"""The stages as Ray Data runs them. A block is one row, pickled, so that a row is what is scheduled and retried."""

import argparse
import os
import pickle
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow
import ray

from ..nodes.comfyui.batch.embedded import WorkerLostError
from .stages import Runner, Setup, encode, read_pictures, start_comfyui
from .work import BatchError, Row

MOST_ATTEMPTS = 3
THREADS_VARIABLE = "OMP_NUM_THREADS"


def as_block(rows: Iterable[Row]) -> pyarrow.Table:
    return pyarrow.table({"row": pyarrow.array(map(pickle.dumps, rows), pyarrow.large_binary())})


def rows_of(block: pyarrow.Table) -> Iterator[Row]:
    return (pickle.loads(cell.as_buffer()) for cell in block["row"])


def encode_block(block: pyarrow.Table) -> pyarrow.Table:
    return as_block(map(encode, rows_of(block)))


class Attempts:
    """Outlives the workers. Ray would retry for ever a row that kills each of them."""

    def __init__(self) -> None:
        self._unfinished = Counter[int]()

    def begin(self, number: int) -> int:
        self._unfinished[number] += 1
        return self._unfinished[number]

    def end(self, number: int) -> None:
        del self._unfinished[number]


class _Stage:
    """It starts ComfyUI at once. If that fails its rows say why, where Ray would only restart it."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._failure: str | None = None
        try:
            self._start()
        except BatchError as error:
            self._failure = str(error)

    def __call__(self, block: pyarrow.Table) -> pyarrow.Table:
        if self._failure is not None:
            return as_block(Row(row.number, row.values, self._failure, stops_batch=True) for row in rows_of(block))
        return as_block(map(self._process, rows_of(block)))

    def _start(self) -> None:
        raise NotImplementedError

    def _process(self, row: Row) -> Row:
        raise NotImplementedError


class Reader(_Stage):
    """An actor and no task, since it decodes with ComfyUI's own node."""

    def _start(self) -> None:
        flags = ["--cpu", *_folder_flags(self._setup.flags)]
        self._comfyui = start_comfyui(self._setup.comfyui, flags, only_core_nodes=True)

    def _process(self, row: Row) -> Row:
        return read_pictures(self._setup, row)


class Worker(_Stage):
    def __init__(self, setup: Setup, attempts: Any, threads: str | None) -> None:
        self._attempts = attempts
        # Ray sets one thread, which would slow loading, and change the last bits of a result on the CPU.
        os.environ.pop(THREADS_VARIABLE, None)
        os.environ.update({THREADS_VARIABLE: threads} if threads else {})
        super().__init__(setup)

    def _start(self) -> None:
        self._run = Runner(self._setup)

    def _process(self, row: Row) -> Row:
        if ray.get(self._attempts.begin.remote(row.number)) > MOST_ATTEMPTS:
            row.error = f"Its worker died {MOST_ATTEMPTS} times while running it, perhaps for lack of RAM."
        try:
            row = self._run(row)
        except WorkerLostError:
            os._exit(1)  # Ray starts another, and gives it this row.
        self._attempts.end.remote(row.number)
        return row


def _folder_flags(flags: Sequence[str]) -> list[str]:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--base-directory")
    parser.add_argument("--input-directory")
    found = vars(parser.parse_known_args(flags)[0])
    return [f"--{name.replace('_', '-')}={folder}" for name, folder in found.items() if folder]
