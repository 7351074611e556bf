"""The choices for `weights`."""

from .base import Encoding
from .marlin import MarlinEncoding

UNENCODED = "as stored"
ENCODINGS: dict[str, Encoding | None] = {
    UNENCODED: None,
    "int8": MarlinEncoding(bits=8, group_size=64),
    "int4": MarlinEncoding(bits=4, group_size=64),
}


def encoding_named(name: str) -> Encoding | None:
    if not isinstance(name, str) or name not in ENCODINGS:
        raise ValueError(f"weights: {name!r} is not one of: {', '.join(ENCODINGS)}.")
    return ENCODINGS[name]
