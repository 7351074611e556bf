"""What an open panel costs a sampler: the same job in turns, with and without one."""

import math
import random
import statistics

from job_server import Setup, fresh_server
from tables import table

from testbed.listener import Listener, listening
from testbed.server import Server, Workflow
from testbed.workflows import headless_example, inputs_of

# Jobs may differ by more than a panel costs, so that cost is also measured magnified.
_CLOSED, _OPEN, _MAGNIFIED = "Closed", "Open", "Open, and asked for more updates"
_STEPS = 12


def measure(setup: Setup) -> str:
    name, vram, pixels, rounds = ("narrow-flux", "12 MB", 128, 60) if setup.small else ("flux", "6 GB", 1024, 6)
    workflow = headless_example(f"{name}.safetensors", vram=vram, pixels=pixels, steps=_STEPS)
    jobs: dict[str, list[tuple[float, int]]] = {_CLOSED: [], _OPEN: [], _MAGNIFIED: []}
    # In a fixed order, one state could keep meeting ComfyUI's periodic garbage collection.
    shuffler = random.Random(0)
    with fresh_server(setup) as server, listening(server) as page:
        _run(server, page, workflow, _OPEN)
        for state in (state for _ in range(rounds) for state in shuffler.sample([*jobs], len(jobs))):
            inputs_of(workflow, "KSampler")["seed"] += 1
            jobs[state].append(_run(server, page, workflow, state))
    rows = [[state, *_cells(timed, jobs[_CLOSED])] for state, timed in jobs.items()]
    return table(["Panel", "Updates a second", "Seconds a step", "Over closed, with its standard error"], rows)


def _cells(jobs: list[tuple[float, int]], closed: list[tuple[float, int]]) -> list[str]:
    seconds, updates = zip(*jobs, strict=True)
    logs = [math.log(ours / theirs) for ours, (theirs, _) in zip(seconds, closed, strict=True)]
    excess, error = math.expm1(statistics.mean(logs)), statistics.stdev(logs) / math.sqrt(len(logs))
    rate, step = sum(updates) / sum(seconds), statistics.median(seconds) / _STEPS
    return [f"{rate:.2f}", f"{step:.4f}", "" if jobs is closed else f"{excess:+.1%} ± {error:.1%}"]


def _run(server: Server, page: Listener, workflow: Workflow, state: str) -> tuple[float, int]:
    """The job's seconds, and the updates that were made meanwhile."""
    ended, updates = page.received["execution_success"], page.received["spillway.snapshot"]
    page.watch(state != _CLOSED)
    ended.clear()
    updates.clear()
    server.queue(workflow, page.client_id)

    def has_ended() -> bool:
        if state == _MAGNIFIED and not ended:
            updates.append(page.watch())
        return bool(ended)  # Asking the server would cost the sampler time too.

    server.wait_for(has_ended)
    # By the server's clock: between some jobs ComfyUI collects garbage, which is no state's doing.
    milliseconds = ended[-1]["timestamp"] - page.received["execution_start"][-1]["timestamp"]
    return milliseconds / 1000, len(updates)
