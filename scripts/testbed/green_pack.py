"""Puts a ComfyUI in another process on the stand-in for users' cards, and asks whether that has worked."""

import shutil
from pathlib import Path

from .green_context import StandInError

_PACK = Path("custom_nodes", "green_worker")


def install(base_directory: Path) -> None:
    pack, sources = base_directory / _PACK, Path(__file__).parent
    pack.mkdir(parents=True)
    shutil.copy(sources / "green_context.py", pack)
    shutil.copy(sources / "green_worker.py", pack / "__init__.py")


def take_proof(base_directory: Path, log: str) -> str:
    """What the worker measured before its first job. It is removed, so that the next ComfyUI must give its own."""
    proof = base_directory / _PACK / "proof"
    if not proof.exists():
        raise StandInError(f"ComfyUI's worker is not on the stand-in. The end of its log:\n{log[-3000:]}")
    text = proof.read_text(encoding="utf-8")
    proof.unlink()
    return text
