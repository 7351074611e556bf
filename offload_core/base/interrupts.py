"""Holds Ctrl+C back while the engine's own code runs.

Python raises it between any two instructions, where it would leave a lock held or a slot of the ring half taken.
"""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, which cost ten times as much a step.
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)]
_ENGINE_FOLDER = str(Path(__file__).parents[1])
_calls_into_model: set[CodeType] = set()
_is_holding = False

pending: list[Callable[[], object]] = []


def calls_the_model(function: Function) -> Function:
    """Marks the place where the model's own code takes over. There, a signal acts at once."""
    _calls_into_model.add(function.__code__)
    return function


def deliver() -> None:
    """Call where an exception is safe."""
    while pending and threading.current_thread() is threading.main_thread():
        pending.pop(0)()


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    global _is_holding
    if _is_holding or threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: _Handler(own) for number in _SIGNALS if callable(own := _signal.getsignal(number))}
    try:
        for number, handler in handlers.items():
            _signal.signal(number, handler)
        _is_holding = True
        yield
    finally:
        try:
            for number, handler in handlers.items():
                own = handler.own
                if _signal.getsignal(number) is handler:
                    _signal.signal(number, own)
        finally:
            _is_holding = False
            deliver()


class _Handler:
    def __init__(self, own: Callable[[int, FrameType | None], object]) -> None:
        self.own = own

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _is_holding and not _is_in_model(frame):
            pending.append(lambda: self.own(number, None))
        else:
            self.own(number, frame)


def _is_in_model(frame: FrameType | None) -> bool:
    while frame is not None and not frame.f_code.co_filename.startswith(_ENGINE_FOLDER):
        frame = frame.f_back
    return frame is not None and frame.f_code in _calls_into_model
