"""Keeps the process alive when a mapped file is cut short or its disk goes away.

Touching such a page raises SIGBUS, in whatever code touched it. For a guarded map, a handler puts zeros in the file's
place and notes the fault, so that the map's owner can refuse the result. Windows lets nobody shorten a mapped file.
"""

import ctypes
import functools
import logging
import mmap
import platform
import signal
import sys
import threading
import weakref

from ...system.native_calls import address_of
from ...system.pages import executable
from .bus_error_handler import Constants, Range, machine_code

logger = logging.getLogger(__name__)

_lock = threading.Lock()
_ranges = Range()  # The head of the list. It stands for no map.
_unused: list[Range] = []  # A handler may be walking the list at any time, so ranges are reused and never removed.


class Guard:
    """Guards a read-only map for as long as that lives."""

    def __init__(self, file_map: mmap.mmap, address: int) -> None:
        with _lock:
            _install_handler()
            self._range = _unused.pop() if _unused else _new_range()
        self._range.has_faulted, self._range.start = False, address
        self._range.nbytes = len(file_map)
        # Finalizers run before the unmapping, and so before anything else can get these addresses.
        weakref.finalize(file_map, _give_back, self._range).atexit = False

    @property
    def has_faulted(self) -> bool:
        return bool(self._range.has_faulted)


def _new_range() -> Range:
    new = Range(next=_ranges.next)
    _ranges.next = ctypes.addressof(new)
    return new


def _give_back(used: Range) -> None:
    used.nbytes = 0
    _unused.append(used)


if sys.platform == "win32":

    def _install_handler() -> None:
        return

else:
    _IS_MAC = sys.platform == "darwin"
    _SA_SIGINFO, _SA_ONSTACK, _SI_ADDR_OFFSET = (0x40, 0x01, 24) if _IS_MAC else (0x04, 0x08000000, 16)
    _MAP_FIXED = 0x10
    _libc = ctypes.CDLL(None, use_errno=True)
    _handlers: set[int] = set()

    class _Action(ctypes.Structure):
        """`struct sigaction`."""

        _fields_ = (
            ("handler", ctypes.c_uint64),
            ("mask", ctypes.c_uint8 * (4 if _IS_MAC else 128)),
            ("flags", ctypes.c_int),
            ("restorer", ctypes.c_uint64),
        )

    def _install_handler() -> None:
        """Go before whatever handler is there now: `faulthandler` may have been enabled since the last map."""
        current = _Action()
        _libc.sigaction(signal.SIGBUS, None, ctypes.byref(current))
        if current.handler in _handlers:
            return
        try:
            action = _Action(handler=_new_handler(current.handler), flags=_SA_SIGINFO | _SA_ONSTACK)
        except OSError as error:
            _warn_once(str(error))
        else:
            _libc.sigaction(signal.SIGBUS, ctypes.byref(action), None)

    def _new_handler(earlier: int) -> int:
        """Each has its own `earlier`. With a shared one, a fault could be passed round in a circle."""
        code = machine_code(platform.machine())
        if not code or sys.platform not in ("linux", "darwin"):
            raise OSError(f"there is no handler for {sys.platform} on {platform.machine()}")
        functions = {name: address_of(_libc[name.rstrip("_")]) for name in ("mmap", "signal", "raise_")}
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        constants = Constants(ctypes.addressof(_ranges), _SI_ADDR_OFFSET, flags, earlier=earlier, **functions)
        entry = executable(bytes(constants) + code) + ctypes.sizeof(constants)
        # A fault may come while Python shuts down, so the list is never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((_ranges, _unused)))
        _handlers.add(entry)
        return entry

    @functools.cache
    def _warn_once(cause: str) -> None:
        logger.warning("Spillway: cutting a loaded model's file short can end this process, since %s.", cause)
