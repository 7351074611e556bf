"""What the benchmarks of steps share: the options for their files, and keeping and titling their results."""

import argparse
import dataclasses
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from cases import Result

from testbed.paths import DEV


def add_file_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--folder", type=Path, default=DEV / "benchmark", help="for the chosen cases' models")
    parser.add_argument("--json", type=Path, help="write every step's time and Spillway's reports here")
    parser.add_argument("--small", action="store_true", help="tiny models, to try the benchmark itself on any machine")


def report(
    measured: Iterable[Result], json_path: Path | None, card_name: str, render: Callable[[Sequence[Result]], str]
) -> None:
    """Prints the whole card's results and the stand-in's apart. `render` gives what follows the card's name."""
    from testbed.green_context import described  # It imports torch, which a contender's process must leave to ComfyUI.

    results: list[Result] = []
    try:
        for result in measured:
            results.append(result)
            if json_path:
                json_path.write_text(json.dumps([dataclasses.asdict(each) for each in results]), encoding="utf-8")
    finally:  # A case that fails should not cost the results of those before it.
        slowdowns = [result.stand_in_slowdown for result in results if result.stand_in_slowdown]
        for stand_in in (False, True):
            if part := [result for result in results if bool(result.stand_in_slowdown) == stand_in]:
                title = f"{card_name}, on {described(min(slowdowns))}" if stand_in else card_name
                print(f"\n{title}. {render(part)}", flush=True)
