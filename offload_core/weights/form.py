"""A weight's bytes at each stage from the host to its layer, and the functions that lead from one stage to the next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ..backends.address_space import aligned_bytes
from ..base.layout import Layout, is_plain
from .recipe import Recipe
from .source import Source

Tensors = Sequence[torch.Tensor]


@dataclass(frozen=True, eq=False, slots=True)
class WeightForm:
    """sources -(copy)-> wire -(settle)-> resident -(finish)-> served. It is all that the streamer and planner see."""

    sources: Sequence[Source]  # On the host.
    wire: Layout  # As they are copied to the device.
    resident: Layout  # As they stay in VRAM.
    served: Layout  # The tensor that the layer gets.
    scratch_bytes: int  # What the two functions and the layer allocate from torch.
    requires_grad: bool
    settle: Callable[[Tensors], Tensors] | None = None  # Runs once for a resident, and may overwrite its input.
    finish: Callable[[Tensors], torch.Tensor] | None = None  # Runs at every use, and leaves its input as it is.

    def arrived_in(self, memory: torch.Tensor) -> Tensors:
        """Views of a wire on the device, which may be kept from step to step."""
        tensors = self.wire.view(memory)
        return tensors if self.settle else self.ready(tensors)

    def settled(self, arrived: Tensors) -> Tensors:
        return self.ready(self.settle(arrived)) if self.settle else arrived

    def ready(self, resident: Tensors) -> Tensors:
        return resident if self.finish else [self.as_parameter(resident[0])]

    def finished(self, resident: Tensors) -> torch.Tensor:
        return self.as_parameter(self.finish(resident)) if self.finish else resident[0]

    def copied_to(self, device: torch.device) -> Tensors:
        """The wire in new memory, by a blocking copy."""
        with torch.inference_mode(False):
            memory = aligned_bytes(self.wire.nbytes, device)
            for source in self.sources:
                source.copy_to(memory)
            return self.arrived_in(memory)

    def read(self, device: torch.device) -> torch.Tensor:
        with torch.inference_mode(False):
            tensor = self.finished(self.settled(self.copied_to(device)))
            # A result patched in place would keep the operands' memory alive.
            return self.as_parameter(tensor.clone()) if self.settle and self.sources[1:] else tensor

    def as_parameter(self, tensor: torch.Tensor) -> torch.Tensor:
        """Give it the weight's `requires_grad`, by which matmul picks its path and last bits, even under no_grad."""
        if not self.requires_grad:
            return tensor
        with torch.inference_mode(False):
            return torch.nn.Parameter(tensor.clone() if tensor.is_inference() else tensor)


class Storage:
    """How a weight's bytes are kept. This one is dense: the stored tensor itself. An encoding has a subclass."""

    name = "as stored"
    sources: Sequence[Source] = ()  # Any that it has beside the stored tensor's.

    def to_serve(self, stored: torch.Tensor) -> torch.Tensor:
        """The tensor that a recipe starts from."""
        return stored

    def form(self, stored: torch.Tensor, source: Source, recipe: Recipe, device: torch.device) -> WeightForm:
        patch, sources, wire = recipe.patch, *with_operands(source, [stored], recipe)
        served, is_cast = served_layout(stored, recipe), recipe.dtype not in (None, stored.dtype)
        common = recipe.scratch_bytes, stored.requires_grad
        if patch is None or patch.widens_to is None:
            settle = (lambda wire: [recipe.patched(recipe.cast(wire[0]), wire[1:])]) if is_cast or patch else None
            return WeightForm(sources, wire, served, served, *common, settle)
        # The patched weight is the wider, so the weight and the operands stay apart in VRAM.
        resident = Layout([_shaped_like(stored, recipe.dtype), *patch.operands]) if is_cast else wire
        cast = (lambda wire: [recipe.cast(wire[0]), *wire[1:]]) if is_cast else None
        return WeightForm(
            sources, wire, resident, served, *common, cast, lambda held: recipe.patched(held[0], held[1:])
        )


DENSE = Storage()


def with_operands(source: Source, tensors: Tensors, recipe: Recipe) -> tuple[list[Source], Layout]:
    """The sources and the wire of these tensors, followed by the patch's."""
    operands = recipe.patch.operands if recipe.patch else ()
    sources = [source, Source(source.name, operands, start=source.nbytes)] if operands else [source]
    return sources, Layout([*tensors, *operands])


def served_layout(stored: torch.Tensor, recipe: Recipe) -> Layout:
    """The layout of the tensor that the layer gets. If the patch has a `layout_key`, only running it tells."""
    widens_to = recipe.patch and recipe.patch.widens_to
    is_same = not widens_to and recipe.dtype in (None, stored.dtype)
    return Layout([stored if is_same else _shaped_like(stored, widens_to or recipe.dtype)])


def _shaped_like(stored: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    if is_plain(stored):
        return torch.empty_like(stored, dtype=dtype, device="meta")
    return torch.empty(stored.shape, dtype=dtype, device="meta")
