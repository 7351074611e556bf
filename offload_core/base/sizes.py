"""Memory sizes as people type and read them. All units are binary."""

import math
import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
# Every tensor starts on this boundary: kernels choose their path by alignment, which changes the last bits.
ALIGNMENT = 256
TIB = 1 << 40

FORMS = "auto, 6 GB, 6.5G, 6,5 GB, 6144 MB or 50%"
_LARGEST_BARE_GB = 256
_LONGEST_TEXT = 64
_UNITS = {"k": KIB, "m": MIB, "g": GIB, "t": TIB}
_SIZE = re.compile(r"(?P<number>\d+(?:[.,]\d*)?|[.,]\d+)\s*(?P<unit>%|[kmgt](?:i?b)?)?", re.ASCII)
_MAYBE_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


@dataclass(frozen=True)
class Size:
    """A number of bytes, a share of some total, or neither, which means `auto`."""

    nbytes: int | None = None
    share: Fraction | None = None

    def resolve(self, total_bytes: int) -> int | None:
        """Return the size in bytes, or None for `auto`."""
        return self.nbytes if self.share is None else int(self.share * total_bytes)


AUTO = Size()
SizeLike = Size | str | int | None


def parse_size(value: SizeLike, setting: str = "size") -> Size:
    """Read text such as `6 GB`. An int counts bytes, and None is `auto`."""
    if value is None:
        return AUTO
    if isinstance(value, Size):
        return value
    if isinstance(value, str):
        return _parse_text(value, setting)
    if type(value) is int and value >= 0:
        return Size(nbytes=value)
    raise ValueError(f"{setting}: {value!r} is neither a whole number of bytes nor text such as {FORMS}.")


def _parse_text(typed: str, setting: str) -> Size:
    def refusal(reason: str) -> ValueError:
        return ValueError(f"{setting}: {typed[:_LONGEST_TEXT]!r} {reason}. Write it like {FORMS}.")

    # NFKC folds the full-width characters that East Asian keyboards type.
    text = unicodedata.normalize("NFKC", typed).strip().lower()
    if text == "auto":
        return AUTO
    match = _SIZE.fullmatch(text) if len(text) <= _LONGEST_TEXT else None
    if match is None:
        raise refusal("is not a size")
    if _MAYBE_THOUSANDS.fullmatch(match["number"]):
        raise refusal("is ambiguous: its separator could mark decimals or thousands")
    number, unit = Fraction(match["number"].replace(",", ".")), match["unit"]
    if unit == "%":
        if number > 100:
            raise refusal("is over 100%")
        return Size(share=number / 100)
    if unit is None and number > _LARGEST_BARE_GB:
        raise refusal(f"needs a unit: a bare number means GB only up to {_LARGEST_BARE_GB}")
    return Size(nbytes=int(number * _UNITS[unit[0] if unit else "g"]))


def format_size(nbytes: int, round_up: bool = False) -> str:
    """Write a size that `parse_size` reads back; with `round_up`, as no less than `nbytes`."""
    unit, name = (GIB, "GB") if nbytes >= GIB else (MIB, "MB") if nbytes >= MIB else (KIB, "KB")
    tenths = Fraction(nbytes * 10, unit)
    return f"{(math.ceil(tenths) if round_up else round(tenths)) / 10:.1f} {name}"


def align_up(nbytes: int, alignment: int) -> int:
    return -(-nbytes // alignment) * alignment
