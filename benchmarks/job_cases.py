"""The cases of the benchmark of whole jobs. Each contender gets a fresh server, and each case returns its table."""

import os
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import psutil
import torch
from cases import DEFAULT, SPILLWAY
from job_server import Setup, fresh_server, print_telling_lines
from tables import table

from spillway.offload_core.base.sizes import GIB, MIB
from testbed.jobs import experts_job, flux_job, with_our_loaders, with_settings
from testbed.mixed_jobs import MixedJobs
from testbed.process_ram import private_ram
from testbed.server import Server, Workflow

_WARM_UP_JOBS, _TIMED_JOBS, _EXPERT_JOBS = 2, 5, 3
_Change = Callable[[Workflow], Workflow]


class _Outcome(NamedTuple):
    seconds: float
    private_ram_bytes: int
    results: list[torch.Tensor]


def prompts(setup: Setup) -> str:
    def with_budgets(workflow: Workflow) -> Workflow:
        workflow = with_settings(with_our_loaders(workflow), ["model", 0], vram="5 GB", priority="high")
        return with_settings(with_settings(workflow, ["clip", 0], vram="1 GB"), ["vae", 0], priority="high")

    encoders = ["clip-l.safetensors", *([] if setup.small else ["t5xxl.safetensors"])]
    jobs = [
        flux_job(
            "flux.safetensors", encoders, "vae.safetensors", f"A dam, study {number}", 64 if setup.small else 1536, 4
        )
        for number in range(_WARM_UP_JOBS + _TIMED_JOBS)
    ]
    contenders: dict[str, _Change] = {
        DEFAULT: lambda workflow: workflow,
        "Spillway's loaders alone": with_our_loaders,
        "Spillway, with budgets": with_budgets,
    }
    return _compared("A new prompt each time", setup, contenders, jobs, _WARM_UP_JOBS)


def experts(setup: Setup) -> str:
    size = {"width": 64, "height": 64, "length": 5} if setup.small else {"width": 832, "height": 480, "length": 81}
    jobs = [experts_job(("expert1.safetensors", "expert2.safetensors"), seed, size) for seed in range(_EXPERT_JOBS)]
    contenders: dict[str, _Change] = {DEFAULT: lambda workflow: workflow, SPILLWAY: with_our_loaders}
    return _compared("Two experts, loading included", setup, contenders, jobs, warm_up=0)


def mixed(setup: Setup, count: int) -> str:
    rows = []
    # With its default cache ComfyUI keeps every job's outputs, which would hide or pass for a leak.
    with fresh_server(setup, "--cache-lru", "60") as server:
        jobs = MixedJobs(server, "tiny-flux.safetensors", "tiny-lora.safetensors", "all-in-one.safetensors")
        for done in range(1, count + 1):
            jobs.run_one()
            if done % max(1, count // 4) == 0:
                server.forget_models()
                outcomes = (str(jobs.outcomes[each]) for each in ("right", "wrong", "cancelled"))
                rows.append([str(done), *outcomes, *_usage(server)])
    header = ["Mixed jobs", "Right", "Wrong", "Cancelled", "Private RAM", "VRAM in use", "Handles", "Threads"]
    return table(header, rows)


def _compared(title: str, setup: Setup, contenders: dict[str, _Change], jobs: Sequence[Workflow], warm_up: int) -> str:
    outcomes = {name: _timed(setup, [change(job) for job in jobs], warm_up) for name, change in contenders.items()}
    default = outcomes[DEFAULT]
    if any(not result.isfinite().all() or result.min() == result.max() for result in default.results):
        raise ArithmeticError("A result is blank or not finite, and would compare equal to any other.")
    rows = [
        [
            name,
            f"{60 * len(each.results) / each.seconds:.1f}",
            f"{default.seconds / each.seconds:.2f} x",
            f"{each.private_ram_bytes / GIB:.1f} GiB",
            "yes" if all(map(torch.equal, each.results, default.results)) else "NO",
        ]
        for name, each in outcomes.items()
    ]
    return table([title, "Jobs a minute", "Over the default", "Private RAM", "Equal to the default"], rows)


def _timed(setup: Setup, jobs: Sequence[Workflow], warm_up: int) -> _Outcome:
    with fresh_server(setup) as server:
        for job in jobs[:warm_up]:
            server.run(job)
        started, peak = time.perf_counter(), 0
        queued = [server.queue(job) for job in jobs[warm_up:]]
        for each in queued:
            server.finished(each)
            peak = max(peak, private_ram(server.process.pid))
        seconds = time.perf_counter() - started
        print_telling_lines(server)
        return _Outcome(seconds, peak, [server.result(each) for each in queued])


def _usage(server: Server) -> list[str]:
    time.sleep(3)  # Idle workers and the watcher of RAM end by themselves.
    process, (device, *_) = psutil.Process(server.process.pid), server.request("/system_stats")["devices"]
    handles = len(process.open_files()) if os.name == "nt" else process.num_fds()
    vram = "" if device["type"] == "cpu" else f"{(device['vram_total'] - device['vram_free']) / MIB:,.0f} MiB"
    return [f"{private_ram(process.pid) / MIB:,.0f} MiB", vram, str(handles), str(process.num_threads())]
