"""Cancel and progress for long operations, with no knowledge of who asks."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Scope:
    """`check` cancels by raising; `progress` is told (done, total). Both run on the caller's thread."""

    check: Callable[[], None] | None = None
    progress: Callable[[int, int], None] | None = None

    def checkpoint(self) -> None:
        if self.check is not None:
            self.check()

    def advance(self, done: int, total: int) -> None:
        self.checkpoint()
        if self.progress is not None:
            self.progress(done, total)


UNWATCHED = Scope()
