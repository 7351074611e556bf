"""Lets reader threads have the GIL promptly while a step is staged."""

import contextlib
import sys
import threading
from collections.abc import Iterator

# A reader needs the GIL for microseconds, several times a chunk. Python's own 5 ms is about the time of a whole read.
# Windows waits in whole milliseconds, so less would make the waiters spin.
SWITCH_SECONDS = 0.001 if sys.platform == "win32" else 0.0001

_lock = threading.Lock()
_earlier_intervals: list[float] = []  # One for each step under way, on any device.


@contextlib.contextmanager
def shared_promptly() -> Iterator[None]:
    with _lock:
        _earlier_intervals.append(sys.getswitchinterval())
        sys.setswitchinterval(min(SWITCH_SECONDS, _earlier_intervals[-1]))
    try:
        yield
    finally:
        with _lock:
            sys.setswitchinterval(_earlier_intervals.pop())
