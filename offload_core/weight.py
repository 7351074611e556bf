"""A parameter under the engine's care: its bytes on the host, and how they become the tensor that a layer uses."""

from collections.abc import Hashable, Sequence

import torch

from .backends.address_space import aligned_bytes
from .encodings.packed import Packed
from .encodings.tensor import EncodedWeight
from .file_map import FileMap
from .layout import Layout
from .recipe import AS_STORED, Recipe
from .source import Source


class Weight:
    """It crosses the link in the layout `wire`, rests in VRAM in `layout`, and reaches its layer in `served`.

    A weight that `needs_settling` is cast and patched once, on its way in. One that `stays_packed` is, at every use.
    """

    sources: list[Source]

    def __init__(self, name: str, stored: torch.Tensor, device: torch.device) -> None:
        self.name = name
        self.copy_label = f"spillway copy {name}"
        self.stored = stored
        self.device = device
        self.origin = Source(name, [stored])
        self.packed: Packed | None = None
        self.stored_layout = Layout([stored])
        self._send_as_stored()
        self.scratch_bytes = stored.scratch_bytes(device) if isinstance(stored, EncodedWeight) else 0

    @property
    def is_private(self) -> bool:
        """Whether its values are in ordinary RAM. A quantized weight's scales alone do not count."""
        return 2 * self.origin.private_bytes > self.stored_layout.data_bytes

    @property
    def files(self) -> set[FileMap]:
        return self.origin.files | (self.packed.source.files if self.packed else set())

    def move_to(self, stored: torch.Tensor) -> None:
        """Take the same values from another place."""
        self.stored, self.origin = stored, Source(self.name, [stored])
        if not self.stays_packed:
            self.sources = [self.origin, *self.sources[1:]]

    def pack(self, packed: Packed) -> None:
        self.packed = packed
        self.follow(self.recipe, {})

    def follow(self, recipe: Recipe, known_layouts: dict[Hashable, Layout]) -> None:
        """Take a new recipe. If its patch fails here, the weight is left as stored."""
        patch, cast, packed = recipe.patch, recipe.dtype not in (None, self.stored.dtype), self.packed
        self._send_as_stored()
        self.recipe, self.scratch_bytes = recipe, recipe.scratch_bytes
        try:
            sent = [self.stored]
            # A patch that resizes a layer changes its cast, and the weight then travels as stored.
            if packed is not None and (not packed.is_cast or packed.dtype == recipe.dtype):
                self.stays_packed, self.sources, sent = True, [packed.source], packed.tensors
                self.scratch_bytes += packed.scratch_bytes
            operands = () if patch is None else patch.operands
            if operands:
                self.sources.append(Source(self.name, operands, start=self.sources[0].nbytes))
            if operands or self.stays_packed:
                self.wire = Layout([*sent, *operands])
            if isinstance(self.stored, EncodedWeight):
                # It stays encoded wherever it is, and carries its recipe to the layer.
                following = self.stored.following(recipe)
                self.wire = self.layout = self.served = Layout([following])
                self.scratch_bytes += following.scratch_bytes(self.device)
                return
            self.needs_settling = not self.stays_packed and (cast or patch is not None)
            if cast:
                self.served = Layout([torch.empty_like(self.stored, dtype=recipe.dtype, device="meta")])
            if patch is not None and patch.layout_key is not None:
                if patch.layout_key not in known_layouts:
                    known_layouts[patch.layout_key] = Layout([self.read()])
                self.served = known_layouts[patch.layout_key]
            self.layout = self.wire if self.stays_packed else self.served
        except BaseException:
            self.follow(AS_STORED, known_layouts)
            raise

    def arrived_in(self, memory: torch.Tensor) -> list[torch.Tensor]:
        """Views of a wire on the device, which may be kept from step to step."""
        tensors = self.wire.view(memory)
        return tensors if self.needs_settling or self.stays_packed else [self.as_parameter(tensors[0])]

    def for_layer(self, arrived: Sequence[torch.Tensor]) -> torch.Tensor:
        """Turn those views into the weight. Unless it stays packed, they may be overwritten."""
        if self.stays_packed and self.packed is not None:
            tensor, operands = self.packed.unpack(arrived), len(self.packed.tensors)
        elif self.needs_settling:
            tensor, operands = arrived[0], 1
        else:
            return arrived[0]
        dtype, patch = self.recipe.dtype, self.recipe.patch
        if dtype is not None and dtype != tensor.dtype:
            tensor = tensor.to(dtype)
        if patch is not None:
            with torch.no_grad():
                tensor = patch.apply(tensor, arrived[operands:])
        return self.as_parameter(tensor)

    def read(self) -> torch.Tensor:
        """Make a copy on the device that the caller owns, by a blocking transfer."""
        with torch.inference_mode(False):
            memory = aligned_bytes(self.wire.nbytes, self.device)
            for source in self.sources:
                source.copy_to(memory)
            tensor = self.for_layer(self.arrived_in(memory))
            # A result patched in place would keep the operands' memory alive.
            return self.as_parameter(tensor.clone()) if self.needs_settling and self.sources[1:] else tensor

    def _send_as_stored(self) -> None:
        self.recipe = AS_STORED
        self.wire = self.layout = self.served = self.stored_layout
        self.sources = [self.origin]
        self.needs_settling = self.stays_packed = False

    def as_parameter(self, tensor: torch.Tensor) -> torch.Tensor:
        """Carry over `requires_grad`: matmul picks its path by it, even under no_grad, and so the last bits."""
        if not self.stored.requires_grad:
            return tensor
        with torch.inference_mode(False):
            return torch.nn.Parameter(tensor.clone() if tensor.is_inference() else tensor)
