"""Spilling, models many times their RAM budget, and the staged route taken apart. It needs no ComfyUI."""

import argparse
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from testbed.in_process import import_checkout

import_checkout()

import torch
from pipeline import Step, stages
from probes import PeakGrowth, resident_ram
from tables import table

from spillway.offload_core import model_to_mmap, offload, to_mmap
from spillway.offload_core.backends import backend_for, resolve_device
from spillway.offload_core.base.sizes import format_size
from spillway.offload_core.files.spill_file import spill_folder
from testbed.green_context import described, enter_stand_in
from testbed.process_ram import private_ram

# At the full width a layer is 32 MiB, so these are 10 GiB, 4 GiB and 512 MiB.
_LARGE_LAYERS, _PIPELINE_LAYERS, _RAM_LAYERS = 320, 128, 16
_VRAM_LAYERS = 6


class Bench:
    def __init__(self, width: int) -> None:
        self.device = resolve_device(None)
        self._width = width
        self._layer_bytes = self._weight(0).nbytes
        self._input = torch.cat([self._weight(seed) for seed in range(4)])
        self._timed(self._stack(1), 1)  # So that no figure includes the libraries' own start.

    def spill(self) -> Iterator[list[str]]:
        tensor = torch.cat([self._weight(seed) for seed in range(4)])[: self._width * 25 // 8].clone()
        model = self._stack(_LARGE_LAYERS)
        backend_for(self.device).empty_cache()
        free, started = self._free_vram(), time.perf_counter()
        with PeakGrowth(resident_ram) as growth:
            model_to_mmap(model)
        seconds, freed = time.perf_counter() - started, self._free_vram() - free
        same = all(
            torch.equal(each, self._weight(seed)) for seed, each in enumerate(model.to(self.device).parameters())
        )
        yield self._spill_row("model_to_mmap", _LARGE_LAYERS * self._layer_bytes, seconds, freed, growth, same)
        del model
        started = time.perf_counter()
        with PeakGrowth(resident_ram) as growth:
            moved = to_mmap(tensor)
        seconds, same = time.perf_counter() - started, torch.equal(moved.to(self.device), tensor)
        del moved
        yield self._spill_row("to_mmap", tensor.nbytes, seconds, 0, growth, same)

    def scale(self) -> Iterator[list[str]]:
        ram = _RAM_LAYERS * self._layer_bytes
        for layers in (2 * _RAM_LAYERS, 20 * _RAM_LAYERS):
            model = self._stack(layers)
            expected, started = model(self._input), time.perf_counter()
            with offload(model, self.device, vram=_VRAM_LAYERS * self._layer_bytes, ram=ram) as handle:
                spilling = time.perf_counter() - started
                with PeakGrowth(private_ram) as private, PeakGrowth(lambda: handle.report().locked_ram_bytes) as locked:
                    seconds, result = self._timed(model, 9)
            sizes = map(format_size, (layers * self._layer_bytes, ram, locked.nbytes, private.nbytes))
            yield [*sizes, f"{spilling:.1f} s", f"{seconds:.3f} s", _yes(torch.equal(result, expected))]

    def pipeline(self) -> Iterator[list[str]]:
        model = self._stack(_PIPELINE_LAYERS)
        resident, expected = self._timed(model, 3)
        for name, step in stages(model_to_mmap(model), self.device):
            seconds, result = self._timed(step, 3)
            rate = _PIPELINE_LAYERS * self._layer_bytes / seconds
            yield [name, f"{seconds:.3f} s", f"{rate / 1e9:.1f}", _yes(torch.equal(result, expected))]
        yield ["All in VRAM", f"{resident:.3f} s", "", ""]

    def _weight(self, seed: int) -> torch.Tensor:
        generator = torch.Generator(self.device).manual_seed(seed)
        values = torch.randn(self._width, self._width, generator=generator, device=self.device)
        return values.div(self._width**0.5).to(torch.bfloat16 if self.device.type == "cuda" else torch.float32)

    def _stack(self, layers: int) -> torch.nn.Sequential:
        model = torch.nn.Sequential(*(torch.nn.Linear(1, 1, bias=False) for _ in range(layers)))
        for seed, layer in enumerate(model):
            layer.weight = torch.nn.Parameter(self._weight(seed), requires_grad=False)
        return model

    def _timed(self, step: Step, count: int) -> tuple[float, torch.Tensor]:
        seconds = []
        for _ in range(count):
            started = time.perf_counter()
            result = step(self._input)
            if not result.isfinite().all():  # This also waits for the step.
                raise ArithmeticError("The result is not finite, and would compare equal to any other.")
            seconds.append(time.perf_counter() - started)
        return statistics.median(seconds), result

    def _free_vram(self) -> int:
        return backend_for(self.device).memory().free

    def _spill_row(
        self, call: str, nbytes: int, seconds: float, freed: int, growth: PeakGrowth, same: bool
    ) -> list[str]:
        sizes = format_size(freed) if freed > 0 else "", format_size(growth.nbytes)
        return [
            call,
            format_size(nbytes),
            f"{seconds:.1f} s",
            *sizes,
            _yes(same),
            str(len([*spill_folder().iterdir()])),
        ]


def _yes(holds: bool) -> str:
    return "yes" if holds else "NO"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny models, to try the benchmark itself on any machine")
    parser.add_argument("--stand-in", action="store_true", help="compute on 16 multiprocessors")
    options = parser.parse_args()
    if not torch.cuda.is_available() and (options.stand_in or not options.small):
        sys.exit("The benchmark needs a CUDA GPU. Only --small runs without one, and not on the stand-in.")
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU")
    if options.stand_in:
        print(f"On {described(enter_stand_in())}")
    small_width = 1024 if torch.cuda.is_available() else 128  # On a GPU a budget must span whole 2 MiB pages.
    bench = Bench(width=small_width if options.small else 4096)
    for header, rows in (
        (["Call", "Size", "Time", "VRAM freed", "Peak RSS growth", "Same values", "Files left"], bench.spill),
        (["Model", "RAM budget", "Peak locked", "Peak private growth", "Spilling", "Step", "Exact"], bench.scale),
        (["Stage", "Step", "GB/s", "Exact"], bench.pipeline),
    ):
        print(f"\n{table(header, rows())}", flush=True)


if __name__ == "__main__":
    main()
