"""Host bytes on their way to the device."""

from collections.abc import Sequence

import torch

from ..backends.base import Piece, copy_pieces
from ..base.layout import Layout, plain_parts, raw_bytes
from ..files.file_map import locate, reading


class Source:
    """Host tensors that cross the link together. The pieces' offsets count from `start` in the weight's wire."""

    def __init__(self, name: str, tensors: Sequence[torch.Tensor], start: int = 0) -> None:
        self.name = name
        self.locked: object | None = None  # What keeps the tensors' own pages locked, if anything does.
        layout = Layout(tensors)
        parts = [part for tensor in tensors for part in plain_parts(tensor)]
        self.nbytes = layout.nbytes
        self.pieces = [
            Piece(start + place.offset, raw_bytes(part).cpu())
            for place, part in zip(layout.parts, parts, strict=True)
            if place.nbytes
        ]
        self.spans = [locate(piece.data) for piece in self.pieces]
        self.files = {span.file_map for span in self.spans if span is not None}
        self.private_bytes = sum(
            piece.data.numel() for piece, span in zip(self.pieces, self.spans, strict=True) if span is None
        )

    def copy_to(self, memory: torch.Tensor) -> None:
        """Fill its part of a wire, on any device, by a blocking copy."""
        with reading(self.files):
            copy_pieces(memory, self.sound_pieces())

    def sound_pieces(self) -> list[Piece]:
        """Its pieces, for a copy straight from where they lie. Those in the cache are checked the first time."""
        for piece, span in zip(self.pieces, self.spans, strict=True):
            if span is not None:
                span.file_map.require_sound(span.offset, piece.data.numel())
        return self.pieces
