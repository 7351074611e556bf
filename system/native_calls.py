"""Threads that make lists of calls to C functions without the GIL.

A Python thread must take the GIL after every such call, and at thousands of calls a second that slows the thread that
drives the GPU. Users have no C compiler, so here is this loop as machine code, assembled by GNU as:

    void run(Record *record) {
        do record->result = record->function(record->arguments[0], ..., record->arguments[4]);
        while ((record = record->next));
    }

Where that cannot run, Python makes the same calls.
"""

import contextlib
import ctypes
import functools
import platform
import struct
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .pages import executable
from .threads import BackgroundThread

_SYSTEM_V = """
    53         |       push rbx
    4889fb     |       mov rbx, rdi
    488b7b08   | next: mov rdi, [rbx + 8]
    488b7310   |       mov rsi, [rbx + 16]
    488b5318   |       mov rdx, [rbx + 24]
    488b4b20   |       mov rcx, [rbx + 32]
    4c8b4328   |       mov r8, [rbx + 40]
    ff13       |       call [rbx]
    48894330   |       mov [rbx + 48], rax
    488b5b38   |       mov rbx, [rbx + 56]
    4885db     |       test rbx, rbx
    75dd       |       jnz next
    5b         |       pop rbx
    c3         |       ret
"""
_WINDOWS = """
    53         |       push rbx
    4883ec30   |       sub rsp, 48
    4889cb     |       mov rbx, rcx
    488b4b08   | next: mov rcx, [rbx + 8]
    488b5310   |       mov rdx, [rbx + 16]
    4c8b4318   |       mov r8, [rbx + 24]
    4c8b4b20   |       mov r9, [rbx + 32]
    488b4328   |       mov rax, [rbx + 40]
    4889442420 |       mov [rsp + 32], rax
    ff13       |       call [rbx]
    48894330   |       mov [rbx + 48], rax
    488b5b38   |       mov rbx, [rbx + 56]
    4885db     |       test rbx, rbx
    75d8       |       jnz next
    4883c430   |       add rsp, 48
    5b         |       pop rbx
    c3         |       ret
"""
_WORDS, _ARGUMENTS, _RESULT, _NEXT = 8, 5, 6, 7
_RECORD = struct.Struct(f"{_WORDS}Q")
_Record = ctypes.c_uint64 * _WORDS
_Function = ctypes.CFUNCTYPE(ctypes.c_uint64, *[ctypes.c_uint64] * _ARGUMENTS)


class Call(NamedTuple):
    """Of a C function with up to five integers or addresses."""

    function: int
    arguments: tuple[int, ...]
    keeping: object = None  # What owns the memory that it uses.


def address_of(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def assembled(listing: str) -> bytes:
    return bytes.fromhex("".join(line.partition("|")[0] for line in listing.splitlines()))


# Python's own locks, which are the same on every system and need no GIL.
_ACQUIRE, _RELEASE = (address_of(ctypes.pythonapi[f"PyThread_{verb}_lock"]) for verb in ("acquire", "release"))
_allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_release = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(_RELEASE)
_try_to_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(_ACQUIRE)
_acquire = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(_ACQUIRE)


class Gate:
    """It is opened once, and any thread may wait for that: by calling it, or by making its `calls`."""

    def __init__(self) -> None:
        self._lock, self._is_open, self._free = _allocate(), False, _free
        _try_to_acquire(self._lock, 0)

    @property
    def opening(self) -> Call:
        return Call(_RELEASE, (self._lock,), self)

    @property
    def calls(self) -> Sequence[Call]:
        return () if self._is_open else (Call(_ACQUIRE, (self._lock, 1), self), self.opening)

    def open(self) -> None:
        _release(self._lock)

    def is_open(self) -> bool:
        if not self._is_open and _try_to_acquire(self._lock, 0):
            self._is_open = True
            _release(self._lock)
        return self._is_open

    def __call__(self) -> None:
        if not self._is_open:
            try:
                _acquire(self._lock, 1)
            finally:  # Ctrl+C arrives only once that has returned.
                _release(self._lock)
            self._is_open = True

    def __del__(self) -> None:
        self._free(self._lock)


class PythonCall:
    """Lets a Python function stand among the calls. It takes the GIL, and keeps its error here."""

    def __init__(self, function: Callable[[], object]) -> None:
        self.function = function
        self.error: BaseException | None = None

    @property
    def call(self) -> Call:
        return Call(_CALL_PYTHON, (id(self),), self)


@ctypes.CFUNCTYPE(None, ctypes.py_object)  # type: ignore[untyped-decorator]
def _call_python(python_call: PythonCall) -> None:
    try:
        python_call.function()
    except BaseException as error:
        python_call.error = error


_CALL_PYTHON = address_of(_call_python)


class CallList:
    """Calls that a thread has been given. Its last record waits for the next list, and leads to it."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.finished, self._next_is_there = Gate(), Gate()
        self._calls = [*calls, self.finished.opening, self._next_is_there.calls[0]]
        self._words = (ctypes.c_uint64 * (_WORDS * len(self._calls)))()
        self.address = ctypes.addressof(self._words)
        for index, (function, arguments, _) in enumerate(self._calls):
            offset, unused = index * _RECORD.size, (0,) * (_ARGUMENTS + 1 - len(arguments))
            _RECORD.pack_into(self._words, offset, function, *arguments, *unused, self.address + offset + _RECORD.size)

    def result(self, index: int) -> int:
        """Only as many of its bits count as the function's type has."""
        return int(self._words[index * _WORDS + _RESULT])

    def lead_to(self, address: int) -> None:
        self._words[-1] = address
        self._next_is_there.open()


class CallThread:
    """Makes its lists in order. Only one thread at a time may give it more."""

    def __init__(self, name: str) -> None:
        self._lists = deque([CallList([])])  # The thread owns them, since it may outlive everything else.
        self._is_closed = False
        self._lock = threading.RLock()  # The program's end and finalizers close it, at any moment.
        BackgroundThread(name, functools.partial(_run, self._lists[0].address, self._lists), self.close).start()

    def submit(self, calls: Sequence[Call]) -> CallList:
        """Once it is closed, as when the program ends, the caller makes them."""
        lists, given = self._lists, CallList(calls)
        with self._lock:
            if not self._is_closed:
                while len(lists) > 1 and lists[1].finished.is_open():  # Only then has the thread left the one before.
                    lists.popleft()
                lists.append(given)
                lists[-2].lead_to(given.address)
                return given
        given.lead_to(0)
        _run(given.address, given)
        return given

    def close(self) -> None:
        """It ends once it has made all its calls."""
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                self._lists[-1].lead_to(0)


def _run(address: int, lists: object) -> None:
    (native_loop() or _loop_in_python)(address)


@functools.cache
def native_loop() -> Callable[[int], None] | None:
    if platform.machine().lower() in ("x86_64", "amd64") and sys.maxsize > 1 << 32:
        with contextlib.suppress(OSError):  # A policy may forbid it.
            code = assembled(_WINDOWS if sys.platform == "win32" else _SYSTEM_V)
            return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(executable(code))
    return None


def _loop_in_python(address: int) -> None:
    while address:
        record = _Record.from_address(address)
        record[_RESULT] = _Function(record[0])(*record[1 : 1 + _ARGUMENTS])
        address = record[_NEXT]
