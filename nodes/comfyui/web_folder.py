"""The address under which ComfyUI serves the panel's scripts."""

import re
from pathlib import Path

import nodes

_PACK = Path(__file__).resolve().parents[2]


def serve_under_a_plain_name() -> None:
    """ComfyUI takes the name of the pack's folder, and then answers 404 if that has a space or a letter such as é."""
    folders = getattr(nodes, "EXTENSION_WEB_DIRS", {})
    for name in [name for name, folder in folders.items() if Path(folder).resolve() == _PACK / "web"]:
        folders[re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)] = folders.pop(name)
