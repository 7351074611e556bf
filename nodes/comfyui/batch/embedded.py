"""ComfyUI in this process: its own start-up, queue and worker, with no port open."""

import asyncio
import contextlib
import gc
import importlib.util
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_PACK = Path(__file__).resolve().parents[3]
_HAS_ACCELERATOR = "import torch; raise SystemExit(not torch.accelerator.is_available())"
_OUR_HANDLER = "SpillwayPromptHandler"  # By name, since ComfyUI imports its own copy of the pack.
_CLIENT = "spillway-batch"
_SECONDS_BETWEEN_LOOKS = 1.0


class JobFailedError(Exception):
    """`refused` has the nodes whose inputs ComfyUI did not accept, and is None for a job that began to run."""

    def __init__(self, message: str, refused: set[str] | None = None) -> None:
        super().__init__(message)
        self.refused = refused


class WorkerLostError(Exception):
    """ComfyUI's worker has ended, as it does once the GPU is in a state of error."""


class Embedded:
    """One to a process, made before anything imports torch. Nodes save into `output`, a folder of its own."""

    def __init__(self, folder: Path, flags: Sequence[str], only_core_nodes: bool = False) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="spillway-batch-", ignore_cleanup_errors=True)
        self.output = Path(self._scratch.name) / "output"
        self.output.mkdir()
        # Start-up empties the temporary folder and locks the database, which a running ComfyUI may be using.
        apart = ["--temp-directory", self._scratch.name, "--database-url", "sqlite:///:memory:"]
        quiet = [] if any(flag.startswith("--verbose") for flag in flags) else ["--verbose", "WARNING"]
        # The scan of assets would walk every model and output, for a database that nobody reads.
        switched_off = ["assets", *(["all_custom_nodes", "api_nodes", "partner_nodes"] if only_core_nodes else [])]
        _run_main(folder, [*flags, *_device_flags(flags), *quiet, *apart], switched_off)

        import comfy.utils
        import folder_paths
        import nodes
        import server

        self._server = server.PromptServer.instance
        self._worker = next(thread for thread in threading.enumerate() if "prompt_worker" in thread.name)
        if "SpillwayLoadWithOffload" not in nodes.NODE_CLASS_MAPPINGS:
            self._server.loop.run_until_complete(nodes.load_custom_node(str(_PACK)))
        folder_paths.set_output_directory(str(self.output))
        Path(folder_paths.get_temp_directory()).mkdir(exist_ok=True)
        comfy.utils.set_progress_bar_enabled(False)
        gc.freeze()  # The worker collects every ten seconds, and would search all that was imported.

    def run(self, prompt: Mapping[str, Any], as_saved: Mapping[str, Any]) -> float:
        """Returns the seconds that it ran for. Saved files carry `as_saved` as their workflow."""
        import comfy.model_management

        try:
            return float(self._server.loop.run_until_complete(self._run(prompt, as_saved)))
        except KeyboardInterrupt:
            # Python aborts if it ends while that thread is inside torch.
            while self._server.prompt_queue.get_tasks_remaining() and self._worker.is_alive():
                comfy.model_management.interrupt_current_processing()
                time.sleep(0.05)
            raise

    async def _run(self, prompt: Mapping[str, Any], as_saved: Mapping[str, Any]) -> float:
        import execution

        job, queue = str(uuid.uuid4()), self._server.prompt_queue
        self._server.node_replace_manager.apply_replacements(prompt)
        # Other packs' handlers expect a page, and some would change a row's seed or text.
        for handler in self._server.on_prompt_handlers:
            if type(handler).__name__ == _OUR_HANDLER:
                prompt = handler({"prompt": prompt, "prompt_id": job})["prompt"]
        is_valid, error, outputs, node_errors = await execution.validate_prompt(job, prompt, None)
        # With one good output ComfyUI would go on without the others.
        if node_errors or not is_valid:
            causes = [
                f"Node {key} ({node['class_type']}): {cause['message']}: {cause['details']}"
                for key, node in node_errors.items()
                for cause in node["errors"]
            ]
            raise JobFailedError("; ".join(causes) or f"{error['message']} {error['details']}", set(node_errors))
        queue.put((0, job, prompt, {"client_id": _CLIENT, "extra_pnginfo": {"prompt": as_saved}}, outputs, {}))
        await self._end_of(job)
        (_, first), *_, (event, last) = queue.get_history(job)[job]["status"]["messages"]
        queue.delete_history_item(job)
        if event != "execution_success":
            cause = last.get("exception_message", "Interrupted.").strip()
            raise JobFailedError(f"Node {last['node_id']} ({last['node_type']}): {cause}")
        return float(last["timestamp"] - first["timestamp"]) / 1000

    async def _end_of(self, job: str) -> None:
        while self._worker.is_alive():
            with contextlib.suppress(asyncio.TimeoutError):
                event, message, _ = await asyncio.wait_for(self._server.messages.get(), _SECONDS_BETWEEN_LOOKS)
                if event == "executing" and message["node"] is None and message.get("prompt_id") == job:
                    return
        raise WorkerLostError("ComfyUI's worker has ended, with the error above.")


def _device_flags(flags: Sequence[str]) -> list[str]:
    """Another process asks, since ComfyUI chooses torch's allocator before importing it."""
    if any(flag.startswith(("--cpu", "--directml")) and flag != "--cpu-vae" for flag in flags):
        return []
    return ["--cpu"] if subprocess.run([sys.executable, "-c", _HAS_ACCELERATOR], capture_output=True).returncode else []


def _switch_off(features: Sequence[str]) -> None:
    """Flags come and go between versions, and one that is unknown ends the start-up. An unknown setting is ignored."""
    import comfy.options

    comfy.options.enable_args_parsing()
    from comfy.cli_args import args

    vars(args).update({f"disable_{each}": True for each in features})


def _run_main(folder: Path, flags: Sequence[str], switched_off: Sequence[str]) -> None:
    """As `__main__`, since an import would skip the choice of device and allocator. It exits just before it listens."""
    spec = importlib.util.spec_from_file_location("__main__", folder / "main.py")
    assert spec is not None and spec.loader is not None
    sys.path.insert(0, str(folder))
    own_arguments, sys.argv = sys.argv, [str(folder / "main.py"), *flags, "--quick-test-for-ci"]
    try:
        _switch_off(switched_off)
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
    except SystemExit as ending:
        if ending.code or "server" not in sys.modules:
            raise RuntimeError("it ended with the message above") from None
    finally:
        sys.argv = own_arguments
