"""Threads that do not keep a program from ending, and are stopped and awaited when it does.

At exit Python kills a daemon thread when that next takes the GIL. Inside torch, if only to free a tensor, this aborts
the process.
"""

import atexit
import threading
import time
from collections.abc import Callable

# A thread that takes longer is stuck, as on a share that has gone, and must not keep the program from ending.
SECONDS_TO_STOP = 10.0

_started: set["BackgroundThread"] = set()
_program_ends = threading.Event()


class BackgroundThread(threading.Thread):
    """`stop` is called on another thread. It makes `work` return soon, and does not wait for that."""

    def __init__(self, name: str, work: Callable[[], object], stop: Callable[[], object]) -> None:
        super().__init__(target=work, name=name, daemon=True)
        self.stop = stop

    def start(self) -> None:
        """Once the program is ending it is only stopped, since nothing would await it."""
        if _program_ends.is_set():
            self.stop()
            return
        super().start()
        _started.difference_update([thread for thread in _started.copy() if not thread.is_alive()])
        _started.add(self)

    def run(self) -> None:
        try:
            super().run()
        finally:
            self.stop = lambda: None  # It may own much memory.


@atexit.register
def _stop_all() -> None:
    _program_ends.set()
    running = [thread for thread in _started.copy() if thread.is_alive()]
    for thread in running:
        thread.stop()
    deadline = time.monotonic() + SECONDS_TO_STOP
    for thread in running:
        thread.join(deadline - time.monotonic())
