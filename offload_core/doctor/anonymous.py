"""Takes paths and the user's names out of text that will be posted in public."""

import contextlib
import getpass
import re
import socket
from collections.abc import Mapping
from pathlib import Path

# A path may hold spaces, so all goes from its start to the closing quote, or else to the end of the line.
_START = r"(?:[A-Za-z]:[\\/]|\\\\|~?/(?=\S))"
_PATH = re.compile(rf"""(?P<quote>['"]){_START}.*?(?P=quote)(?!\w)|(?<![\w>]){_START}.*""")


def without_names(text: str, known: Mapping[Path, str]) -> str:
    """`known` has words for some paths, which keeps the rest of their line."""
    for path, words in known.items():
        if path.name:
            text = text.replace(str(path), f"<{words}>")
    text = _PATH.sub("<path>", text)
    for name in sorted(filter(None, _names()), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "<name>", text, flags=re.IGNORECASE)
    return text


def _names() -> set[str]:
    names = {socket.gethostname()}
    for find in (getpass.getuser, lambda: Path.home().name):
        with contextlib.suppress(KeyError, OSError, RuntimeError, ImportError):  # A container's user may have neither.
            names.add(find())
    return names
