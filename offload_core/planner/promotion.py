"""Which experts trade places in the VBAR, so that the most used are the resident ones."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

# Routing is noisy, and a trade costs a pause and a reload. So a lead must exceed this many standard deviations.
_CLEAR_LEAD = 2


class Expert(NamedTuple):
    place_bytes: int
    uses: float
    is_loaded: bool


def trades(experts: Sequence[Expert], residents: int) -> list[tuple[int, int]]:
    """Pairs of a place among the first `residents` and a later one of the same size. No address moves."""
    alike: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for place in sorted(range(len(experts)), key=lambda place: experts[place].uses):
        alike[experts[place].place_bytes][place >= residents].append(place)
    return [
        (held, rival)
        for holders, rivals in alike.values()
        for held, rival in zip(holders, reversed(rivals), strict=False)
        if _deserves_the_place(experts[rival], experts[held])
    ]


def _deserves_the_place(rival: Expert, holder: Expert) -> bool:
    return rival.uses - holder.uses > holder.is_loaded * _CLEAR_LEAD * math.sqrt(rival.uses + holder.uses)
