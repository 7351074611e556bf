"""Compiles the CUDA sources with the NVRTC that torch ships, and keeps the results on disk."""

import contextlib
import ctypes
import functools
import hashlib
import os
import sys
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from ...system.files import patiently

_SOURCES = Path(__file__).parents[1]
_DIGEST_BYTES = hashlib.sha256().digest_size


class CompileError(RuntimeError):
    """NVRTC is missing, does not know the card, or refused a source."""


def cubin_for(source: str, constants: Mapping[str, int | str], capability: int, cache: Path) -> bytes:
    """`capability` is 86 for sm_86. A cached file starts with its own digest, so a damaged one is compiled again."""
    texts = {
        path.name: path.read_bytes() for path in [*_SOURCES.glob(f"*/{source}"), *sorted(_SOURCES.glob("*/*.cuh"))]
    }
    options = [f"--gpu-architecture=sm_{'90a' if capability == 90 else capability}", "--std=c++17"]  # With wgmma.
    options += [f"-D{name}={value if isinstance(value, str) else int(value)}" for name, value in constants.items()]
    path = cache / f"{hashlib.sha256(repr((texts, options, torch.version.cuda)).encode()).hexdigest()[:32]}.cubin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    cubin = _compile(source, texts, options)
    with contextlib.suppress(OSError):  # Without a cache, the next process only compiles again.
        _store(path, hashlib.sha256(cubin).digest() + cubin)
    return cubin


def version() -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


def _store(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        partial.write_bytes(content)
        patiently(os.replace, partial, path)
    finally:
        partial.unlink(missing_ok=True)


@functools.cache
def _library() -> ctypes.CDLL:
    # cuda-bindings would look for the NVRTC of its own CUDA version, which need not be torch's.
    major = (torch.version.cuda or "").partition(".")[0]
    try:
        library = ctypes.CDLL(f"nvrtc64_{major}0_0.dll" if sys.platform == "win32" else f"libnvrtc.so.{major}")
    except OSError as error:
        raise CompileError(f"this torch has no NVRTC ({error})") from None
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


def _compile(source: str, texts: Mapping[str, bytes], options: Sequence[str]) -> bytes:
    nvrtc, program = _library(), ctypes.c_void_p()
    names, contents = _strings([name.encode() for name in texts]), _strings(list(texts.values()))
    status = nvrtc.nvrtcCreateProgram(ctypes.byref(program), texts[source], b"main.cu", len(texts), contents, names)
    try:
        status = status or nvrtc.nvrtcCompileProgram(program, len(options), _strings([*map(str.encode, options)]))
        if status:
            log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace").strip()
            raise CompileError(f"{source} did not compile: {log or nvrtc.nvrtcGetErrorString(status).decode()}")
        return _output(program, "CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _strings(values: Sequence[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(values))(*values)


def _output(program: ctypes.c_void_p, kind: str) -> bytes:
    size = ctypes.c_size_t()
    _library()[f"nvrtcGet{kind}Size"](program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _library()[f"nvrtcGet{kind}"](program, buffer)
    return buffer.raw
