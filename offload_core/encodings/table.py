"""The choices for `weights`."""

from typing import NamedTuple

from .base import Encoding, Packing
from .lossless import LosslessPacking
from .marlin import MarlinEncoding


class Choice(NamedTuple):
    quantizing: Encoding | None = None
    packing: Packing | None = None


UNENCODED = "as stored"
LOSSLESS = LosslessPacking()
ENCODINGS = {
    UNENCODED: Choice(),
    "lossless": Choice(packing=LOSSLESS),
    "int8": Choice(quantizing=MarlinEncoding(bits=8, group_size=64)),
    "int4": Choice(quantizing=MarlinEncoding(bits=4, group_size=64)),
}


def encoding_named(name: str) -> Choice:
    if not isinstance(name, str) or name not in ENCODINGS:
        raise ValueError(f"weights: {name!r} is not one of: {', '.join(ENCODINGS)}.")
    return ENCODINGS[name]
