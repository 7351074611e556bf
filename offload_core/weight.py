"""A parameter under the engine's care: its bytes on the host, and how they become the tensor that a layer uses."""

from collections.abc import Hashable, Sequence

import torch

from .backends.address_space import aligned_bytes
from .backends.base import Piece, copy_pieces
from .encodings.tensor import EncodedWeight
from .file_map import locate
from .layout import Layout, plain_parts, raw_bytes
from .recipe import AS_STORED, Recipe


class Source:
    """Host tensors that cross the link together. The pieces' offsets count from `start` in the weight's wire."""

    def __init__(self, name: str, tensors: Sequence[torch.Tensor], start: int = 0) -> None:
        self.name = name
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


class Weight:
    """`wire` is the layout in which it crosses the link, and `layout` the one in which a layer reads it."""

    def __init__(self, name: str, stored: torch.Tensor, device: torch.device) -> None:
        self.name = name
        self.stored = stored
        self.device = device
        self.recipe = AS_STORED
        self.wire = self.layout = self._stored_layout = Layout([stored])
        self.sources = [Source(name, [stored])]
        self.needs_settling = False
        self.scratch_bytes = stored.scratch_bytes(device) if isinstance(stored, EncodedWeight) else 0

    @property
    def is_private(self) -> bool:
        """Whether its values are in ordinary RAM. A quantized weight's scales alone do not count."""
        return 2 * self.sources[0].private_bytes > self._stored_layout.data_bytes

    def move_to(self, stored: torch.Tensor) -> None:
        """Take the same values from another place."""
        self.stored = stored
        self.sources = [Source(self.name, [stored]), *self.sources[1:]]

    def follow(self, recipe: Recipe, known_layouts: dict[Hashable, Layout]) -> None:
        """Take a new recipe. If its patch fails here, the weight is left as stored."""
        patch, cast = recipe.patch, recipe.dtype not in (None, self.stored.dtype)
        self.recipe = recipe
        self.needs_settling = cast or patch is not None
        self.scratch_bytes = recipe.scratch_bytes
        self.sources = self.sources[:1]
        self.wire = self.layout = self._stored_layout
        try:
            if patch is not None and patch.operands:
                self.wire = Layout([self.stored, *patch.operands])
                self.sources.append(Source(self.name, patch.operands, start=self._stored_layout.nbytes))
            if isinstance(self.stored, EncodedWeight):
                # It stays encoded wherever it is, and carries its recipe to the layer.
                following = self.stored.following(recipe)
                self.wire = self.layout = Layout([following])
                self.scratch_bytes += following.scratch_bytes(self.device)
                self.needs_settling = False
                return
            if cast:
                self.layout = Layout([torch.empty_like(self.stored, dtype=recipe.dtype, device="meta")])
            if patch is not None and patch.layout_key is not None:
                if patch.layout_key not in known_layouts:
                    known_layouts[patch.layout_key] = Layout([self.read()])
                self.layout = known_layouts[patch.layout_key]
        except BaseException:
            self.follow(AS_STORED, known_layouts)
            raise

    def settle(self, arrived: Sequence[torch.Tensor]) -> torch.Tensor:
        """Turn the wire's tensors, on the device, into the weight. They may be overwritten."""
        tensor = arrived[0]
        with torch.no_grad():
            if self.recipe.dtype is not None:
                tensor = tensor.to(self.recipe.dtype)
            if self.recipe.patch is not None:
                tensor = self.recipe.patch.apply(tensor, arrived[1:])
        return tensor

    def read(self) -> torch.Tensor:
        """Make a copy on the device that the caller owns, by a blocking transfer."""
        with torch.inference_mode(False):
            memory = aligned_bytes(self.wire.nbytes, self.device)
            for source in self.sources:
                for file_map in source.files:
                    file_map.require_unchanged()
                copy_pieces(memory, source.pieces)
            arrived = self.wire.view(memory)
            if not self.needs_settling:
                return self.as_parameter(arrived[0])
            tensor = self.settle(arrived)
            # A result patched in place would keep the operands' memory alive.
            return self.as_parameter(tensor.clone() if len(self.sources) > 1 else tensor)

    def as_parameter(self, tensor: torch.Tensor) -> torch.Tensor:
        """Carry over `requires_grad`: matmul picks its path by it, even under no_grad, and so the last bits."""
        if not self.stored.requires_grad:
            return tensor
        with torch.inference_mode(False):
            return torch.nn.Parameter(tensor.clone() if tensor.is_inference() else tensor)
