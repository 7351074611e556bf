"""What an open panel costs a sampler: the same job in turns, with and without one."""

import statistics
from pathlib import Path

import psutil
from job_cases import fresh_server
from tables import table

from testbed.listener import Listener, listening
from testbed.server import Server, Workflow
from testbed.workflows import headless_example, inputs_of

_ROUNDS, _STEPS = 3, 20


def measure(folder: Path, small: bool) -> str:
    name, vram, pixels = ("narrow-flux", "12 MB", 128) if small else ("flux", "6 GB", 1024)
    workflow = headless_example(f"{name}.safetensors", vram=vram, pixels=pixels, steps=_STEPS)
    timed: dict[bool, list[tuple[float, float]]] = {False: [], True: []}
    with fresh_server(folder) as server, listening(server) as page:
        server.run(workflow)
        for seed, watching in enumerate([False, True, True, False] * _ROUNDS, start=1):
            inputs_of(workflow, "KSampler")["seed"] = seed
            timed[watching].append(_run(server, page, workflow, watching))
        updates = len(page.received["spillway.snapshot"])
    rows = [
        [
            "open" if watching else "closed",
            str(updates * watching),
            f"{statistics.median(seconds for seconds, _ in jobs) / _STEPS:.4f}",
            f"{sum(busy for _, busy in jobs) / sum(seconds for seconds, _ in jobs):.2%}",
        ]
        for watching, jobs in timed.items()
    ]
    return table(["Panel", "Updates", "Seconds a step", "The server's thread is busy"], rows)


def _run(server: Server, page: Listener, workflow: Workflow, watching: bool) -> tuple[float, float]:
    """The job's seconds, and those of the thread that makes updates: the most that they can keep the GIL."""
    process, ended = psutil.Process(server.process.pid), page.received["execution_success"]
    busy, count = _main_thread_seconds(process), len(ended)
    page.watch(watching)
    server.queue(workflow, page.client_id)
    server.wait_for(lambda: len(ended) > count)  # Asking the server would keep that thread busy.
    # By the server's clock: between some jobs ComfyUI collects garbage, which is neither contender's doing.
    milliseconds = ended[-1]["timestamp"] - page.received["execution_start"][-1]["timestamp"]
    return milliseconds / 1000, _main_thread_seconds(process) - busy


def _main_thread_seconds(process: psutil.Process) -> float:
    main = process.threads()[0]
    return main.user_time + main.system_time
