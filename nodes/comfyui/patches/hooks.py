"""Hook LoRAs, which stock adds to a weight that is merged and rounded already."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from ....offload_core.facade import Patch, Recipe
from .lora import Arithmetic, PatchList
from .low_rank import low_rank_terms

# The weight in float32, a product, and that product scaled.
_FLOAT32_TEMPORARIES = 3


def every_hook_patch(patcher: Any) -> dict[str, list[Any]]:
    """As if all of a run's hooks were on at once."""
    joined: dict[str, list[Any]] = {}
    for patches in patcher.hook_patches.values():
        for key, own in patches.items():
            joined.setdefault(key, []).extend(own)
    return joined


def with_hooks(key: str, stored: torch.Tensor, recipe: Recipe, hook_patches: Sequence[Any]) -> Recipe:
    """`recipe` is that of a plain tensor, and leaves it in its own type."""
    terms = low_rank_terms(hook_patches, stored.shape) if stored.dim() == 2 else None
    hooks, first = PatchList(key, hook_patches, Arithmetic.float32(key), terms), recipe.patch
    own_operands = [*(first.operands if first else ())]

    def apply(weight: torch.Tensor, operands: Sequence[torch.Tensor]) -> torch.Tensor:
        unpatched = weight.clone() if hooks.reads_unpatched else None
        merged = first.apply(weight, operands[: len(own_operands)]) if first else weight
        return hooks.apply(merged, operands[len(own_operands) :], unpatched)

    patch = dataclasses.replace(first or Patch(apply), apply=apply, operands=[*own_operands, *hooks.operands])
    temporaries = _FLOAT32_TEMPORARIES + 2 * hooks.reads_unpatched
    scratch_bytes = recipe.scratch_bytes + temporaries * stored.numel() * torch.float32.itemsize
    return dataclasses.replace(recipe, patch=patch, scratch_bytes=scratch_bytes)
