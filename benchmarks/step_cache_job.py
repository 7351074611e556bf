"""Load Diffusion Model, a LoRA, a step cache, Set VRAM Budget and KSampler, beside the same graph without our node."""

import time
from collections.abc import Sequence

import torch
from cases import DEFAULT, STEPS
from job_server import Setup, fresh_server, print_telling_lines
from probes import PeakGrowth
from tables import table

from spillway.offload_core.base.sizes import GIB
from testbed.jobs import lora_job, with_node_after, with_settings
from testbed.process_ram import private_ram
from testbed.server import Server, Workflow

_SEEDS = (0, 1)  # The first job loads, and the second finds all loaded.


def measure(setup: Setup) -> str:
    pixels, vram = (64, "30 MB") if setup.small else (1024, "auto")
    plain = [lora_job("flux.safetensors", "lora.safetensors", seed, pixels, STEPS) for seed in _SEEDS]
    cached = [with_node_after(job, ["lora", 0], "StepCache") for job in plain]
    ours = [with_settings(job, job["sampler"]["inputs"]["model"], vram=vram) for job in cached]
    with fresh_server(setup) as server:
        expected, default_cells = _timed(server, cached)
        uncached = server.run(plain[-1])
    if not all(result.isfinite().all() for result in expected) or torch.equal(uncached, expected[-1]):
        raise ArithmeticError(
            "A result is not finite, or the step cache changes nothing, so equality would say nothing."
        )
    with fresh_server(setup) as server:
        results, our_cells = _timed(server, ours)
    verdicts = [_verdict(*pair) for pair in zip(results, expected, strict=True)]
    if torch.equal(results[-1], uncached):
        verdicts[-1] += ": the step cache was dropped"
    rows = [[DEFAULT, *default_cells, ""], ["With Set VRAM Budget", *our_cells, ", ".join(verdicts)]]
    return table(
        ["A LoRA and a step cache", "First job", "Second job", "Peak private RAM", "Equal to the default"], rows
    )


def _timed(server: Server, jobs: Sequence[Workflow]) -> tuple[list[torch.Tensor], list[str]]:
    results, cells = [], []
    with PeakGrowth(lambda: private_ram(server.process.pid)) as ram:
        for job in jobs:
            started = time.perf_counter()
            results.append(server.run(job))
            cells.append(f"{time.perf_counter() - started:.2f} s")
    print_telling_lines(server)
    return results, [*cells, f"{(ram.start + ram.nbytes) / GIB:.2f} GiB"]


def _verdict(result: torch.Tensor, expected: torch.Tensor) -> str:
    return "yes" if torch.equal(result, expected) else f"NO ({(result - expected).norm() / expected.norm():.1e} off)"
