"""Runs the example workflow through ComfyUI's server, with Spillway and with the stock loader, and compares them."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from testbed.in_process import import_checkout, start_comfyui
from testbed.paths import DEV

STEPS = 6


def generate_checkpoint(scratch: Path) -> Path:
    start_comfyui(scratch / "generator", ["--cpu", "--verbose", "ERROR"])
    import torch

    from testbed import checkpoints

    weights = checkpoints.random_weights(checkpoints.flux_shapes(hidden=512, double=4, single=8), torch.bfloat16)
    return checkpoints.write(scratch / "models" / "small-flux.safetensors", weights)


def compare(model: Path, vram: str, pixels: int, scratch: Path) -> bool:
    import torch

    from spillway.offload_core.base.sizes import format_size
    from testbed.server import Server
    from testbed.workflows import headless_example, with_stock_loader

    (scratch / "server").mkdir()
    model_paths = scratch / "model_paths.yaml"
    model_paths.write_text(json.dumps({"demo": {"diffusion_models": str(model.parent)}}), encoding="utf-8")
    workflow = headless_example(model.name, vram=vram, pixels=pixels, steps=STEPS)
    print("Starting ComfyUI", flush=True)
    with Server(scratch / "server", ["--extra-model-paths-config", str(model_paths)]) as server:
        # A process's first run is slower and, on Hopper cards, differs in its last bits whatever the loader.
        server.run(headless_example(model.name, vram=vram, pixels=pixels, steps=1))
        server.forget_models()
        started = time.perf_counter()
        ours = server.run(workflow)
        our_seconds, (status,) = time.perf_counter() - started, server.models()
        started = time.perf_counter()
        stock = server.run(with_stock_loader(workflow))
        stock_seconds = time.perf_counter() - started
    equal = torch.equal(ours, stock)
    print(f"\n{status['name']} on {status['device']}, {pixels} x {pixels}, {STEPS} steps")
    for label, key in (
        ("Weights", "weight_bytes"),
        ("Budget", "budget_bytes"),
        ("Peak memory for weights", "peak_vram_bytes"),
        ("Resident", "resident_bytes"),
        ("Streamed each step", "streamed_bytes_per_step"),
    ):
        print(f"  {label:<25}{format_size(status[key])}")
    print(f"  {'Spillway':<25}{our_seconds:.1f} s, with loading")
    print(f"  {'Stock loader, no budget':<25}{stock_seconds:.1f} s, with loading")
    verdict = "equal to the stock loader's, to the bit" if equal else f"off by up to {(ours - stock).abs().max():.3g}"
    print(f"  {'Result':<25}{verdict}")
    return equal


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a diffusion model file (default: a small generated Flux)")
    parser.add_argument("--vram", help="the budget (default: 64 MB for the generated model, auto for a file)")
    parser.add_argument("--pixels", type=int, help="the image's side (default: 128, or 1024 for a file)")
    options = parser.parse_args()
    if options.model and not options.model.is_file():
        sys.exit(f"--model: there is no file at {options.model}")
    import_checkout()
    DEV.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DEV, ignore_cleanup_errors=True) as scratch:
        model = options.model.absolute() if options.model else generate_checkpoint(Path(scratch))
        vram, pixels = ("auto", 1024) if options.model else ("64 MB", 128)
        from testbed.server import JobError

        try:
            equal = compare(model, options.vram or vram, options.pixels or pixels, Path(scratch))
        except JobError as error:
            sys.exit(f"The workflow failed: {error}")
    sys.exit(0 if equal else 1)


if __name__ == "__main__":
    main()
