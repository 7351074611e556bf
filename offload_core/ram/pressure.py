"""Lets models that are not running give locked RAM back when the system runs short."""

import threading
import time
import weakref
from typing import Protocol

SECONDS_BETWEEN_LOOKS = 2.0


class Holder(Protocol):
    def relieve(self) -> bool:
        """Give back what the system needs, if idle. Returns whether anything is still to be watched."""


_holders: weakref.WeakSet[Holder] = weakref.WeakSet()
_lock = threading.RLock()
_watcher: threading.Thread | None = None


def watch(holder: Holder) -> None:
    global _watcher
    with _lock:
        _holders.add(holder)
        if _watcher is None:
            _watcher = threading.Thread(target=_look_until_none_holds, name="spillway-pressure", daemon=True)
            _watcher.start()


def _look_until_none_holds() -> None:
    global _watcher
    while True:
        time.sleep(SECONDS_BETWEEN_LOOKS)
        with _lock:
            if not _look():
                _watcher = None
                return


def _look() -> bool:
    for holder in list(_holders):
        if not holder.relieve():
            _holders.discard(holder)
    return bool(_holders)
