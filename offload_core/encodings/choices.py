"""The choices for `weights`."""

from typing import NamedTuple

from .base import Encoding, Packing, Product, decoded_product
from .lossless import LosslessPacking
from .marlin import MarlinEncoding, marlin_product


class Choice(NamedTuple):
    """One value of `weights`: an encoding, a packing or neither, and how a linear multiplies by an encoded weight."""

    quantizing: Encoding | None = None
    packing: Packing | None = None
    product: Product = decoded_product


UNENCODED = "as stored"
ENCODINGS = {
    UNENCODED: Choice(),
    "lossless": Choice(packing=LosslessPacking()),
    "int8": Choice(quantizing=MarlinEncoding(bits=8, group_size=64), product=marlin_product),
    "int4": Choice(quantizing=MarlinEncoding(bits=4, group_size=64), product=marlin_product),
}


def encoding_named(name: str) -> Choice:
    if not isinstance(name, str) or name not in ENCODINGS:
        raise ValueError(f"weights: {name!r} is not one of: {', '.join(ENCODINGS)}.")
    return ENCODINGS[name]
