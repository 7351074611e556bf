"""Pages of this process's memory: reserving addresses, backing them with RAM and giving them back."""

import ctypes
import mmap
import sys

__all__ = [
    "commit",
    "committable_bytes",
    "decommit",
    "executable",
    "is_in_ram",
    "leave_working_set",
    "release",
    "reserve",
]

if sys.platform == "win32":
    from .windows.kernel32 import commit, committable_bytes, decommit, executable, leave_working_set, release, reserve

    def is_in_ram(address: int) -> bool:
        """Windows does not tell of its file cache."""
        return False

else:
    _ADDRESS, _LENGTH = ctypes.c_void_p, ctypes.c_size_t
    _PROT_NONE, _MAP_FIXED, _MAP_FAILED = 0, 0x10, _ADDRESS(-1).value
    _ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.argtypes = [_ADDRESS, _LENGTH, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
    _libc.mmap.restype = _ADDRESS
    _libc.mprotect.argtypes = [_ADDRESS, _LENGTH, ctypes.c_int]
    _libc.munmap.argtypes = [_ADDRESS, _LENGTH]

    def reserve(nbytes: int) -> int:
        address: int = _libc.mmap(None, nbytes, _PROT_NONE, _ANONYMOUS, -1, 0)
        if address == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), "mmap failed")
        return address

    def commit(address: int, nbytes: int) -> bool:
        return not _libc.mprotect(address, nbytes, mmap.PROT_READ | mmap.PROT_WRITE)

    def decommit(address: int, nbytes: int) -> None:
        # Mapping afresh over the range drops its pages and its access in one call.
        _libc.mmap(address, nbytes, _PROT_NONE, _ANONYMOUS | _MAP_FIXED, -1, 0)

    def release(address: int, nbytes: int) -> None:
        _libc.munmap(address, nbytes)

    def executable(code: bytes) -> int:
        """Returns the address of a copy that can be run, and is never freed."""
        address = reserve(len(code))
        if commit(address, len(code)):
            ctypes.memmove(address, code, len(code))
            if not _libc.mprotect(address, len(code), mmap.PROT_READ | mmap.PROT_EXEC):
                return address
        raise OSError("the system does not let this process run code of its own")

    def is_in_ram(address: int) -> bool:
        """Whether a mapped file's page is in the file cache."""
        state = ctypes.c_ubyte()
        return not _libc.mincore(_ADDRESS(address - address % mmap.PAGESIZE), _LENGTH(1), ctypes.byref(state)) and bool(
            state.value & 1
        )

    def committable_bytes() -> int:
        """How much more private or locked memory the system would promise. Only Windows keeps such a count."""
        return sys.maxsize

    def leave_working_set(address: int, nbytes: int) -> None:
        """Stop counting a file's mapped pages as in use. Only Windows counts them so."""
