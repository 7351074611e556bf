"""Cancel and progress for long operations, with no knowledge of who asks."""

from collections.abc import Callable
from dataclasses import dataclass

from . import interrupts


@dataclass(frozen=True)
class Scope:
    """`check` cancels by raising; `progress` is told (done, total). Both run on the thread that does the work."""

    check: Callable[[], None] | None = None
    progress: Callable[[int, int], None] | None = None

    def checkpoint(self) -> None:
        interrupts.deliver()
        if self.check is not None:
            self.check()

    def advance(self, done: int, total: int) -> None:
        self.checkpoint()
        if self.progress is not None:
            self.progress(done, total)

    def within(self, outer: "Scope") -> "Scope":
        """Combine two scopes. Either can cancel, and progress goes to the innermost that asks for it."""

        def check_both() -> None:
            outer.checkpoint()
            self.checkpoint()

        check = check_both if self.check and outer.check else self.check or outer.check
        return Scope(check, self.progress or outer.progress)


UNWATCHED = Scope()
