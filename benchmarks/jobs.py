"""Whole jobs through ComfyUI's real server, beside its default, with 12 GiB of VRAM free."""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from sampling import comfyui_process

from testbed.in_process import device_flags, import_checkout
from testbed.paths import DEV

FREE_GIB = 12
CASES = ("prompts", "experts", "mixed", "panel")


def _write_models(folder: Path, case: str, small: bool) -> None:
    from job_files import write_models

    write_models(folder, case, small)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, help="default: all")
    parser.add_argument("--folder", type=Path, default=DEV / "benchmark", help="for the models, about 60 GiB")
    parser.add_argument("--mixed-jobs", type=int, default=200)
    parser.add_argument("--small", action="store_true", help="tiny models, to try the benchmark itself on any machine")
    options = parser.parse_args()
    cases, has_gpu = options.cases or CASES, not device_flags()
    if not (has_gpu or options.small or cases == ["mixed"]):
        sys.exit("The benchmark needs a CUDA GPU. Only --small and the case mixed run without one.")
    folder = options.folder.resolve() / ("small-jobs" if options.small else "full")
    with comfyui_process(folder) as process:
        for case in cases:
            process.submit(_write_models, folder, case, options.small).result()

    import_checkout()
    import job_cases  # These import torch, which a spawned process must leave to ComfyUI.
    import panel_cost
    from card import Card

    card = Card() if has_gpu else None
    if card is not None:
        card.leave_free(FREE_GIB)
    print(card.name if card else "CPU")
    runs = {
        "prompts": lambda: job_cases.prompts(folder, options.small),
        "experts": lambda: job_cases.experts(folder, options.small),
        "mixed": lambda: job_cases.mixed(folder, options.mixed_jobs),
        "panel": lambda: panel_cost.measure(folder, options.small),
    }
    for case in cases:
        print(f"\n{runs[case]()}", flush=True)


if __name__ == "__main__":
    main()
