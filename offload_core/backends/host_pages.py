"""Reserved host addresses whose pages are committed and returned, as a GPU's are."""

import ctypes
import mmap
import sys
import weakref

import torch

_ADDRESS, _LENGTH = ctypes.c_void_p, ctypes.c_size_t

if sys.platform == "win32":
    _MEM_COMMIT, _MEM_RESERVE, _MEM_DECOMMIT, _MEM_RELEASE = 0x1000, 0x2000, 0x4000, 0x8000
    _PAGE_NOACCESS, _PAGE_READWRITE = 0x01, 0x04
    _kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel32.VirtualAlloc.argtypes = [_ADDRESS, _LENGTH, ctypes.c_uint32, ctypes.c_uint32]
    _kernel32.VirtualAlloc.restype = _ADDRESS
    _kernel32.VirtualFree.argtypes = [_ADDRESS, _LENGTH, ctypes.c_uint32]

    def _reserve(nbytes: int) -> int:
        address: int | None = _kernel32.VirtualAlloc(None, nbytes, _MEM_RESERVE, _PAGE_NOACCESS)
        if address is None:
            raise ctypes.WinError(ctypes.get_last_error())
        return address

    def _commit(address: int, nbytes: int) -> bool:
        return _kernel32.VirtualAlloc(address, nbytes, _MEM_COMMIT, _PAGE_READWRITE) is not None

    def _decommit(address: int, nbytes: int) -> None:
        _kernel32.VirtualFree(address, nbytes, _MEM_DECOMMIT)

    def _release(address: int, nbytes: int) -> None:
        _kernel32.VirtualFree(address, 0, _MEM_RELEASE)

else:
    _PROT_NONE, _MAP_FIXED, _MAP_FAILED = 0, 0x10, _ADDRESS(-1).value
    _ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.argtypes = [_ADDRESS, _LENGTH, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
    _libc.mmap.restype = _ADDRESS
    _libc.mprotect.argtypes = [_ADDRESS, _LENGTH, ctypes.c_int]
    _libc.munmap.argtypes = [_ADDRESS, _LENGTH]

    def _reserve(nbytes: int) -> int:
        address: int = _libc.mmap(None, nbytes, _PROT_NONE, _ANONYMOUS, -1, 0)
        if address == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), "mmap failed")
        return address

    def _commit(address: int, nbytes: int) -> bool:
        return not _libc.mprotect(address, nbytes, mmap.PROT_READ | mmap.PROT_WRITE)

    def _decommit(address: int, nbytes: int) -> None:
        # Mapping afresh over the range drops its pages and its access in one call.
        _libc.mmap(address, nbytes, _PROT_NONE, _ANONYMOUS | _MAP_FIXED, -1, 0)

    def _release(address: int, nbytes: int) -> None:
        _libc.munmap(address, nbytes)


class HostReservation:
    def __init__(self, nbytes: int) -> None:
        self._address = _reserve(nbytes)
        weakref.finalize(self, _release, self._address, nbytes).atexit = False

    def map(self, offset: int, nbytes: int) -> None:
        if not _commit(self._address + offset, nbytes):
            raise torch.OutOfMemoryError("The system is out of memory for weights.")

    def unmap(self, offset: int, nbytes: int) -> None:
        _decommit(self._address + offset, nbytes)

    def view(self, offset: int, nbytes: int) -> torch.Tensor:
        window = (ctypes.c_uint8 * nbytes).from_address(self._address + offset)
        window.__dict__["reservation"] = self
        return torch.frombuffer(window, dtype=torch.uint8)
