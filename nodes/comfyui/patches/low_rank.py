"""Plain LoRAs as sums of two thin matrices' products, and as a branch beside a layer whose weight stays encoded."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from comfy.weight_adapter import LoRAAdapter

from ....offload_core.facade import Branch

WHOLE = slice(None)


class Term(NamedTuple):
    strength: float
    outputs: slice
    inputs: slice


def low_rank_terms(patches: Sequence[Any], shape: Sequence[int]) -> list[Term] | None:
    """None unless every patch is a plain LoRA. Its operands are then each patch's up and down matrix."""
    terms = [term for patch in patches if (term := _term(patch, shape))]
    return terms if len(terms) == len(patches) else None


def low_rank_branch(terms: Sequence[Term]) -> Branch:
    return functools.partial(_add_terms, terms)


def _term(patch: Any, shape: Sequence[int]) -> Term | None:
    strength, adapter, strength_model, offset, function = patch[:5]
    if type(adapter) is not LoRAAdapter or strength_model != 1 or function is not None:
        return None
    up, down, alpha, *extras = adapter.weights
    ranges = [WHOLE, WHOLE]
    if offset is not None:
        ranges[offset[0]] = slice(offset[1], offset[1] + offset[2])
    outputs, inputs = (len(range(length)[part]) for length, part in zip(shape, ranges, strict=True))
    fits = (up.shape, down.shape) == ((outputs, len(down)), (len(down), inputs))
    if not fits or isinstance(alpha, torch.Tensor) or any(each is not None for each in extras):
        return None
    return Term(strength * (1.0 if alpha is None else alpha / len(down)), *ranges)


def _add_terms(terms: Sequence[Term], x: torch.Tensor, y: torch.Tensor, operands: Sequence[torch.Tensor]) -> None:
    for (strength, outputs, inputs), up, down in zip(terms, operands[::2], operands[1::2], strict=True):
        narrow = torch.nn.functional.linear(x if inputs is WHOLE else x[:, inputs], down.to(x.dtype))
        (y if outputs is WHOLE else y[:, outputs]).addmm_(narrow, up.to(x.dtype).t(), alpha=strength)
