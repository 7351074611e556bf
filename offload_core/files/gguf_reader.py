"""The `gguf` package's reader, made to read our own map, to stay inside it, and to pass over long lists quickly.

Left to itself it makes an array for each of a tokenizer's entries, which takes many seconds and hundreds of megabytes,
and it believes any count.
"""

import math
import struct
from collections.abc import Callable
from typing import IO, Any

import gguf
import numpy as np

from ..base.errors import CheckpointError
from .checkpoint import LARGEST_HEADER, MOST_DIMENSIONS, require_length

_MOST_ENTRIES = 20_000  # Of tensors, and of fields. The largest models have some 2,000.
_MOST_LISTED = 4_000_000  # In all of a file's lists. The largest tokenizers have about a million.
_VERSIONS = (2, 3)
_LENGTH = struct.Struct("<Q")
_LIST_HEADER = struct.Struct("<IQ")


class Reader(gguf.GGUFReader):
    """Its errors are the rest of a sentence that starts with the file's name."""

    def __init__(self, file: IO[bytes], contents: Any) -> None:
        self._bytes = np.frombuffer(contents, np.uint8)
        self._listed = 0
        self._is_in_header = True
        if (version := int(self._get(4, np.uint32)[0])) not in _VERSIONS:
            is_swapped = int.from_bytes(version.to_bytes(4, "little"), "big") in _VERSIONS
            raise CheckpointError(
                "is big-endian. Use the ordinary file" if is_swapped else f"is GGUF version {version}, and not 2 or 3"
            )
        try:
            super().__init__(file)  # type: ignore[arg-type]
        except CheckpointError:
            raise
        except (KeyError, ValueError) as error:
            raise CheckpointError(f"is damaged: {error.args[0]!s:.200}") from None

    # The base class would read a map of its own, which nothing guards.
    data = property(lambda self: self._bytes, lambda self, _: None)

    def value(self, key: str) -> Any:
        """A field as a Python number, text or list. None if the file lacks it."""
        if (field := self.get_field(key)) is None:
            return None
        if field.types[0] != gguf.GGUFValueType.ARRAY:
            last = field.parts[-1]
            return _text(last) if field.types[0] == gguf.GGUFValueType.STRING else last[0].item()
        if field.types[1] != gguf.GGUFValueType.STRING:
            return field.parts[-1].tolist()
        texts, data, at = [], field.parts[-1].data, 0
        while at < len(data):
            start = at + _LENGTH.size
            texts.append(_text(data[start : (at := start + _LENGTH.unpack_from(data, at)[0])]))
        return texts

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        end = int(offset) + int(count) * np.dtype(dtype).itemsize
        if self._is_in_header and end > LARGEST_HEADER:
            raise CheckpointError(f"is damaged: its header claims more than {LARGEST_HEADER:,} bytes")
        require_length(len(self._bytes), end)
        return self._bytes[int(offset) : end].view(dtype)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[Any]]:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        raw_kind, count = _LIST_HEADER.unpack(self._get(orig_offs, np.uint8, _LIST_HEADER.size))
        kind, start = gguf.GGUFValueType(raw_kind), orig_offs + _LIST_HEADER.size
        self._listed = _at_most(_MOST_LISTED, self._listed + count, "entries in its lists")
        if kind == gguf.GGUFValueType.ARRAY:
            raise CheckpointError("has lists within lists in its metadata, which llama.cpp does not write")
        if kind == gguf.GGUFValueType.STRING:
            items = self._get(start, np.uint8, self._end_of_texts(start, count) - start)
        else:
            items = self._get(start, self.gguf_scalar_to_np[kind], count)
        return _LIST_HEADER.size + items.nbytes, [items], [0], [gguf.GGUFValueType.ARRAY, kind]

    def _end_of_texts(self, at: int, count: int) -> int:
        data: Any = self._bytes.data
        unpack: Callable[..., tuple[int, ...]] = _LENGTH.unpack_from
        for _ in range(count):
            if at + _LENGTH.size > len(data):
                return at + _LENGTH.size
            at += _LENGTH.size + unpack(data, at)[0]
        return at

    def _build_fields(self, offs: int, count: int) -> int:
        return super()._build_fields(offs, _at_most(_MOST_ENTRIES, int(count), "fields"))

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[Any]]:
        return super()._build_tensor_info(offs, _at_most(_MOST_ENTRIES, int(count), "tensors"))

    def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
        """The base class counts in 64 bits, which an absurd shape overflows."""
        self._is_in_header, ends, total = False, [0], 0
        for field in fields:
            *_, sizes, (kind,), (offset,) = field.parts
            if not 0 < len(sizes) <= MOST_DIMENSIONS or not all(sizes):
                raise CheckpointError(f"is damaged: {field.name!r:.200} has an impossible shape")
            if kind not in gguf.GGML_QUANT_SIZES:
                raise CheckpointError(
                    f"stores {field.name!r:.200} as type {kind}, which is unknown. Updating the gguf package may help"
                )
            values, nbytes = gguf.GGML_QUANT_SIZES[kind]
            total += (size := math.prod(sizes.tolist()) * nbytes // values)
            ends.append(int(start_offs) + int(offset) + size)
        require_length(len(self._bytes), max(ends))
        if total > len(self._bytes):  # Or a small file could stand for any amount of memory.
            raise CheckpointError("is damaged: its tensors overlap")
        super()._build_tensors(int(start_offs), fields)


def _at_most(limit: int, count: int, things: str) -> int:
    if count > limit:
        raise CheckpointError(f"is damaged: it claims {count:,} {things}, and the limit is {limit:,}")
    return count


def _text(data: Any) -> str:
    return str(data, "utf-8", errors="replace")
