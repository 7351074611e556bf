"""Counts the device memory that Spillway has mapped itself, which torch's allocator and its watchers do not see."""

import weakref
from collections.abc import Callable


class PagedBytes:
    """Any thread or finalizer may change it, so each change is one dict operation, and watchers may take no lock."""

    def __init__(self) -> None:
        self.watchers: set[Callable[[], None]] = set()
        self._by_owner: dict[int, int] = {}

    @property
    def nbytes(self) -> int:
        return sum(self._by_owner.copy().values())

    def account_for(self, owner: object) -> Callable[[int], None]:
        """Returns the call that says how much the owner has mapped. That counts for as long as the owner lives."""
        key = id(owner)
        weakref.finalize(owner, self._note, key, 0).atexit = False
        return lambda nbytes: self._note(key, nbytes)

    def _note(self, key: int, nbytes: int) -> None:
        if nbytes:
            self._by_owner[key] = nbytes
        else:
            self._by_owner.pop(key, None)
        for watcher in self.watchers.copy():
            watcher()
