"""Seconds a step for Spillway, ComfyUI's default, mmgp and everything in VRAM, through one sampler in one run."""

import argparse
import dataclasses
import importlib.util
import itertools
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

import against
import tables
from cases import (
    AGAINST_CASES,
    CASES,
    DEFAULT,
    FAST_DISK,
    FLAGS,
    LOSSLESS,
    MMGP,
    PACKING,
    ROUTES,
    STAGED,
    STEPS,
    STEPS_TIMED,
    Case,
    Result,
)
from processes import comfyui_process
from results import add_file_options, report

from testbed.in_process import device_flags

if TYPE_CHECKING:
    from card import Card

# For each choice of --stand-in, whether each pass over a case is on it.
_STAND_INS = {None: (False,), "only": (True,), "also": (False, True)}


def _prepare(folder: Path, names: set[str], small: bool) -> None:
    from model_files import prepare

    prepare(folder, names, small)


def _run_case(contender: str, case: Case, folder: Path, stand_in: bool, encodes: bool) -> list[Result]:
    from contender import run_case
    from probes import read_bytes_per_second

    results = run_case(contender, case, folder, stand_in, encodes)
    if contender != STAGED:
        return results
    rate = read_bytes_per_second(folder / f"{case.model}.safetensors", cached=not case.from_disk)
    return [dataclasses.replace(result, read_bytes_per_second=rate) for result in results]


def measure(
    contenders: Sequence[str], cases: Sequence[Case], folder: Path, card: "Card | None", stand_ins: Sequence[bool]
) -> Iterator[Result]:
    for contender in (each for each in contenders if any(each in case.contenders for case in cases)):
        with comfyui_process(folder, *FLAGS.get(contender, [])) as process:
            for case in (case for case in cases if contender in case.contenders):
                for index, stand_in in enumerate(stand_ins[:1] if contender == PACKING else stand_ins):
                    print(f"{contender}: {case.name}", file=sys.stderr, flush=True)
                    yield from _measure_pass(process, card, contender, case, folder, stand_in, encodes=index == 0)


def _measure_pass(
    process: ProcessPoolExecutor,
    card: "Card | None",
    contender: str,
    case: Case,
    folder: Path,
    stand_in: bool,
    encodes: bool,
) -> list[Result]:
    if card is None:
        return process.submit(_run_case, contender, case, folder, stand_in, encodes).result()
    card.leave_free(case.free_gib)
    link_before = card.link_bytes_per_second()
    results = process.submit(_run_case, contender, case, folder, stand_in, encodes).result()
    link = max(link_before, card.link_bytes_per_second())
    return [dataclasses.replace(result, link_bytes_per_second=link) for result in results]


def chosen(cases: Sequence[Case], options: argparse.Namespace) -> list[Case]:
    kept = []
    for case in (case for case in cases if case.name in (options.cases or [case.name])):
        latents = {size: shape for size, shape in case.latents.items() if _short_name(size) in options.sizes}
        if latents:
            sized = dataclasses.replace(case, latents=latents, steps=min(case.steps, options.steps))
            kept.append(sized.made_small() if options.small else sized)
    return kept


def _short_name(size: str) -> str:
    return size.partition("x")[0].strip()


def parse_options() -> argparse.Namespace:
    installed = [*ROUTES, DEFAULT, FAST_DISK, *([MMGP] if importlib.util.find_spec("mmgp") else [])]
    sizes = sorted({_short_name(size) for case in CASES for size in case.latents})
    parser = argparse.ArgumentParser(description=__doc__)
    names = [case.name for case in (*CASES, *AGAINST_CASES)]
    parser.add_argument("--cases", nargs="+", choices=names, help="default: all")
    parser.add_argument("--contenders", nargs="+", choices=installed, default=installed)
    parser.add_argument("--sizes", nargs="+", choices=sizes, default=sizes)
    parser.add_argument("--steps", type=int, choices=range(3, STEPS + 1), default=STEPS, help="at most so many")
    parser.add_argument(
        "--stand-in",
        nargs="?",
        choices=["only", "also"],
        const="only",
        help="compute on 16 multiprocessors; `also` runs each case on the whole card first",
    )
    parser.add_argument("--against", type=Path, metavar="PATH", help="another checkout, for the cases against-*")
    add_file_options(parser)
    options = parser.parse_args()
    if options.against and not (options.against / "offload_core").is_dir():
        parser.error(f"{options.against} is not a checkout of Spillway")
    if options.cases and bool(options.against) != any(case.name in options.cases for case in AGAINST_CASES):
        parser.error("--against and the cases against-* need each other")
    # Whatever their order, the load that packs comes before the one that is timed with a full cache.
    wanted = {*options.contenders, *([PACKING] if LOSSLESS in options.contenders else [])}
    options.contenders = [each for each in installed if each in wanted]
    return options


def main() -> None:
    options = parse_options()
    has_gpu = not device_flags()
    if not has_gpu and (options.stand_in or not options.small):
        sys.exit("The benchmark needs a CUDA GPU. Only --small runs without one, and not on the stand-in.")
    cases = [case for case in chosen(CASES, options) if {*case.contenders} & {*options.contenders}]
    against_cases = chosen(AGAINST_CASES, options) if options.against else []
    if not (cases or against_cases):
        sys.exit("None of these cases has one of these sizes and contenders.")
    folder = options.folder.resolve() / ("small" if options.small else "full")
    names = {case.model for case in cases + against_cases} | {"lora" for case in cases if case.lora}
    with comfyui_process(folder) as process:
        process.submit(_prepare, folder, names, options.small).result()

    from card import Card  # It imports torch, which a contender's process must leave to ComfyUI.

    card, stand_ins = Card() if has_gpu else None, _STAND_INS[options.stand_in]
    # Those two caches are gone before the others' is filled.
    turns = against.measure(options.against.resolve(), against_cases, folder, card, stand_ins) if against_cases else ()
    measured = itertools.chain(turns, measure(options.contenders, cases, folder, card, stand_ins))
    heading = f"Seconds a step: the median of the last {min(STEPS_TIMED, options.steps - 1)}."
    report(
        measured, options.json, card.name if card else "CPU", lambda part: f"{heading}\n\n{tables.render(cases, part)}"
    )


if __name__ == "__main__":
    main()
