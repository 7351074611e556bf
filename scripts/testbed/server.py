"""ComfyUI's real server in a child process on loopback, with the pack installed as users install it."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy
import PIL.Image
import safetensors.torch
import torch

from .in_process import device_flags
from .paths import comfyui_path, copy_pack

Workflow = dict[str, dict[str, Any]]
Answer = TypeVar("Answer")

_ODD_NAME = "ComfyUI-Spillway 0.1 é"  # The pack's folder may have any name.
_LONGEST_JOB_SECONDS = 3600
_LONGEST_WAIT_SECONDS = 540  # Under pytest's limit, so that a hang is reported with the server's log.
_EMPTY_JOB: Workflow = {
    "latent": {"class_type": "EmptyLatentImage", "inputs": {"width": 16, "height": 16, "batch_size": 1}},
    "save": {"class_type": "SaveLatent", "inputs": {"samples": ["latent", 0], "filename_prefix": "empty"}},
}
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class JobError(RuntimeError):
    """ComfyUI refused a workflow, or the workflow failed or was cancelled."""


class Server:
    def __init__(self, base_directory: Path, flags: Sequence[str] = (), pack: str = _ODD_NAME) -> None:
        self.base_directory = base_directory
        self.log_path = base_directory / "server.log"
        copy_pack(base_directory / "custom_nodes" / pack)
        shutil.copytree(Path(__file__).parent / "stand_in_nodes", base_directory / "custom_nodes" / "stand_in_nodes")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        command = [sys.executable, "main.py", "--listen", "127.0.0.1", "--port", str(port), "--disable-api-nodes"]
        command += ["--base-directory", str(base_directory), "--database-url", "sqlite:///:memory:"]
        command += [*device_flags(), *flags]
        variables = os.environ | {"PYTHONIOENCODING": "utf-8"}  # Windows would write the log in its local code page.
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                command, cwd=comfyui_path(), env=variables, stdout=log, stderr=subprocess.STDOUT
            )

    def __enter__(self) -> "Server":
        try:
            self.wait_for(self._answers)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.process.kill()
        self.process.wait()

    def log(self) -> str:
        return self.log_path.read_text(encoding="utf-8", errors="replace")

    def request(self, route: str, body: Any = None) -> Any:
        return json.loads(self.read(route, body) or "null")

    def read(self, route: str, body: Any = None) -> bytes:
        """GET the route, or POST the body to it."""
        data = None if body is None else json.dumps(body).encode()
        with _opener.open(self.url + route, data, timeout=60) as response:
            return bytes(response.read())

    def models(self) -> list[dict[str, Any]]:
        return list(self.request("/spillway/status")["models"])

    def use_for_all_models(self, is_on: bool) -> None:
        self.request("/spillway/settings/change", {"name": "all_models", "value": is_on})

    def queue(self, workflow: Workflow, client_id: str | None = None) -> str:
        try:
            return str(self.request("/prompt", {"prompt": workflow, "client_id": client_id})["prompt_id"])
        except urllib.error.HTTPError as error:
            raise JobError(error.read().decode()) from None

    def finished(self, job: str) -> dict[str, Any]:
        """Wait for the job, and return its nodes' outputs."""
        record = self.wait_for(lambda: self.request(f"/history/{job}").get(job), _LONGEST_JOB_SECONDS)
        if record["status"]["status_str"] != "success":
            kind, details = record["status"]["messages"][-1]
            raise JobError(details.get("exception_message", kind))
        return dict(record["outputs"])

    def result(self, job: str) -> torch.Tensor:
        """Wait for the job, and return the latent or the picture that it saved."""
        ((kind, (saved,)),) = next(iter(self.finished(job).values())).items()
        path = self.base_directory / "output" / saved["subfolder"] / saved["filename"]
        if kind == "images":
            with PIL.Image.open(path) as picture:
                return torch.from_numpy(numpy.array(picture))
        return safetensors.torch.load(path.read_bytes())["latent_tensor"]

    def run(self, workflow: Workflow) -> torch.Tensor:
        return self.result(self.queue(workflow))

    def run_empty_job(self) -> None:
        self.finished(self.queue(_EMPTY_JOB))

    def forget_models(self) -> None:
        self.request("/free", {"unload_models": True, "free_memory": True})
        # ComfyUI sleeps through a /free that comes while it tidies up after a job, until the next job ends.
        # Asking again instead could leave a request behind, to free the next job's model.
        self.run_empty_job()
        self.wait_for(lambda: not self.models())

    def wait_for(self, probe: Callable[[], Answer | None], seconds: float = _LONGEST_WAIT_SECONDS) -> Answer:
        deadline = time.monotonic() + seconds
        while not (answer := probe()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"ComfyUI stopped or hangs. The end of its log:\n{self.log()[-3000:]}")
            time.sleep(0.05)
        return answer

    def _answers(self) -> bool:
        try:
            return bool(self.request("/queue"))
        except OSError:
            return False
