"""`python -m spillway batch` in a child process, on a ComfyUI that does not have the pack."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .paths import comfyui_path, copy_pack
from .server import Workflow


class Bench:
    """A folder with the package, and ComfyUI's inputs, models and custom nodes."""

    def __init__(self, base: Path) -> None:
        self.base = base
        copy_pack(base / "packages" / "spillway")
        for pack in ("probe_nodes", "stand_in_nodes"):
            shutil.copytree(Path(__file__).parent / pack, base / "custom_nodes" / pack)
        (base / "input").mkdir()
        paths = [str(base / "packages"), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.environment = {"PYTHONPATH": os.pathsep.join(paths), "SPILLWAY_CACHE_DIR": str(base / "cache")}

    def start(
        self,
        workflow: Workflow,
        rows: Path,
        out: Path,
        *options: str,
        flags: Sequence[str] = (),
        environment: Mapping[str, str] = {},
    ) -> "subprocess.Popen[bytes]":
        """What it prints goes to `out` with the suffix `.log`."""
        saved = out.with_suffix(".workflow.json")
        saved.write_text(json.dumps(workflow), encoding="utf-8")
        command = [sys.executable, "-m", "spillway", "batch", str(saved), "--rows", str(rows), "--out", str(out)]
        command += ["--comfyui", str(comfyui_path()), *options]
        command += ["--", "--base-directory", str(self.base), "--disable-api-nodes", *flags]
        variables = {**os.environ, **self.environment, **environment}
        with out.with_suffix(".log").open("wb") as log:
            return subprocess.Popen(command, cwd=self.base, env=variables, stdout=log, stderr=subprocess.STDOUT)

    def sightings(self) -> list[dict[str, Any]]:
        return _json_lines(self.base / "probe.jsonl")

    def forget_sightings(self) -> None:
        (self.base / "probe.jsonl").unlink(missing_ok=True)


def printed(out: Path) -> str:
    return out.with_suffix(".log").read_text(encoding="utf-8", errors="replace")


def manifest(out: Path) -> list[dict[str, Any]]:
    return _json_lines(out / "manifest.jsonl")


def _json_lines(path: Path) -> list[dict[str, Any]]:
    """The last line may still be being written."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []
