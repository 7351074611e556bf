"""This checkout beside another. Both stay started and take turns, since the link's rate drifts within minutes."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from cases import OTHER_CHECKOUT, THIS_CHECKOUT, Case, Result
from processes import comfyui_process

if TYPE_CHECKING:
    from card import Card

# In this order a steady drift costs both the same.
_TURNS = (THIS_CHECKOUT, OTHER_CHECKOUT, OTHER_CHECKOUT, THIS_CHECKOUT)


def measure(
    other: Path, cases: Sequence[Case], folder: Path, card: "Card | None", stand_ins: Sequence[bool]
) -> Iterator[Result]:
    with comfyui_process(folder) as ours, comfyui_process(folder, checkout=other) as theirs:
        processes = {THIS_CHECKOUT: ours, OTHER_CHECKOUT: theirs}
        for case in cases:
            with contextlib.ExitStack() as stack:
                if card is not None:
                    card.leave_free(None)
                # One each, since their formats may differ. Two copies of every encoding would fill a small disk.
                caches = [Path(stack.enter_context(_scratch(folder))) for _ in processes]
                fillings = [
                    process.submit(_fill_cache, case, folder, cache)
                    for process, cache in zip(processes.values(), caches, strict=True)
                ]
                for filling in fillings:
                    filling.result()
                if card is not None:
                    card.leave_free(case.free_gib)
                for stand_in in stand_ins:
                    for contender in _TURNS:
                        print(f"{contender}: {case.name}", file=sys.stderr, flush=True)
                        yield from processes[contender].submit(_take_turn, contender, case, stand_in).result()


def _scratch(folder: Path) -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="cache-", dir=folder, ignore_cleanup_errors=True)


def _fill_cache(case: Case, folder: Path, cache: Path) -> None:
    from by_nodes import fill_cache

    fill_cache(case, folder, cache)


def _take_turn(contender: str, case: Case, stand_in: bool) -> list[Result]:
    from by_nodes import take_turn

    return take_turn(contender, case, stand_in)
