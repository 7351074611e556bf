"""Reads rows from CSV or JSON Lines, one at a time."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from .work import BatchError, Row

Spelling = Callable[[str], str]

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_OBJECT = re.compile(r'\s*\{\s*["}]')
_MOST_LINES_AHEAD = 100
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*')
_DELIMITER = re.compile(r"[,;\t|]")
# A spreadsheet quotes only its own delimiter, so the other marks in a lone column must stay text.
_NO_DELIMITER = "\x1f"


def read_rows(path: Path, column: Spelling) -> Iterator[Row]:
    """`column` spells a column's name as the workflow does, or refuses it."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            head = _head(file)
            # A pipe's name says nothing of its format.
            is_json = path.suffix.lower() in _JSON_SUFFIXES or _JSON_OBJECT.match("".join(head))
            yield from (_json_rows if is_json else _csv_rows)(itertools.chain(head, file), column)
    except UnicodeDecodeError:
        raise BatchError(f"{path} is not UTF-8 text. In a spreadsheet, save it as 'CSV UTF-8'.") from None
    except BatchError as error:
        raise BatchError(f"{path}: {error}") from None


def _head(lines: Iterator[str]) -> list[str]:
    """Takes the first lines. Those with nothing but delimiters do not count towards the limit."""
    head, filled = [], 0
    while filled < _MOST_LINES_AHEAD and (line := next(lines, "")):
        head.append(line)
        filled += any(map(str.isalnum, line))
    return head


def _csv_rows(lines: Iterator[str], column: Spelling) -> Iterator[Row]:
    records = (each for each in _records(lines) if any(cell.strip() for cell in each[1]))
    _, header = next(records, (0, []))
    columns = [column(name) if name.strip() else None for name in header]
    _require_distinct(filter(None, columns))
    for number, cells in records:
        if cells == header:  # Files were joined.
            continue
        filled = [(name, cell) for name, cell in itertools.zip_longest(columns, cells) if cell and cell.strip()]
        row = Row(number, {name: cell.replace("\r\n", "\n") for name, cell in filled if name})
        if stray := [cell for name, cell in filled if not name]:
            row.error = f"{stray[0][:40]!r} is under no column. Put text that holds the delimiter in double quotes."
        yield row


def _records(lines: Iterator[str]) -> Iterator[tuple[int, list[str]]]:
    number, first = next(((count, line) for count, line in enumerate(lines, 1) if line.strip()), (0, ""))
    if hint := _EXCEL_HINT.fullmatch(first):
        delimiter = hint[1]
    else:
        delimiter = mark[0] if (mark := _DELIMITER.search(first)) else _NO_DELIMITER
        lines = itertools.chain([first], lines)
    try:
        for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True):
            yield number, cells
            number += 1
    except csv.Error as error:
        # From here on nobody can tell where a row ends.
        raise BatchError(
            f'Row {number} cannot be read: {error}. A cell that opens with " closes with it, and doubles any inside.'
        ) from None


def _json_rows(lines: Iterator[str], column: Spelling) -> Iterator[Row]:
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    for index, (number, line) in enumerate(filled):
        try:
            # Pairs, since a dict would hide a column that is given twice.
            pairs = json.loads(line, object_pairs_hook=tuple)
            if not isinstance(pairs, tuple):
                raise ValueError('it is not an object such as {"6.text": "a dam"}')
        except (ValueError, RecursionError) as error:
            if not index:
                raise BatchError(f"Row {number} is not JSON Lines, which has one object a line: {error}.") from None
            yield Row(number, {}, f"The line cannot be read: {error}.")
            continue
        try:
            given = [(column(name), value) for name, value in pairs]
            _require_distinct(name for name, _ in given)
        except BatchError as error:
            raise BatchError(f"Row {number}: {error}") from None
        row = Row(number, {name: value for name, value in given if isinstance(value, str | int | float)})
        # ComfyUI would take a list for a wire.
        if nested := [name for name, value in given if isinstance(value, list | tuple)]:
            row.error = f"{nested[0]} must be text, a number, true or false."
        yield row


def _require_distinct(columns: Iterable[str]) -> None:
    for before, name in itertools.pairwise(sorted(columns)):
        if name == before:
            raise BatchError(f"The column {name!r} is given twice.")
