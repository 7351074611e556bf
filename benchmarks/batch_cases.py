"""The cases of the benchmark of batches. Every row reads a picture and saves one, and each case returns its table."""

import contextlib
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import PIL.Image
import psutil
from job_server import started
from tables import table

from spillway.batch.workflow import Workflow as BatchWorkflow
from spillway.offload_core.base.sizes import MIB
from testbed import green_pack
from testbed.batches import Bench, manifest, printed
from testbed.jobs import node
from testbed.process_ram import private_ram
from testbed.server import Server, Workflow

_ROW_SECONDS = 1.0
_WARM_UP_ROWS = 4
_PICTURES = 4  # In turn, so that no row has the picture of the row before.
_FULL_SIDE, _CPU_MODEL_SIDE, _RAM_SIDE = 1024, 32, 512
_FIRST_TRIAL_STEPS, _TRIALS = 8, 4
_QUEUE = "ComfyUI's own queue"
_Row = dict[str, Any]


class _Timing(NamedTuple):
    finished: list[float]
    executing: list[float]

    @property
    def row_seconds(self) -> float:
        timed = sorted(self.finished)[_WARM_UP_ROWS - 1 :]
        return (timed[-1] - timed[0]) / (len(timed) - 1)

    @property
    def workflow_seconds(self) -> float:
        return statistics.mean(self.executing[_WARM_UP_ROWS:])


class Cases:
    def __init__(self, base: Path, with_ray: bool, stand_in: bool) -> None:
        self._bench = Bench(base)
        self._stand_in = stand_in
        if stand_in:
            green_pack.install(base)
        self._modes: dict[str, list[str]] = {"In process": []} | ({"On Ray": ["--ray"]} if with_ray else {})

    def waiting(self, count: int) -> str:
        """The workflow's own time is known exactly, so all else counts against the contender."""
        workflow, rows = _waiting_workflow(_ROW_SECONDS), self._rows(count + _WARM_UP_ROWS, _FULL_SIDE, "work.note")
        with self._server() as server:
            timings = {_QUEUE: _queued(server, workflow, rows)}
        timings |= {mode: self._batched(workflow, rows, options) for mode, options in self._modes.items()}
        lines = (
            [name, f"{each.row_seconds:.3f}", f"{each.row_seconds / _ROW_SECONDS - 1:.1%}"]
            for name, each in timings.items()
        )
        return table(["A wait of one second", "Seconds a row", "Overhead"], lines)

    def sampling(self, count: int, small: bool) -> str:
        side = _CPU_MODEL_SIDE if small else _FULL_SIDE
        rows = self._rows(count + _WARM_UP_ROWS, side, "work.seed")
        with self._server() as server:
            steps = _steps_for_a_second(server, rows[: _WARM_UP_ROWS + 2])
            workflow = _sampling_workflow(steps)
            timings = {_QUEUE: _queued(server, workflow, rows)}
        timings |= {mode: self._batched(workflow, rows, options) for mode, options in self._modes.items()}
        seconds = {name: (each.row_seconds, each.workflow_seconds) for name, each in timings.items()}
        lines = ([name, f"{row:.3f}", f"{own:.3f}", f"{row / own - 1:.1%}"] for name, (row, own) in seconds.items())
        return table([f"{steps} steps at {side}²", "Seconds a row", "In its workflow", "Overhead"], lines)

    def driver_ram(self, counts: Sequence[int]) -> str:
        """With no wait, rows come as fast as they can, and would pile up if anything let them."""
        lines = (
            [mode, *(f"{self._peak_ram(count, options) / MIB:,.0f} MiB" for count in counts)]
            for mode, options in self._modes.items()
        )
        return table(["The driver's peak private RAM", *(f"{count:,} rows" for count in counts)], lines)

    def _rows(self, count: int, side: int, varied: str) -> list[_Row]:
        for index in range(_PICTURES):
            _picture(side, index).save(self._bench.base / "input" / f"{side}-{index}.png")
        return [{"load.image": f"{side}-{index % _PICTURES}.png", varied: index} for index in range(count)]

    @contextlib.contextmanager
    def _server(self) -> Iterator[Server]:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            base = Path(scratch)
            for folder in ("custom_nodes/probe_nodes", "input", "models"):
                if (self._bench.base / folder).exists():
                    shutil.copytree(self._bench.base / folder, base / folder)
            with started(base, self._stand_in) as server:
                yield server

    @contextlib.contextmanager
    def _running(
        self, workflow: Workflow, rows: Sequence[_Row], options: Sequence[str]
    ) -> Iterator[tuple["subprocess.Popen[bytes]", Path]]:
        out = self._bench.base / "out"
        shutil.rmtree(out, ignore_errors=True)
        lines = [[*rows[0]], *([*row.values()] for row in rows)]
        out.with_suffix(".csv").write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
        with self._bench.start(workflow, out.with_suffix(".csv"), out, *options) as process:
            yield process, out
        if process.returncode or len(manifest(out)) != len(rows):
            raise RuntimeError(f"The batch failed:\n{printed(out)[-3000:]}")
        if self._stand_in:
            green_pack.take_proof(self._bench.base, printed(out))

    def _batched(self, workflow: Workflow, rows: Sequence[_Row], options: Sequence[str]) -> _Timing:
        with self._running(workflow, rows, options) as (_, out):
            pass
        entries = manifest(out)
        return _Timing([entry["finished"] for entry in entries], [entry["seconds"] for entry in entries])

    def _peak_ram(self, count: int, options: Sequence[str]) -> int:
        peak, workflow = 0, _waiting_workflow(0.0)
        # A new picture from every row, for ComfyUI's cache to hold on to.
        workflow["invert"] = node("ImageInvert", image=["work", 0])
        workflow["save"]["inputs"]["images"] = ["invert", 0]
        with self._running(workflow, self._rows(count, _RAM_SIDE, "work.note"), options) as (process, _):
            while process.poll() is None:
                with contextlib.suppress(psutil.NoSuchProcess):
                    peak = max(peak, private_ram(process.pid))
                time.sleep(0.05)
        return peak


def _picture(side: int, seed: int) -> PIL.Image.Image:
    """Smooth, with some grain, so that it compresses about as a photograph does."""
    random = numpy.random.default_rng(seed)
    smooth = PIL.Image.fromarray(random.integers(240, size=(16, 16, 3), dtype=numpy.uint8)).resize((side, side))
    grain = random.integers(8, size=(side, side, 3), dtype=numpy.uint8)
    return PIL.Image.fromarray(numpy.array(smooth).clip(0, 247) + grain)


def _waiting_workflow(seconds: float) -> Workflow:
    return {
        "load": node("LoadImage", image=""),
        "work": node("Probe", images=["load", 0], note="", seconds=seconds),
        "save": node("SaveImage", images=["work", 0], filename_prefix="row"),
    }


def _sampling_workflow(steps: int) -> Workflow:
    wires = {"model": ["model", 0], "positive": ["text", 0], "negative": ["text", 0], "latent_image": ["encode", 0]}
    euler = {"cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 0.8}
    return {
        "model": node("SpillwayLoadWithOffload", model_name="flux.safetensors", weights="as stored"),
        "vae": node("VAELoader", vae_name="vae.safetensors"),
        "load": node("LoadImage", image=""),
        "encode": node("VAEEncode", pixels=["load", 0], vae=["vae", 0]),
        "text": node("RandomConditioning", model=["model", 0], seed=0, tokens=64),
        "work": node("KSampler", **wires, **euler, seed=0, steps=steps),
        "decode": node("VAEDecode", samples=["work", 0], vae=["vae", 0]),
        "save": node("SaveImage", images=["decode", 0], filename_prefix="row"),
    }


def _steps_for_a_second(server: Server, rows: Sequence[_Row]) -> int:
    steps = _FIRST_TRIAL_STEPS
    for _ in range(_TRIALS):
        seconds = _queued(server, _sampling_workflow(steps), rows).workflow_seconds
        steps = max(1, round(steps * _ROW_SECONDS / seconds))
    return steps


def _queued(server: Server, workflow: Workflow, rows: Sequence[_Row]) -> _Timing:
    template = BatchWorkflow(workflow)
    jobs = [server.queue(template.with_values(row)) for row in rows]
    timing = _Timing([], [])
    for job_id in jobs:
        server.finished(job_id)
        (_, first), *_, (_, last) = server.request(f"/history/{job_id}")[job_id]["status"]["messages"]
        timing.finished.append(last["timestamp"] / 1000)
        timing.executing.append((last["timestamp"] - first["timestamp"]) / 1000)
    return timing
