"""Reads every row before any runs, and only once, since they may come from a pipe."""

import hashlib
import json
import pickle
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from typing import IO

from .work import BatchError, Row
from .workflow import Workflow

MOST_ROWS = 1_000_000


class Backlog:
    """They wait in a file of its own, so that they take no memory and the user may edit theirs meanwhile."""

    def __init__(self, workflow: Workflow, rows: Iterable[Row], spool: IO[bytes]) -> None:
        self.count = 0
        self._spool = spool
        # Titles change no result.
        work = {key: [node["class_type"], node["inputs"]] for key, node in workflow.nodes.items()}
        workflow_key, repeats = _digest(work), Counter[str]()
        for row in rows:
            self.count += 1
            if self.count > MOST_ROWS:
                raise BatchError(f"A batch has at most {MOST_ROWS:,} rows. Split the file.")
            same_work = _digest([workflow_key, {column: str(value) for column, value in row.values.items()}])
            if row.error is None:
                repeats[same_work] += 1
                row.key = _digest([same_work, repeats[same_work]])
            pickle.dump(row, spool)

    def without(self, done: Container[str]) -> Iterator[Row]:
        self._spool.seek(0)
        rows = (pickle.load(self._spool) for _ in range(self.count))
        return (row for row in rows if row.key not in done)


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]
