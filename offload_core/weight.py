"""A parameter under the engine's care: its bytes on the host, and how they become the tensor that a layer uses."""

import copy
from collections.abc import Hashable, Sequence

import torch

from .backends.address_space import aligned_bytes
from .encodings.packed import Packed
from .encodings.tensor import EncodedWeight
from .file_map import FileMap
from .layout import Layout, have_equal_bytes, is_plain, with_parts
from .recipe import AS_STORED, Recipe
from .source import Source


class Weight:
    """It crosses the link in the layout `wire`, rests in VRAM in `layout`, and reaches its layer in `served`.

    A weight that `needs_settling` is cast and patched once, on its way in. One that `needs_finishing` is unpacked or
    patched at every use.

    A write never touches `stored`, which copies in flight may be reading. It makes a `detour`: another weight with
    the new values, which every reader gets until the engine takes them up between steps.
    """

    sources: list[Source]
    packed: Packed | None

    def __init__(self, name: str, stored: torch.Tensor, device: torch.device) -> None:
        self.name = name
        self.copy_label, self.compute_label = f"spillway copy {name}", f"spillway compute {name}"
        self.device = device
        self.plain_dtype = stored.dtype  # What the plain module holds it in. A file may have it in another type.
        self.plain_device = torch.device("cpu")  # Where other code has moved it between runs.
        self.grad: torch.Tensor | None = None
        self.detour: Weight | None = None
        self._detour_is_patched = False
        self._take(stored, Source(name, [stored]), packed=None)

    @property
    def is_private(self) -> bool:
        """Whether its values are in ordinary RAM. A quantized weight's scales alone do not count."""
        return 2 * self.origin.private_bytes > self.stored_layout.data_bytes

    @property
    def files(self) -> set[FileMap]:
        return self.origin.files | (self.packed.source.files if self.packed else set())

    @property
    def unpatched(self) -> "Weight":
        """The one whose `stored` has the latest values from before any patch."""
        detour = self.detour
        return self if detour is None or self._detour_is_patched else detour

    @property
    def is_served_as_stored(self) -> bool:
        return self.detour is None and self.recipe.patch is None and self.served is self.stored_layout

    def move_to(self, stored: torch.Tensor) -> None:
        """Take the same values from another place."""
        self.stored, self.origin = stored, Source(self.name, [stored])
        if not self._stays_packed:
            self.sources = [self.origin, *self.sources[1:]]

    def pack(self, packed: Packed) -> None:
        self.packed = packed
        self.follow(self.recipe, {})

    def follow(self, recipe: Recipe, known_layouts: dict[Hashable, Layout]) -> None:
        """Take a new recipe. If its patch fails here, the weight is left as stored."""
        patch, cast, packed = recipe.patch, recipe.dtype not in (None, self.stored.dtype), self.packed
        if self._detour_is_patched:  # As on a plain module, what was written over a patch goes with that patch.
            self.detour, self._detour_is_patched = None, False
        self._send_as_stored()
        self.recipe, self.scratch_bytes = recipe, recipe.scratch_bytes
        try:
            sent = [self.stored]
            # A patch that resizes a layer changes its cast, and the weight then travels as stored.
            if packed is not None and (not packed.is_cast or packed.dtype == recipe.dtype):
                self._stays_packed, self.sources, sent = True, [packed.source], packed.tensors
                self.scratch_bytes += packed.scratch_bytes
            operands = () if patch is None else patch.operands
            if operands:
                self.sources.append(Source(self.name, operands, start=self.sources[0].nbytes))
            if operands or self._stays_packed:
                self.wire = Layout([*sent, *operands])
            if isinstance(self.stored, EncodedWeight):
                # It stays encoded wherever it is, and carries its recipe to the layer.
                following = self.stored.following(recipe)
                self.wire = self.layout = self.served = Layout([following])
                self.scratch_bytes += following.scratch_bytes(self.device)
                return
            widens_to = None if patch is None else patch.widens_to
            self.needs_finishing = self._stays_packed or widens_to is not None
            self.needs_settling = not self._stays_packed and (cast or (patch is not None and widens_to is None))
            if cast or widens_to is not None:
                self.served = Layout([self._shaped_like(widens_to or recipe.dtype)])
            if patch is not None and patch.layout_key is not None:
                if patch.layout_key not in known_layouts:
                    known_layouts[patch.layout_key] = Layout([self.read()])
                self.served = known_layouts[patch.layout_key]
            self.layout = self.wire if self.needs_finishing else self.served
            if self.needs_finishing and self.needs_settling:
                self.layout = Layout([self._shaped_like(recipe.dtype), *operands])
        except BaseException:
            self.follow(AS_STORED, known_layouts)
            raise

    def arrived_in(self, memory: torch.Tensor) -> list[torch.Tensor]:
        """Views of a wire on the device, which may be kept from step to step."""
        tensors = self.wire.view(memory)
        return tensors if self.needs_settling or self.needs_finishing else [self.as_parameter(tensors[0])]

    def settled(self, arrived: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Turn those views into what rests in VRAM. They may be overwritten."""
        if not self.needs_settling:
            return arrived
        if self.needs_finishing:
            return [self._cast(arrived[0]), *arrived[1:]]
        return [self.as_parameter(self._patched(self._cast(arrived[0]), arrived[1:]))]

    def finished(self, resting: Sequence[torch.Tensor]) -> torch.Tensor:
        """Turn what rests in VRAM, which stays as it is, into the weight."""
        if not self.needs_finishing:
            return resting[0]
        if self._stays_packed and self.packed is not None:
            tensor, operands = self._cast(self.packed.unpack(resting)), resting[len(self.packed.tensors) :]
        else:
            tensor, operands = resting[0], resting[1:]
        return self.as_parameter(self._patched(tensor, operands))

    def read(self) -> torch.Tensor:
        """Make a copy on the device that the caller owns, by a blocking transfer."""
        if (detour := self.detour) is not None:
            return detour.read()
        with torch.inference_mode(False):
            tensor = self.finished(self.settled(self.copy_of_wire()))
            # A result patched in place would keep the operands' memory alive.
            return self.as_parameter(tensor.clone()) if self.needs_settling and self.sources[1:] else tensor

    def copy_of_wire(self) -> list[torch.Tensor]:
        with torch.inference_mode(False):
            memory = aligned_bytes(self.wire.nbytes, self.device)
            for source in self.sources:
                source.copy_to(memory)
            return self.arrived_in(memory)

    def require_readable(self) -> None:
        """Call before and after touching `stored`."""
        self.origin.sound_pieces()
        for file_map in self.origin.files:
            file_map.require_unchanged()

    def snapshot(self) -> "Weight":
        """A weight that keeps the values that this one has now."""
        twin = copy.copy(self)
        if type(self.stored) is torch.nn.Parameter:  # Which may be given other data.
            with torch.inference_mode(self.stored.is_inference()):
                twin.stored = self.stored.detach().requires_grad_(self.stored.requires_grad)
        return twin

    def without_packing(self) -> "Weight":
        twin = self.snapshot()
        twin.packed = None
        return twin

    def write(self, values: "torch.Tensor | Weight", is_served: bool) -> None:
        """`is_served` says that the values are cast and patched already. A tensor on the host is not copied."""
        is_patched = is_served and self.recipe.patch is not None
        if isinstance(values, Weight):
            written = values.unpatched.snapshot()
            written.detour, is_patched = None, False
        else:
            written = Weight(self.name, self._on_host(values), self.device)
            self.require_readable()
            if not is_patched and have_equal_bytes(written.stored, self.stored):
                written = self.snapshot()  # So it stays on its file.
                written.detour = None
        if not is_patched:
            written.follow(self.recipe, {})
        self._detour_is_patched, self.detour = is_patched, written

    def follow_at_once(self, recipe: Recipe) -> None:
        """Inside a step, where the weight itself must stay as it was planned."""
        twin = (self.detour or self).snapshot()
        twin.follow(recipe, {})
        self._detour_is_patched, self.detour = self._detour_is_patched or self.detour is None, twin

    def take_up_write(self) -> None:
        """What was written over a patch stays a detour, since `stored` must outlast that patch."""
        if (written := self.unpatched) is not self:
            recipe, self.plain_dtype, self.detour = self.recipe, written.plain_dtype, None
            self._take(written.stored, written.origin, written.packed)
            self.follow(recipe, {})

    def as_parameter(self, tensor: torch.Tensor) -> torch.Tensor:
        """Carry over `requires_grad`: matmul picks its path by it, even under no_grad, and so the last bits."""
        if not self.stored.requires_grad:
            return tensor
        with torch.inference_mode(False):
            return torch.nn.Parameter(tensor.clone() if tensor.is_inference() else tensor)

    def _take(self, stored: torch.Tensor, origin: Source, packed: Packed | None) -> None:
        self.stored, self.origin, self.packed, self.stored_layout = stored, origin, packed, Layout([stored])
        self._send_as_stored()
        self.scratch_bytes = stored.scratch_bytes(self.device) if isinstance(stored, EncodedWeight) else 0

    def _send_as_stored(self) -> None:
        self.recipe = AS_STORED
        self.wire = self.layout = self.served = self.stored_layout
        self.sources = [self.origin]
        self.needs_settling = self.needs_finishing = self._stays_packed = False

    def _on_host(self, values: torch.Tensor) -> torch.Tensor:
        with torch.inference_mode(False):
            on_host = with_parts(values, lambda part: _ordinary(part.detach().cpu()))
            return on_host.requires_grad_(self.stored.requires_grad and on_host.is_floating_point())

    def _shaped_like(self, dtype: torch.dtype | None) -> torch.Tensor:
        if not is_plain(self.stored):
            return torch.empty(self.stored.shape, dtype=dtype, device="meta")
        return torch.empty_like(self.stored, dtype=dtype, device="meta")

    def _cast(self, tensor: torch.Tensor) -> torch.Tensor:
        dtype = self.recipe.dtype
        return tensor if dtype is None or dtype == tensor.dtype else tensor.to(dtype)

    def _patched(self, tensor: torch.Tensor, operands: Sequence[torch.Tensor]) -> torch.Tensor:
        if self.recipe.patch is None:
            return tensor
        with torch.no_grad():
            return self.recipe.patch.apply(tensor, operands)


def _ordinary(part: torch.Tensor) -> torch.Tensor:
    """A subclass's memory is someone else's, and an inference tensor cannot require a gradient."""
    return part if type(part) is torch.Tensor and not part.is_inference() else part.clone()
