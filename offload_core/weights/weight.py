"""One parameter under the engine: its values on the host, its recipe, and the form that follows from the two."""

import copy
import dataclasses
from collections.abc import Callable, Hashable
from enum import IntEnum

import torch

from ..base.layout import Layout, have_equal_bytes, with_parts
from ..files.file_map import FileMap
from .form import DENSE, Storage, WeightForm
from .recipe import AS_STORED, Recipe
from .source import Source


class Precedence(IntEnum):
    """Within a model, the lower gets VRAM first."""

    EVERY_STEP = 0
    STATE = 1
    ON_DEMAND = 2  # Any step may use it, or not. It is never traced or prefetched.


class Weight:
    """`stored` is the tensor on the host. A write never touches it, since copies in flight may be reading it.

    It makes a `detour` instead: another weight with the new values, which readers get until the step has ended.
    """

    recipe: Recipe
    form: WeightForm

    def __init__(self, name: str, stored: torch.Tensor, device: torch.device) -> None:
        self.name = name
        self.copy_label, self.compute_label = f"spillway copy {name}", f"spillway compute {name}"
        self.device = device
        self.precedence = Precedence.EVERY_STEP
        self.plain_dtype = stored.dtype  # What the plain module holds it in. A file may have it in another type.
        self.plain_device = torch.device("cpu")  # Where other code has moved it between runs.
        self.grad: torch.Tensor | None = None
        self.detour: Weight | None = None
        # If it is too large for the device, what gives its values in a type, in RAM that the device can read.
        self.from_ram: Callable[[Weight, torch.dtype], torch.Tensor] | None = None
        self._detour_is_patched = False
        self.stored, self.source, self.stored_layout = stored, Source(name, [stored]), Layout([stored])
        self.storage: Storage = _own_storage(stored)
        self.follow(AS_STORED)

    @property
    def is_private(self) -> bool:
        """Whether its values are in ordinary RAM. A quantized weight's scales alone do not count."""
        return 2 * self.source.private_bytes > self.stored_layout.data_bytes

    @property
    def files(self) -> set[FileMap]:
        return self.source.files.union(*(each.files for each in self.storage.sources))

    @property
    def unpatched(self) -> "Weight":
        """The one whose `stored` has the latest values from before any patch."""
        detour = self.detour
        return self if detour is None or self._detour_is_patched else detour

    @property
    def is_served_as_stored(self) -> bool:
        is_plain_recipe = self.recipe.patch is None and self.recipe.dtype in (None, self.stored.dtype)
        return self.detour is None and is_plain_recipe and self.storage.to_serve(self.stored) is self.stored

    @property
    def is_read_from_ram(self) -> bool:
        return self.from_ram is not None and self.detour is None and self.recipe.patch is None

    def move_to(self, stored: torch.Tensor) -> None:
        """Take the same values from another place."""
        before, self.stored, self.source = self.source, stored, Source(self.name, [stored])
        sources = [self.source if each is before else each for each in self.form.sources]
        self.form = dataclasses.replace(self.form, sources=sources)

    def follow(self, recipe: Recipe, known_layouts: dict[Hashable, Layout] | None = None) -> None:
        """Take a new recipe. If its patch fails here, the old one stays."""
        form = self.storage.form(self.stored, self.source, recipe, self.device)
        if recipe.patch is not None and (key := recipe.patch.layout_key) is not None:
            known = {} if known_layouts is None else known_layouts
            served = known[key] = known.get(key) or Layout([form.read(self.device)])
            form = dataclasses.replace(form, served=served, resident=form.resident if form.finish else served)
        self.recipe, self.form = recipe, form
        if self._detour_is_patched:  # As on a plain module, what was written over a patch goes with that patch.
            self.detour, self._detour_is_patched = None, False

    def follow_at_once(self, recipe: Recipe) -> None:
        """Take a new recipe inside a step, as a detour, since the weight itself must stay as it was planned."""
        twin = (self.detour or self).snapshot()
        twin.follow(recipe)
        self._detour_is_patched, self.detour = self._detour_is_patched or self.detour is None, twin

    def store_in(self, storage: Storage | None) -> None:
        """None is the stored tensor's own."""
        self.storage = storage or _own_storage(self.stored)
        self.follow(self.recipe)

    def read(self) -> torch.Tensor:
        """Make a copy on the device that the caller owns, by a blocking transfer."""
        return (self.detour or self).form.read(self.device)

    def require_readable(self) -> None:
        """Call before and after touching `stored`."""
        self.source.sound_pieces()
        for file_map in self.source.files:
            file_map.require_unchanged()

    def snapshot(self) -> "Weight":
        """A weight that keeps the values that this one has now."""
        twin = copy.copy(self)
        if type(self.stored) is torch.nn.Parameter:  # Which may be given other data.
            with torch.inference_mode(self.stored.is_inference()):
                twin.stored = self.stored.detach().requires_grad_(self.stored.requires_grad)
        return twin

    def write(self, values: "torch.Tensor | Weight", is_served: bool) -> None:
        """Make a detour with these values. `is_served` says that they are cast and patched already."""
        is_patched = is_served and self.recipe.patch is not None and not isinstance(values, Weight)
        if isinstance(values, Weight):
            written = values.unpatched.snapshot()
        else:
            written = Weight(self.name, self._on_host(values), self.device)
            self.require_readable()
            if not is_patched and have_equal_bytes(written.stored, self.stored):
                written = self.snapshot()  # So it stays on its file.
        written.detour, written._detour_is_patched = None, False
        if not is_patched:
            written.follow(self.recipe)
        self._detour_is_patched, self.detour = is_patched, written

    def take_up_write(self) -> None:
        """Adopt the detour's values. What was written over a patch stays a detour: `stored` must outlast the patch."""
        if (written := self.unpatched) is not self:
            self.stored, self.source, self.stored_layout = written.stored, written.source, written.stored_layout
            self.storage, self.plain_dtype, self.detour = written.storage, written.plain_dtype, None
            self.follow(self.recipe)

    def _on_host(self, values: torch.Tensor) -> torch.Tensor:
        with torch.inference_mode(False):
            on_host = with_parts(values, lambda part: _ordinary(part.detach().cpu()))
            return on_host.requires_grad_(self.stored.requires_grad and on_host.is_floating_point())


def _own_storage(stored: torch.Tensor) -> Storage:
    """A tensor class that is itself an encoding says how it is kept."""
    return getattr(stored, "weight_storage", DENSE)


def _ordinary(part: torch.Tensor) -> torch.Tensor:
    """A plain tensor with these values. A subclass's memory is not ours, and inference tensors take no gradient."""
    return part if type(part) is torch.Tensor and not part.is_inference() else part.clone()
