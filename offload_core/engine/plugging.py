"""Puts a lent weight into its layer for one call, and keeps other threads that call the layer away from it."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch


class Socket:
    """A layer's `weight`. Neither side waits for the other's forward: while both are inside, it is the placeholder."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        self._parameters = parameters
        self._lock = threading.RLock()
        self._visitors = 0
        self._unplug: Callable[[], None] | None = None

    @contextlib.contextmanager
    def holding(self, lent: torch.Tensor, keep_writes: Callable[[], None]) -> Iterator[None]:
        """For the thread that runs the step. `keep_writes` is called whenever `lent` leaves the layer."""
        placeholder = self._parameters["weight"]

        def unplug() -> None:
            if self._parameters.get("weight") is lent:
                self._parameters["weight"] = placeholder
            keep_writes()

        with self._lock:
            if not self._visitors:
                self._parameters["weight"], self._unplug = lent, unplug
        try:
            yield
        finally:
            with self._lock:
                self._unplug = None
                unplug()

    @contextlib.contextmanager
    def visited(self) -> Iterator[None]:
        """For any other thread."""
        with self._lock:
            if self._unplug is not None:
                self._unplug()
            self._visitors += 1
        try:
            yield
        finally:
            with self._lock:
                self._visitors -= 1
