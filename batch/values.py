"""Turns a cell into the value that its input takes. ComfyUI itself would read "false" as true and 7.5 as 7."""

import math
import re
from collections.abc import Sequence
from typing import Any

from .work import RowError, Value

_WHOLE = re.compile(r"([+-]?\d{1,40})(?:[.,]0+)?")
_DECIMAL = re.compile(r"[+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][+-]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_GROUPING_SPACE = re.compile(r"(?<=\d)[^\S\t\r\n](?=\d{3}(?!\d))")
# Not NFKC, which would also turn a superscript or a fraction into further digits.
_FROM_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_KIND_OF_SAVED = {bool: "BOOLEAN", int: "NUMBER", float: "FLOAT"}


def typed(cell: Value, declared: str | Sequence[Any] | None, saved: Any) -> Value:
    """`declared` is the input's type or its choices. Without one, the type of the workflow's own value is taken."""
    text = str(cell).strip()
    if declared is not None and not isinstance(declared, str):
        return _choice(text, declared)
    text = _GROUPING_SPACE.sub("", text.translate(_FROM_FULL_WIDTH))
    match declared if declared in ("INT", "FLOAT", "BOOLEAN", "STRING") else _KIND_OF_SAVED.get(type(saved)):
        case "INT":
            return _whole(text)
        case "FLOAT":
            return _decimal(text)
        case "NUMBER":  # The page saves 1.0 as 1.
            return _whole(text) if _WHOLE.fullmatch(text) else _decimal(text)
        case "BOOLEAN" if text.casefold() in _TRUTH:
            return _TRUTH[text.casefold()]
        case "BOOLEAN":
            raise RowError(f"{text[:40]!r} is neither true nor false.")
    return str(cell)


def _whole(text: str) -> int:
    if _MAYBE_THOUSANDS.fullmatch(text):
        raise RowError(f"{text!r} is ambiguous. Write a whole number with digits only.")
    if digits := _WHOLE.fullmatch(text):
        return int(digits[1])
    if _DECIMAL.fullmatch(text) and "e+" in text.casefold():
        raise RowError(f"{text[:40]!r} has lost its last digits. In the spreadsheet, format the column as text.")
    raise RowError(f"{text[:40]!r} is not a whole number.")


def _decimal(text: str) -> float:
    if (mark := _MAYBE_THOUSANDS.fullmatch(text)) and mark[1] == ",":
        raise RowError(f"{text!r} is ambiguous. Write {text.replace(',', '.')} or {text.replace(',', '')}.")
    if not (_DECIMAL.fullmatch(text) and math.isfinite(number := float(text.replace(",", ".")))):
        raise RowError(f"{text[:40]!r} is not a number.")
    return number


def _choice(text: str, choices: Sequence[Any]) -> Value:
    """Text that matches none or several is left for ComfyUI to judge."""

    def loosely(choice: Any) -> str:
        return str(choice).casefold().replace("\\", "/")

    alike = [choice for choice in choices if loosely(choice) == loosely(text)]
    return alike[0] if len(alike) == 1 else text
