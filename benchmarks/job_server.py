"""A fresh ComfyUI server on the benchmark's models."""

import contextlib
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from spillway.offload_core.base.cache_folder import CACHE_VARIABLE
from testbed import green_pack, step_cache
from testbed.server import Server

_MODEL_FOLDERS = ("diffusion_models", "text_encoders", "vae", "checkpoints", "loras")
_TELLING_LINES = re.compile(r".*(?:Spillway|Prompt executed|DynamicVRAM).*")


class Setup(NamedTuple):
    """What every server of one run has in common."""

    folder: Path
    small: bool
    stand_in: bool
    flags: tuple[str, ...]


@contextlib.contextmanager
def fresh_server(setup: Setup, *flags: str) -> Iterator[Server]:
    os.environ[CACHE_VARIABLE] = str(setup.folder / "cache")
    with tempfile.TemporaryDirectory(dir=setup.folder, ignore_cleanup_errors=True) as scratch:
        base = Path(scratch)
        paths = base / "model_paths.yaml"
        paths.write_text(json.dumps({"benchmark": dict.fromkeys(_MODEL_FOLDERS, str(setup.folder))}), encoding="utf-8")
        (base / "custom_nodes").mkdir()
        shutil.copy(step_cache.__file__, base / "custom_nodes")
        with started(base, setup.stand_in, "--extra-model-paths-config", str(paths), *setup.flags, *flags) as server:
            yield server


@contextlib.contextmanager
def started(base: Path, stand_in: bool, *flags: str) -> Iterator[Server]:
    if stand_in:
        green_pack.install(base)
    with Server(base, flags) as server:
        if stand_in:
            server.run_empty_job()
            print(f"The server is on {green_pack.take_proof(base, server.log())}.", file=sys.stderr, flush=True)
        yield server


def print_telling_lines(server: Server) -> None:
    print(*_TELLING_LINES.findall(server.log()), sep="\n", file=sys.stderr, flush=True)
