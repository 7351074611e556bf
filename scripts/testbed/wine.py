"""Windows' Python, torch and ComfyUI under Wine, on x86-64 Linux. It needs only the standard library."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .paths import DEV

FOLDER = DEV / "wine"
PYTHON_FOLDER = FOLDER / "python"
PYTHON = PYTHON_FOLDER / "python.exe"
PYTHON_VERSION = "3.12"
SITE_PACKAGES = PYTHON_FOLDER / "Lib" / "site-packages"
DEBIAN_PACKAGES = ("wine", "wine64", "binutils-mingw-w64-x86-64")
_LINKER = "x86_64-w64-mingw32-ld"
TOOLS = ("wine", _LINKER)
VARIABLES = {
    "WINEPREFIX": str(FOLDER / "prefix"),
    "WINEDEBUG": "-all",
    # No installers or debugger, which open windows. Microsoft's C and C++ libraries serve in place of Wine's, with
    # which an exception in torch damages the heap.
    "WINEDLLOVERRIDES": "mscoree=;mshtml=;winedbg.exe=;ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b",
    "KMP_AFFINITY": "disabled",  # Intel's OpenMP asks about processor groups, and aborts at Wine's answer.
    "LC_ALL": "C.UTF-8",  # Wine names files in this encoding.
    "HF_HUB_DISABLE_SYMLINKS": "1",  # Wine reports that it has made a link, and makes none.
    "HF_HUB_ETAG_TIMEOUT": "300",  # Windows takes no timeout beyond 24 days, which a mirror's settings may have.
    "PYTHONDONTWRITEBYTECODE": "",
}
# Wine 8 has neither `CopyFile2`, which `shutil` uses if it is there, nor the library that Rust takes random bytes from.
_WITHOUT_COPYFILE2 = "\nvars(_winapi).pop('CopyFile2', None)\n"
_RANDOM_BYTES = "LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n"


def make_python() -> None:
    """It has no packages yet. Its folder gets its name only when it is whole."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
        folder = Path(scratch) / "python"
        where = ["--prefix", str(folder), "--platform", "win-64", "--override-channels", "--channel", "conda-forge"]
        _call("micromamba", "create", "--quiet", "--yes", *where, f"python={PYTHON_VERSION}", "vc14_runtime")
        shutil.rmtree(folder / "lib", ignore_errors=True)  # Wine would take it for `Lib`.
        (folder / "DLLs" / "_wmi.pyd").unlink()  # `platform` hangs in it.
        with (folder / "Lib" / "shutil.py").open("a", encoding="ascii") as source:
            source.write(_WITHOUT_COPYFILE2)
        exports = Path(scratch) / "exports.def"
        exports.write_text(_RANDOM_BYTES, encoding="ascii")
        _call(_LINKER, "--shared", "--entry=0", "-o", str(folder / "bcryptprimitives.dll"), str(exports))
        _call("wine", "winecfg", "-v", "win10")
        folder.rename(PYTHON_FOLDER)


def run_python(*arguments: str | Path, cwd: Path) -> int:
    """Returns its status. Wine's Python cannot start on a file or a terminal of Linux's, so its streams are pipes."""
    variables = os.environ | VARIABLES | {"WINEPATH": str(PYTHON_FOLDER / "Library" / "bin")}
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["wine", PYTHON, *arguments], cwd=cwd, env=variables, bufsize=0, **streams) as process:  # type: ignore[call-overload]
        process.stdin.close()
        while printed := process.stdout.read(4096):
            sys.stdout.buffer.write(printed)
            sys.stdout.buffer.flush()
    return int(process.returncode)


def _call(*command: str) -> None:
    result = subprocess.run(command, env=os.environ | VARIABLES, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr[-3000:]}")
