"""Fingerprints of the models and pictures that a row read, so that a rerun knows when one has changed."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from ..system.files import open_shared

# Up to 64 MB is read. All of a large model would take longer than many batches, and dates change with every copy.
_PIECES, _PIECE_BYTES = 256, 256 << 10


def fingerprints(paths: Iterable[Path]) -> dict[str, str]:
    return {str(path): found for path in paths if (found := fingerprint(path))}


def fingerprint(path: Path) -> str | None:
    """Of its size and of evenly spread pieces, which cover all of a small file. None if it cannot be read."""
    try:
        with open_shared(path) as file:
            size = file.seek(0, os.SEEK_END)
            digest = hashlib.sha256(str(size).encode())
            for start in range(0, size, max(_PIECE_BYTES, -(-size // _PIECES))):
                file.seek(start)
                digest.update(file.read(_PIECE_BYTES))
    except OSError:
        return None
    return digest.hexdigest()[:32]
