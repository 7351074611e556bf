"""Tells a column that sets an input from a column of notes, and both from a typing mistake."""

import difflib
import re
from collections.abc import Sequence

from .work import BatchError
from .workflow import Workflow

_ID_DOT_INPUT = re.compile(r"\d[\d:]*\.[^\W\d][\w.]*")  # A node in a subgraph has an id such as 12:5.
_WORD = re.compile(r"[\w.:]+")
_LEAST_LIKENESS = 0.8  # "5txet" and "5text".


class Columns:
    def __init__(self, workflow: Workflow) -> None:
        self._workflow = workflow
        self._names = {column.casefold() for column in workflow.targets}
        self._squeezed = {_squeezed(column) for column in workflow.targets}
        self._inputs = {_squeezed(workflow.targets[column].input) for column in workflow.settable}
        self._spellings: dict[str, str | None] = {}

    def is_column(self, name: str) -> bool:
        """Whether it is written as one. The workflow may still lack it."""
        return name.strip().casefold() in self._names or bool(_ID_DOT_INPUT.fullmatch(name.strip()))

    def spell(self, names: Sequence[str]) -> list[str | None]:
        """Each as the workflow spells it, and None for notes. A mistake is refused."""
        for name in names:
            if name not in self._spellings:
                self._spellings[name] = self._workflow.column(name) if self._is_meant_for_an_input(name) else None
        columns = [self._spellings[name] for name in names]
        for column in filter(None, columns):
            if columns.count(column) > 1:
                raise BatchError(f"The column {column!r} is given twice.")
        return columns

    def refusal(self, names: Sequence[str]) -> BatchError:
        """For a file in which no name is a column."""
        return self._workflow.unknown(next(filter(self._is_meant_for_an_input, names), names[0]))

    def _is_meant_for_an_input(self, name: str) -> bool:
        """Skipping `seed` or `8_seed` as notes would run every row with the workflow's own seed."""
        squeezed = _squeezed(name)
        return (
            any(map(self.is_column, [name, *_WORD.findall(name)]))
            or _squeezed(name.rpartition(".")[2]) in self._inputs
            or (squeezed[:1].isdigit() and any(difflib.get_close_matches(squeezed, self._squeezed, 1, _LEAST_LIKENESS)))
        )


def _squeezed(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))
