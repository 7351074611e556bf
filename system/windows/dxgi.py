"""The budgets that Windows gives this process for a card's memory, from DXGI.

Past the budget for VRAM, allocations go on succeeding, and Windows pages memory out to RAM. So only DXGI tells.
"""

import ctypes
import sys
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

_LOCAL, _NON_LOCAL = 0, 1  # Values of DXGI_MEMORY_SEGMENT_GROUP.
_FACTORY_4 = uuid.UUID("1bc6ea02-ef36-464f-bf0c-21ca39e5168a")
_ADAPTER_3 = uuid.UUID("645967a4-1392-4310-a798-8053ce3e93fd")
# Places in the tables of methods of those two interfaces.
_RELEASE, _QUERY_VIDEO_MEMORY_INFO, _ENUM_ADAPTER_BY_LUID = 2, 14, 26


class Segment(NamedTuple):
    """Both are this process's alone. The budget shrinks when other programs need the card."""

    budget: int
    usage: int


class Adapter:
    """One card. It is kept for as long as the process lives."""

    def __init__(self, interface: ctypes.c_void_p, node: int) -> None:
        self._query = _method(interface, _QUERY_VIDEO_MEMORY_INFO, ctypes.c_uint32, ctypes.c_int, ctypes.c_void_p)
        self._node = node

    def vram(self) -> Segment | None:
        return self._segment(_LOCAL)

    def shared_ram(self) -> Segment | None:
        """The RAM that the card can reach, which all page-locked memory counts against."""
        return self._segment(_NON_LOCAL)

    def _segment(self, group: int) -> Segment | None:
        """None means no answer, as for the shared RAM of a card that has no memory of its own."""
        info = (ctypes.c_uint64 * 4)()  # DXGI_QUERY_VIDEO_MEMORY_INFO starts with the budget and the usage.
        has_failed = self._query(self._node, group, info) < 0
        return None if has_failed or not info[0] else Segment(info[0], info[1])


def adapter_of_cuda_device(index: int) -> Adapter | None:
    """None means that Windows does not manage this card, as in NVIDIA's TCC mode, or that this is not Windows."""
    if sys.platform != "win32":
        return None
    cuda = ctypes.WinDLL("nvcuda")
    device, luid, nodes = ctypes.c_int(), ctypes.c_uint64(), ctypes.c_uint32()
    if cuda.cuInit(0) or cuda.cuDeviceGet(ctypes.byref(device), index):
        return None
    if cuda.cuDeviceGetLuid(ctypes.byref(luid), ctypes.byref(nodes), device):
        return None
    return find_adapter(ctypes.WinDLL("dxgi").CreateDXGIFactory1, luid.value, nodes.value)


def find_adapter(create_factory: Callable[..., int], luid: int, node_mask: int) -> Adapter | None:
    """`luid` is Windows' name for the card. Of linked cards, the mask has the bit of this one."""
    factory, adapter = ctypes.c_void_p(), ctypes.c_void_p()
    if create_factory(_FACTORY_4.bytes_le, ctypes.byref(factory)) < 0:
        return None
    find = _method(factory, _ENUM_ADAPTER_BY_LUID, ctypes.c_uint64, ctypes.c_char_p, ctypes.c_void_p)
    has_failed = find(luid, _ADAPTER_3.bytes_le, ctypes.byref(adapter)) < 0
    _method(factory, _RELEASE)()
    return None if has_failed else Adapter(adapter, max(0, node_mask.bit_length() - 1))


def _method(interface: ctypes.c_void_p, place: int, *argument_types: Any) -> Callable[..., int]:
    """A COM object starts with the address of its table of methods, each of which takes the object first."""
    table = ctypes.cast(interface, ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p)))[0]
    function = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, *argument_types)(table[place])
    return lambda *arguments: int(function(interface, *arguments))
