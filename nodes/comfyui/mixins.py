"""Keeps what another pack has done to a patcher, CLIP or VAE object, when ours takes its place."""

import functools
import types
from typing import Any


def with_mixin(ours: Any, theirs: Any) -> Any:
    """A class with our methods over another pack's."""
    if issubclass(ours, theirs):
        return ours
    return theirs if issubclass(theirs, ours) else _combined(ours, theirs)


@functools.cache
def _combined(ours: Any, theirs: Any) -> type:
    return type(theirs.__name__, (ours, theirs), {})


def carry_over(original: Any, copy: Any) -> None:
    """The attributes that the copy lacks. A method that was set on the original acts on the copy."""
    for name, value in vars(original).items():
        is_own_method = isinstance(value, types.MethodType) and value.__self__ is original
        vars(copy).setdefault(name, types.MethodType(value.__func__, copy) if is_own_method else value)


def recast(original: Any, ours: type, patcher: Any) -> Any:
    """A CLIP or VAE like the original, with our methods and this patcher."""
    copy: Any = object.__new__(with_mixin(ours, type(original)))
    copy.patcher = patcher
    carry_over(original, copy)
    return copy
