"""Keeps `torch.compile` out of the engine's own code, without importing the compiler where nobody uses it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_frame_callback = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: None)


def compiler_is_watching() -> bool:
    """It also watches the frames that it has given up on, and would compile each function that they call."""
    return torch.compiler.is_dynamo_compiling() or bool(_frame_callback())


@torch._compile._disable_dynamo
def call_uncompiled(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """This ends the graph that is being traced."""
    return function(*args, **kwargs)


def never_compiled(function: Function) -> Function:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return call_uncompiled(function, *args, **kwargs) if compiler_is_watching() else function(*args, **kwargs)

    return cast(Function, call)
