"""Gives one thread at a time the use of a model, and keeps other models from its memory meanwhile."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

from ..base import interrupts
from ..base.scope import UNWATCHED, Scope

# A thread that has waited this long, twice, while another's step got no further may be what that step waits for.
_STALLED_SECONDS = 1.0


class Turn:
    """A reentrant lock on one model, which a thread holds for a step or a change of settings."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.step_thread: int | None = None
        self.set_busy: Callable[[bool], None] = lambda _: None
        self.progress: Callable[[], object] = lambda: None  # Differs once the step has got further.
        self._depth = 0
        self._scopes: list[Scope] = []

    @property
    def is_own_step(self) -> bool:
        """Whether the caller is inside the model's forward."""
        return self.step_thread == threading.get_ident()

    @property
    def scope(self) -> Scope:
        """The combined scopes of all the runs and calls under way."""
        return functools.reduce(lambda outer, inner: inner.within(outer), [*self._scopes], UNWATCHED)

    @contextlib.contextmanager
    def watched_by(self, scope: Scope) -> Iterator[None]:
        self._scopes.append(scope)
        try:
            yield
        finally:
            self._scopes.remove(scope)

    @contextlib.contextmanager
    def kept_busy(self) -> Iterator[None]:
        """Other models leave this one's memory alone, between its steps too. Any thread may still take the turn."""
        with self.awaited():
            self._depth += 1
        try:
            yield
        finally:
            with self.awaited():
                self._depth -= 1

    def awaited(self) -> contextlib.AbstractContextManager[bool]:
        """Waits for as long as another thread has it."""
        return self._holding(lambda: self._acquire(gives_up=False))

    def unless_stalled(self) -> contextlib.AbstractContextManager[bool]:
        """Gives False if another thread's step may be waiting for this one, which must then run beside it."""
        return self._holding(lambda: self._acquire(gives_up=True))

    def if_free(self) -> contextlib.AbstractContextManager[bool]:
        return self._holding(lambda: self.step_thread is None and self.lock.acquire(blocking=False))

    @contextlib.contextmanager
    def _holding(self, acquire: Callable[[], bool]) -> Iterator[bool]:
        with interrupts.held_back():
            if not acquire():
                yield False
                return
            self._depth += 1
            try:
                self.set_busy(True)
                yield True
            finally:
                self._depth -= 1
                self.set_busy(self._depth > 0)
                self.lock.release()

    def _acquire(self, gives_up: bool) -> bool:
        seen = object()
        while not self.lock.acquire(timeout=_STALLED_SECONDS):
            interrupts.deliver()
            before, seen = seen, self.progress()
            if gives_up and self.step_thread is not None and seen == before:
                return False
        return True
