"""Reads rows from CSV or JSON Lines, one at a time and in one pass."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from .columns import Columns
from .header import DELIMITERS, Header, find_header
from .work import BatchError, Row
from .workflow import Workflow

Skip = Callable[[str], None]

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_OBJECT = re.compile(r'\s*\{\s*["}]')
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*')
_FENCE = "```"  # Around a table that was copied from a chat.
_MOST_LINES_AHEAD = 100
_MOST_SKIPS_NAMED = 12


def read_rows(path: Path, workflow: Workflow, say: Callable[[str], None]) -> Iterator[Row]:
    """After the last row, `say` gets one line about any titles and notes."""
    skipped: dict[str, None] = {}  # A set that keeps its order.
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = (line.removeprefix("\ufeff") for line in file)  # Files that were joined each bring their BOM.
            head = _head(lines)
            # A pipe's name says nothing of its format.
            if path.suffix.lower() in _JSON_SUFFIXES or _JSON_OBJECT.match("".join(head)):
                yield from _json_rows(itertools.chain(head, lines), Columns(workflow), skipped.setdefault)
            else:
                yield from _csv_rows(head, lines, Columns(workflow), skipped.setdefault)
    except UnicodeDecodeError:
        raise BatchError(f"{path} is not UTF-8 text. In a spreadsheet, save it as 'CSV UTF-8'.") from None
    except BatchError as error:
        raise BatchError(f"{path}: {error}") from None
    if skipped:
        more = f" and {len(skipped) - _MOST_SKIPS_NAMED} more" if len(skipped) > _MOST_SKIPS_NAMED else ""
        say(f"Skipped as titles or notes: {', '.join(itertools.islice(skipped, _MOST_SKIPS_NAMED))}{more}.")


def _head(lines: Iterator[str]) -> list[str]:
    """Takes the first lines. Those with nothing but delimiters do not count towards the limit."""
    head, filled = [], 0
    while filled < _MOST_LINES_AHEAD and (line := next(lines, None)) is not None:
        head.append(line)
        filled += any(map(str.isalnum, line))
    return head


def _csv_rows(head: list[str], rest: Iterator[str], known: Columns, skip: Skip) -> Iterator[Row]:
    delimiters = DELIMITERS
    if hint := _EXCEL_HINT.fullmatch(first := next(filter(str.strip, head), "")):
        delimiters = hint[1]
        head.remove(first)
    if (header := find_header(head, delimiters, known)) is None:
        return
    columns = _columns(header.names, known, skip)
    names, is_fenced = sorted(_filled(header.names)), any(line.startswith(_FENCE) for line in head[: header.lines])
    for number, cells in enumerate(header.above, 1):
        if _filled(cells):
            skip(f"row {number}")
    for number, cells in _records(itertools.chain(head[header.lines :], rest), header):
        if not (filled := _filled(cells)):
            continue
        if sorted(filled) == names:  # Files were joined, perhaps with their columns in another order.
            columns = _columns(cells, known, skip)
        elif not (is_fenced and filled == [_FENCE]) and (row := _csv_row(number, cells, columns)):
            yield row
        else:
            skip(f"row {number}")


def _filled(cells: list[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells if cell.strip()]


def _columns(names: list[str], known: Columns, skip: Skip) -> list[str | None]:
    """None for notes, and "" where a cell can only have spilled over from the one before."""
    columns = known.spell(names)
    for place, name in enumerate(names):
        if name.strip() and not columns[place]:
            skip(f"the column {name[:40]!r}")
        elif not name.strip() and any(columns[:place]):
            columns[place] = ""
    return columns


def _csv_row(number: int, cells: list[str], columns: list[str | None]) -> Row | None:
    """None for a row with nothing but notes."""
    filled = [(name, cell) for name, cell in itertools.zip_longest(columns, cells, fillvalue="") if cell.strip()]
    row = Row(number, {name: cell.replace("\r\n", "\n") for name, cell in filled if name})
    if stray := [cell for name, cell in filled if name == ""]:
        row.error = (
            f"{stray[0][:40]!r} is under no column. "
            "Put text that holds the delimiter in double quotes, and give a column of notes a name."
        )
    return row if row.values or row.error else None


def _records(lines: Iterator[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    number = len(header.above) + 2
    try:
        for cells in csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True):
            yield number, cells
            number += 1
    except csv.Error as error:
        # From here on nobody can tell where a row ends.
        raise BatchError(
            f'Row {number} cannot be read: {error}. A cell that opens with " closes with it, and doubles any inside.'
        ) from None


def _json_rows(lines: Iterator[str], known: Columns, skip: Skip) -> Iterator[Row]:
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
            columns = _columns([name for name, _ in pairs], known, skip)
        except BatchError as error:
            raise BatchError(f"Row {number}: {error}") from None
        given = [(name, value) for name, (_, value) in zip(columns, pairs, strict=True) if name]
        if pairs and not given:
            skip(f"row {number}")
            continue
        row = Row(number, {name: value for name, value in given if isinstance(value, str | int | float)})
        # ComfyUI would take a list for a wire.
        if nested := [name for name, value in given if isinstance(value, list | tuple)]:
            row.error = f"{nested[0]} must be text, a number, true or false."
        yield row
