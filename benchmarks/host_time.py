"""The host time that Spillway adds to a layer. The layers are so small that the device never holds the host up."""

import argparse
import contextlib
import importlib
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from testbed.in_process import import_checkout

import_checkout()

import torch
from tables import table

from spillway import offload_core

LAYERS, WIDTH = 300, 256
_SETTLING_STEPS, _TIMED_STEPS = 5, 40
# About as many as Flux's ring holds.
_LAYERS_IN_RING = 10


def stack() -> torch.nn.Module:
    torch.manual_seed(0)
    layers = (torch.nn.Linear(WIDTH, WIDTH, dtype=torch.bfloat16) for _ in range(LAYERS))
    return torch.nn.Sequential(*layers).requires_grad_(False)


@torch.inference_mode()
def microseconds_a_layer(models: list[torch.nn.Module], device: torch.device) -> list[float]:
    """The models take turns, so that a drift of the host's speed costs them all the same."""
    x, seconds = torch.ones(1, WIDTH, dtype=torch.bfloat16, device=device), [list[float]() for _ in models]
    for _ in range(_SETTLING_STEPS + _TIMED_STEPS):
        for model, own in zip(models, seconds, strict=True):
            started = time.perf_counter()
            y = model(x)
            own.append(time.perf_counter() - started)
            y.cpu()
    return [1e6 * statistics.median(own[_SETTLING_STEPS:]) / LAYERS for own in seconds]


def rows(device: torch.device, encodings: list[str], cores: list[ModuleType]) -> Iterator[list[str]]:
    for weights in encodings:
        for streams in (False, True):
            models = [stack() for _ in cores]
            with contextlib.ExitStack() as held:
                for core, model in zip(cores, models, strict=True):
                    handle = held.enter_context(core.offload(model, device, weights=weights))
                    if streams:
                        handle.rebudget(vram=handle.report().minimum_bytes + _LAYERS_IN_RING * 2 * WIDTH**2)
                    held.enter_context(handle.run(core.Scope(check=lambda: None)))
                plain, *offloaded = microseconds_a_layer([stack().to(device), *models], device)
                report = handle.report()
            share = report.streamed_bytes_per_step / report.weight_bytes
            yield [weights, f"{share:.0%}", f"{plain:.1f}", *(f"{each - plain:.1f}" for each in offloaded)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", nargs="+", default=["as stored", "lossless", "int4"])
    parser.add_argument("--against", type=Path, help="another checkout, which is measured too")
    chosen = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("The benchmark needs a CUDA GPU.")
    cores = {"Spillway adds": offload_core}
    if chosen.against:
        import_checkout(chosen.against, "other_spillway")
        cores["The other adds"] = importlib.import_module("other_spillway.offload_core")
    print(f"{torch.cuda.get_device_name()}. Microseconds of the host for each layer.\n")
    measured = rows(torch.device("cuda", 0), chosen.weights, [*cores.values()])
    print(table(["Weights", "Streamed", "A plain layer", *cores], measured))


if __name__ == "__main__":
    main()
