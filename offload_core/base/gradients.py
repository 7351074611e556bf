"""Keeps one `.grad` for a weight, whichever of its placeholders and device copies the backward pass reaches."""

import functools
from typing import Any, Protocol

import torch

_OWN_GRAD: Any = torch._C.TensorBase.grad
_OWNER = "_gradient_owner"


class HasGradient(Protocol):
    grad: torch.Tensor | None


def _get(tensor: torch.Tensor) -> torch.Tensor | None:
    owner = tensor.__dict__.get(_OWNER)
    return _OWN_GRAD.__get__(tensor) if owner is None else owner.grad  # type: ignore[no-any-return]


def _set(tensor: torch.Tensor, grad: torch.Tensor | None) -> None:
    if (owner := tensor.__dict__.get(_OWNER)) is None:
        _OWN_GRAD.__set__(tensor, grad)
    else:
        owner.grad = grad


shared_grad: Any = property(_get, _set)


def share_gradient(leaf: torch.Tensor, owner: HasGradient) -> torch.Tensor:
    """Make the leaf accumulate into `owner.grad`. Call again whenever it may have begun to require a gradient."""
    leaf.__dict__[_OWNER] = owner
    if leaf.requires_grad and not leaf._post_accumulate_grad_hooks:
        leaf.register_post_accumulate_grad_hook(functools.partial(_pass_on, owner))
    return leaf


def _pass_on(owner: HasGradient, leaf: torch.Tensor) -> None:
    grad = _OWN_GRAD.__get__(leaf)
    _OWN_GRAD.__set__(leaf, None)
    owner.grad = grad if owner.grad is None else owner.grad.to(grad.device) + grad
