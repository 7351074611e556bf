"""Stand-ins for what Wine does not have: a card that Windows manages, and a virus scanner."""

import ctypes
import errno
import os
import uuid

from spillway.offload_core.backends import backend_for
from spillway.offload_core.base.sizes import GIB
from spillway.system.windows.dxgi import find_adapter

# As in dxgi1_4.h.
FACTORY_4, ADAPTER_3 = "1bc6ea02-ef36-464f-bf0c-21ca39e5168a", "645967a4-1392-4310-a798-8053ce3e93fd"
NOT_FOUND, NO_INTERFACE = -0x7785FFFE, -0x7FFFBFFE
LUID = 0x1_0000_A2F4
_POINTER = ctypes.c_void_p


class ComObject:
    """`methods` has, for a place in the table, a function and the types of its arguments."""

    def __init__(self, methods):
        self._table, self._functions = (_POINTER * 28)(), []
        for place, (function, *types) in methods.items():
            kind = ctypes.CFUNCTYPE(ctypes.c_int32, _POINTER, *types)
            self._functions.append(kind(lambda _, *arguments, function=function: function(*arguments)))
            self._table[place] = ctypes.cast(self._functions[-1], _POINTER)
        self._body = _POINTER(ctypes.addressof(self._table))

    def hand_out(self, asked, own, result):
        if uuid.UUID(bytes_le=ctypes.string_at(asked, 16)) != uuid.UUID(own):
            return NO_INTERFACE
        ctypes.cast(result, ctypes.POINTER(_POINTER))[0] = ctypes.addressof(self._body)
        return 0


class Dxgi:
    """One card. `answer` gives the budget and the usage of a node's segment group, or None to fail."""

    def __init__(self, answer):
        self.releases, self._answer = 0, answer
        self._adapter = ComObject({14: (self._query, ctypes.c_uint32, ctypes.c_int, ctypes.POINTER(ctypes.c_uint64))})
        self._factory = ComObject({2: (self._release,), 26: (self._find, ctypes.c_uint64, _POINTER, _POINTER)})

    def create_factory(self, interface, result):
        return self._factory.hand_out(interface, FACTORY_4, result)

    def _find(self, luid, interface, result):
        return self._adapter.hand_out(interface, ADAPTER_3, result) if luid == LUID else NOT_FOUND

    def _query(self, node, group, info):
        if (answer := self._answer(node, group)) is None:
            return NOT_FOUND
        info[0], info[1] = answer
        return 0

    def _release(self):
        self.releases += 1
        return 0


class WindowsCard:
    """Puts the CPU backend under budgets. As on Windows, the driver's free count ignores them, and nothing fails."""

    def __init__(self, monkeypatch, device, driver):
        self.vram_budget, self.shared_budget, self.other_vram, self.other_shared = 8 * GIB, 8 * GIB, 0, 0
        self.paged_out = 0
        self._backend, self._driver, self._dxgi = backend_for(device), driver, Dxgi(self._answer)
        monkeypatch.setattr(self._backend, "adapter", find_adapter(self._dxgi.create_factory, LUID, 1))

    @property
    def vram_usage(self):
        return self._backend.paged.nbytes + self.other_vram

    def _answer(self, node, group):
        if group == 0:
            return self.vram_budget, self.vram_usage - self.paged_out
        return self.shared_budget, self._driver.bytes_locked() + self.other_shared


def scanner_holds_new_files(monkeypatch, times=2):
    """Each path's rename is refused so many times. Returns a list that gets every refused path."""
    refused, replace = [], os.replace

    def held(source, target):
        if refused.count(source) < times:
            refused.append(source)
            error = PermissionError(errno.EACCES, "The file is being used by another process", str(source))
            error.winerror = 32
            raise error
        replace(source, target)

    monkeypatch.setattr(os, "replace", held)
    return refused
