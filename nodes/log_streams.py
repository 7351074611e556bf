"""Lets the log hold any model's name."""

import io
import sys


def escape_what_cannot_be_written() -> None:
    """On Windows a redirected log is in the local code page. A name outside that would end ComfyUI's worker."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.errors == "strict":
            stream.reconfigure(errors="backslashreplace")
