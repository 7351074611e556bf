"""Lets models that are not running give locked RAM back when the system, or a model of higher priority, runs short."""

import logging
import threading
import weakref
from collections.abc import Callable
from typing import Protocol

from ...system.threads import BackgroundThread
from ..base.priority import Priority

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_LOOKS = 2.0


class Holder(Protocol):
    priority: Priority

    def give_up(self) -> None:
        """Unlock everything, if idle."""

    def relieve(self) -> bool:
        """Give back what the system needs, if idle. Returns whether anything is still to be watched."""


_holders: weakref.WeakSet[Holder] = weakref.WeakSet()
_lock = threading.RLock()
_watcher: BackgroundThread | None = None
_program_ends = threading.Event()


def watch(holder: Holder) -> None:
    global _watcher
    with _lock:
        _holders.add(holder)
        if _watcher is None:
            _watcher = BackgroundThread("spillway-pressure", _look_until_none_holds, _program_ends.set)
            _watcher.start()


def look(sparing: Holder | None = None) -> bool:
    """Ask the idle holders to give back what the system needs. Returns whether any is still to be watched."""
    with _lock:
        for holder in [holder for holder in _holders if holder is not sparing]:
            try:
                if not holder.relieve():
                    _holders.discard(holder)
            except Exception:
                logger.exception("Spillway: an idle model could not give back its RAM.")
                _holders.discard(holder)
        return bool(_holders)


def displace(taker: Holder, lacking_bytes: Callable[[], int]) -> None:
    """Take locked RAM from models of lower priority. Equals keep theirs, or every switch would lock it again."""
    with _lock:
        for holder in sorted(_holders, key=lambda each: each.priority):
            if holder.priority < taker.priority and lacking_bytes() > 0:
                holder.give_up()


def take_from_idle(sparing: Holder) -> None:
    with _lock:
        for holder in [holder for holder in _holders if holder is not sparing]:
            holder.give_up()


def _look_until_none_holds() -> None:
    global _watcher
    while not _program_ends.wait(SECONDS_BETWEEN_LOOKS):
        with _lock:
            if not look():
                _watcher = None
                return
