"""Lets all blocks of one class share a compiled graph.

torch guards a layer's own `forward` by its identity, unless that is a method. Ours are objects, so that they can be
copied and taken apart as the layer's would be. Once something has been compiled in a step, steps show them as methods.
"""

import contextlib
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator

from ..base.overrides import Override

_steps = threading.local()
_has_compiled = False


@contextlib.contextmanager
def shown_as_methods(forwards: Callable[[], Iterable[Override]]) -> Iterator[None]:
    """For the length of a step."""
    shown: list[tuple[dict[str, object], Override, object]] = []

    def show() -> None:
        for forward in forwards():
            if (attributes := vars(forward.module)).get("forward") is forward:
                attributes["forward"] = method = types.MethodType(type(forward).__call__, forward)
                shown.append((attributes, forward, method))

    _listen_to_the_compiler()
    outer, _steps.show = getattr(_steps, "show", None), show
    try:
        if _has_compiled:
            show()
        yield
    finally:
        _steps.show = outer
        for attributes, forward, method in shown:
            if attributes.get("forward") is method:
                attributes["forward"] = forward


def _listen_to_the_compiler() -> None:
    """Only once it is imported, which takes seconds. Resetting it forgets its listeners."""
    handler = getattr(sys.modules.get("torch._dynamo.callback"), "callback_handler", None)
    if handler is not None and _before_compiling not in handler.start_callbacks:
        handler.register_start_callback(_before_compiling)


def _before_compiling(*_: object) -> None:
    global _has_compiled
    if (show := getattr(_steps, "show", None)) is not None:
        _has_compiled = True
        show()
