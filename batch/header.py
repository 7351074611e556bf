"""Finds a CSV file's header below any titles, and the delimiter that it uses."""

import contextlib
import csv
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .columns import Columns

# A spreadsheet quotes only its own delimiter, so the other marks in a lone column must stay text.
_NO_DELIMITER = "\x1f"
DELIMITERS = _NO_DELIMITER + ",;\t|"


class Header(NamedTuple):
    names: list[str]
    above: list[list[str]]  # Titles and blank rows.
    delimiter: str
    lines: int  # That it and the rows above it take. A quoted cell may take several.


def find_header(head: Sequence[str], delimiters: str, columns: Columns) -> Header | None:
    """The first row with a column in it, split so that it has the most. None if every line is blank."""
    readings = [row for delimiter in delimiters for row in _rows(head, delimiter) if any(map(str.strip, row.names))]
    if headers := [row for row in readings if any(map(columns.is_column, row.names))]:
        return min(headers, key=lambda row: _rank(row, columns))
    if readings:
        likeliest = min(readings, key=lambda row: (row.lines, -len(row.names)))
        raise columns.refusal([name for name in likeliest.names if name.strip()])
    return None


def _rank(row: Header, columns: Columns) -> tuple[int, ...]:
    """For a lone column, only empty cells beside or above it show the delimiter."""
    titles = sum(any(map(str.strip, cells)) for cells in row.above)
    return row.lines, -sum(map(columns.is_column, row.names)), titles, -len(row.names)


def _rows(head: Sequence[str], delimiter: str) -> Iterator[Header]:
    """Not strict, since a title may quote as it likes."""
    reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
    above: list[list[str]] = []
    with contextlib.suppress(csv.Error):  # The rows' own reading reports it, with the row's number.
        for cells in reader:
            if any(cells):
                yield Header(cells, above.copy(), delimiter, reader.line_num)
            above.append(cells)
