"""What a batch adds to a row of one second, beside ComfyUI's own queue, and its driver's RAM by the count of rows."""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from processes import comfyui_process

from testbed.in_process import device_flags, import_checkout

CASES = ("wait", "model", "ram")


def _write_models(folder: Path, small: bool) -> str:
    import torch
    from model_files import provide

    from testbed import checkpoints, companions

    hidden, double = (256, 1) if small else (1536, 4)
    flux = checkpoints.flux_shapes(hidden=hidden, double=double, single=2 * double)
    provide(folder / "diffusion_models", {"flux": checkpoints.random_weights(flux, torch.bfloat16)})
    provide(folder / "vae", {"vae": checkpoints.random_weights(companions.vae_shapes(16), torch.float32)})
    return "CPU" if small else torch.cuda.get_device_name()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--rows", type=int, default=40, help="timed rows")
    parser.add_argument("--ram-rows", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--no-ray", action="store_true")
    parser.add_argument("--stand-in", action="store_true", help="compute on 16 multiprocessors")
    options = parser.parse_args()
    small = bool(device_flags())
    if options.stand_in and small:
        sys.exit("The stand-in needs a CUDA GPU.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        base = Path(scratch)
        if "model" in options.cases:
            with comfyui_process(base) as process:
                print(process.submit(_write_models, base / "models", small).result())

        import_checkout()
        from batch_cases import Cases  # It imports torch, which a spawned process must leave to ComfyUI.

        cases = Cases(base, with_ray=not options.no_ray, stand_in=options.stand_in)
        runs = {
            "wait": lambda: cases.waiting(options.rows),
            "model": lambda: cases.sampling(options.rows, small),
            "ram": lambda: cases.driver_ram(options.ram_rows),
        }
        for case in options.cases:
            print(f"\n{runs[case]()}", flush=True)


if __name__ == "__main__":
    main()
