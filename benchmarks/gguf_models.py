"""GGUF files on Spillway, beside the pack ComfyUI-GGUF and a bf16 model that is all in VRAM, in one run."""

import argparse
import dataclasses
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from cases import ALL_IN_VRAM, GGUF_CASES, GGUF_ENCODER, GGUF_PEER, SPILLWAY, STEPS, Case, Result
from processes import comfyui_process
from results import add_file_options, report
from tables import table

from testbed.in_process import device_flags

if TYPE_CHECKING:
    from card import Card

_GIB = 1 << 30
_SETTLING_STEPS = 1  # After the first, which no result has.


def _prepare(folder: Path, names: set[str], small: bool) -> None:
    from gguf_contender import prepare

    prepare(folder, names, small)


def _run_case(contender: str, case: Case, folder: Path, stand_in: bool, peer: Path | None) -> Result:
    from gguf_contender import run_case

    return run_case(contender, case, folder, stand_in, peer)


def measure(cases: Sequence[Case], folder: Path, card: "Card | None", peer: Path | None) -> Iterator[Result]:
    # ComfyUI itself runs the bf16 model, so that needs no process of its own.
    for contenders in ((SPILLWAY, ALL_IN_VRAM), *([(GGUF_PEER,)] if peer else [])):
        with comfyui_process(folder) as process:
            for contender, case in ((each, case) for each in contenders for case in cases if each in case.contenders):
                if card:
                    card.leave_free(case.free_gib)
                for stand_in in (False, True) if card else (False,):
                    result = process.submit(_run_case, contender, case, folder, stand_in, peer).result()
                    print(f"{contender}: {case.name}, {_seconds(result):.3f} s", file=sys.stderr, flush=True)
                    yield result


def rows(results: Sequence[Result]) -> Iterator[list[str]]:
    found = {(each.case, each.contender): each for each in results}
    lossy = {case.name: case.beside for case in GGUF_CASES if case.beside}
    resident = next((each for each in results if each.contender == ALL_IN_VRAM), None)
    for ours in (each for each in results if each.contender == SPILLWAY):
        peer, seconds = found.get(lossy.get(ours.case) or (ours.case, GGUF_PEER)), _seconds(ours)
        yield [
            ours.case,
            f"{seconds:.3f}",
            f"{_seconds(peer):.3f}" if peer else "",
            f"{_seconds(peer) / seconds:.2f} x" if peer else "",
            f"{seconds / _seconds(resident) - 1:+.1%}" if resident and ours.case != GGUF_ENCODER else "",
            ", ".join(f"{each.first_step_seconds:.1f}" for each in (ours, peer) if each),
            ", ".join(f"{each.private_ram_bytes / _GIB:.1f}" for each in (ours, peer) if each),
            "" if peer is None or ours.case in lossy else "yes" if peer.digest == ours.digest else "NO",
        ]


def _seconds(result: Result) -> float:
    return statistics.median(result.step_seconds[_SETTLING_STEPS:])


def parse_options() -> argparse.Namespace:
    names = [case.name for case in GGUF_CASES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, metavar="PATH", help="a checkout of ComfyUI-GGUF")
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    parser.add_argument("--steps", type=int, choices=range(_SETTLING_STEPS + 2, 51), default=STEPS, metavar="3-50")
    add_file_options(parser)
    options = parser.parse_args()
    if options.peer and not (options.peer / "dequant.py").is_file():
        parser.error(f"{options.peer} is not a checkout of ComfyUI-GGUF")
    return options


def main() -> None:
    options, has_gpu = parse_options(), not device_flags()
    if not (has_gpu or options.small):
        sys.exit("The benchmark needs a CUDA GPU. Only --small runs without one.")
    cases = [dataclasses.replace(case, steps=options.steps) for case in GGUF_CASES if case.name in options.cases]
    if options.small:  # ComfyUI knows T5-XXL in one size only.
        cases = [case.made_small() for case in cases if case.latents]
    folder = options.folder.resolve() / ("small" if options.small else "full")
    names = {case.model for case in cases} | {"lora" for case in cases if case.lora}
    with comfyui_process(folder) as process:
        process.submit(_prepare, folder, names, options.small).result()

    from card import Card  # It imports torch, which a contender's process must leave to ComfyUI.

    card = Card() if has_gpu else None
    measured = measure(cases, folder, card, options.peer and options.peer.resolve())
    report(measured, options.json, card.name if card else "CPU", _rendered)


def _rendered(results: Sequence[Result]) -> str:
    header = ["Case", SPILLWAY, GGUF_PEER, "Speed-up", "Over bf16 in VRAM", "Load and first", "Private GiB", "Equal"]
    bf16 = "".join(f" bf16 in VRAM: {_seconds(each):.3f}." for each in results if each.contender == ALL_IN_VRAM)
    return f"Seconds a step or a prompt.{bf16}\n\n{table(header, rows(results))}"


if __name__ == "__main__":
    main()
