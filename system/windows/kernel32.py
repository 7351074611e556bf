"""Files and memory, through the calls that Python does not offer."""

import ctypes
import os
import sys
from pathlib import Path

assert sys.platform == "win32"

import msvcrt  # noqa: E402

_ADDRESS, _HANDLE, _LENGTH, _DWORD = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint32
_INVALID_HANDLE = _HANDLE(-1).value
_GENERIC_READ, _SHARE_READ_WRITE_DELETE, _OPEN_EXISTING = 0x80000000, 0x07, 3
_NO_BUFFERING, _ERROR_HANDLE_EOF, _LONGEST_READ = 0x20000000, 38, 1 << 30
_FILE_BASIC_INFO, _CHANGE_TIME = 0, 3
_TICKS_BEFORE_1970, _NS_PER_TICK = 116444736000000000, 100
_MEM_COMMIT, _MEM_RESERVE, _MEM_DECOMMIT, _MEM_RELEASE = 0x1000, 0x2000, 0x4000, 0x8000
_PAGE_NOACCESS, _PAGE_READWRITE, _PAGE_EXECUTE_READ = 0x01, 0x04, 0x20


class _MemoryStatus(ctypes.Structure):
    """`MEMORYSTATUSEX`. What it calls the page file is the commit limit: the RAM and the page files together."""

    _fields_ = (
        ("length", _DWORD),
        ("load", _DWORD),
        ("total_physical", ctypes.c_uint64),
        ("available_physical", ctypes.c_uint64),
        ("total_page_file", ctypes.c_uint64),
        ("available_page_file", ctypes.c_uint64),
        ("virtual", ctypes.c_uint64 * 3),
    )


class _Position(ctypes.Structure):
    """`OVERLAPPED`."""

    _fields_ = (("status", _ADDRESS), ("count", _LENGTH), ("offset", ctypes.c_uint64), ("event", _HANDLE))


_library = ctypes.WinDLL("kernel32", use_last_error=True)
_library.CreateFileW.argtypes = [ctypes.c_wchar_p, _DWORD, _DWORD, _ADDRESS, _DWORD, _DWORD, _HANDLE]
_library.CreateFileW.restype = _HANDLE
_library.ReOpenFile.argtypes = [_HANDLE, _DWORD, _DWORD, _DWORD]
_library.ReOpenFile.restype = _HANDLE
_library.ReadFile.argtypes = [_HANDLE, _ADDRESS, _DWORD, _ADDRESS, _ADDRESS]
_library.CloseHandle.argtypes = [_HANDLE]
_library.GetFileInformationByHandleEx.argtypes = [_HANDLE, ctypes.c_int, _ADDRESS, _DWORD]
_library.VirtualAlloc.argtypes = [_ADDRESS, _LENGTH, _DWORD, _DWORD]
_library.VirtualAlloc.restype = _ADDRESS
_library.VirtualFree.argtypes = [_ADDRESS, _LENGTH, _DWORD]
_library.VirtualProtect.argtypes = [_ADDRESS, _LENGTH, _DWORD, _ADDRESS]
_library.VirtualUnlock.argtypes = [_ADDRESS, _LENGTH]
READ_FILE = _library.ReadFile


def open_for_reading(path: Path) -> int:
    """Returns a descriptor. Unlike Python's own, it lets others move and delete the file."""
    if "\0" in str(path):  # Windows would open whatever stands before it.
        raise ValueError("embedded null character")
    handle = _library.CreateFileW(str(path), _GENERIC_READ, _SHARE_READ_WRITE_DELETE, None, _OPEN_EXISTING, 0, None)
    if handle == _INVALID_HANDLE:
        code = ctypes.get_last_error()
        raise OSError(None, ctypes.FormatError(code).strip(), str(path), code)
    return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)


def reopened(descriptor: int, cached: bool) -> int:
    """Another descriptor of the same file. That fails for one that has been deleted."""
    flags = 0 if cached else _NO_BUFFERING
    handle = _library.ReOpenFile(msvcrt.get_osfhandle(descriptor), _GENERIC_READ, _SHARE_READ_WRITE_DELETE, flags)
    if handle == _INVALID_HANDLE:
        raise ctypes.WinError(ctypes.get_last_error())
    return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)


def read_arguments(descriptor: int, offset: int, address: int, nbytes: int) -> tuple[tuple[int, ...], _Position]:
    """For `READ_FILE`, with the structure that they point to. That then has the count of bytes read."""
    position = _Position(offset=offset)
    return (msvcrt.get_osfhandle(descriptor), address, nbytes, 0, ctypes.addressof(position)), position


def read(descriptor: int, offset: int, target: memoryview) -> int:
    handle = msvcrt.get_osfhandle(descriptor)
    start, count, position = ctypes.c_char.from_buffer(target), _DWORD(), _Position(offset=offset)
    references = ctypes.byref(start), min(target.nbytes, _LONGEST_READ), ctypes.byref(count), ctypes.byref(position)
    if not _library.ReadFile(handle, *references) and ctypes.get_last_error() != _ERROR_HANDLE_EOF:
        raise ctypes.WinError(ctypes.get_last_error())
    return count.value


def changed_ns(descriptor: int) -> int:
    """When the file last changed. A file system that keeps no such time gives zero."""
    fields, handle = (ctypes.c_int64 * 5)(), msvcrt.get_osfhandle(descriptor)
    _library.GetFileInformationByHandleEx(handle, _FILE_BASIC_INFO, fields, ctypes.sizeof(fields))
    return max(0, int(fields[_CHANGE_TIME]) - _TICKS_BEFORE_1970) * _NS_PER_TICK


def committable_bytes() -> int:
    status = _MemoryStatus(length=ctypes.sizeof(_MemoryStatus))
    if not _library.GlobalMemoryStatusEx(ctypes.byref(status)):
        raise ctypes.WinError(ctypes.get_last_error())
    return int(status.available_page_file)


def reserve(nbytes: int) -> int:
    address: int | None = _library.VirtualAlloc(None, nbytes, _MEM_RESERVE, _PAGE_NOACCESS)
    if address is None:
        raise ctypes.WinError(ctypes.get_last_error())
    return address


def commit(address: int, nbytes: int) -> bool:
    return _library.VirtualAlloc(address, nbytes, _MEM_COMMIT, _PAGE_READWRITE) is not None


def executable(code: bytes) -> int:
    """Returns the address of a copy that can be run, and is never freed."""
    address = reserve(len(code))
    if commit(address, len(code)):
        ctypes.memmove(address, code, len(code))
        if _library.VirtualProtect(address, len(code), _PAGE_EXECUTE_READ, ctypes.byref(_DWORD())):
            return address
    raise ctypes.WinError(ctypes.get_last_error())


def decommit(address: int, nbytes: int) -> None:
    _library.VirtualFree(address, nbytes, _MEM_DECOMMIT)


def release(address: int, nbytes: int) -> None:
    _library.VirtualFree(address, 0, _MEM_RELEASE)


def leave_working_set(address: int, nbytes: int) -> None:
    """Unlocking pages that are not locked hands them to the system's cache."""
    _library.VirtualUnlock(address, nbytes)
