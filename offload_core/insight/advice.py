"""The one change that would shorten a model's step most."""

from collections.abc import Iterator
from typing import NamedTuple

from ..base.sizes import format_size
from ..encodings.choices import ENCODINGS
from .outlook import Expectation, Limit, Outlook

_SMALLEST_GAIN = 1.05
_SPARE_VRAM = 1.1  # The curve is steep just below full speed.


class Headroom(NamedTuple):
    """What a model would get with a setting at `auto`. None means that it is `auto` already."""

    vram_bytes: int | None = None
    lockable_bytes: int | None = None


class Remedy(NamedTuple):
    """A value for one input of Set VRAM Budget."""

    setting: str
    value: str
    expected: Expectation
    is_lossy: bool = False


def best_remedy(outlook: Outlook, headroom: Headroom, may_encode: bool, may_use_eight_bits: bool) -> Remedy | None:
    """A change to the picture is advised only where nothing exact helps."""
    now, best = outlook.point().seconds, None
    remedies = [*_more_memory(outlook, headroom), *_conversions(outlook, may_encode, may_use_eight_bits)]
    for remedy in remedies:  # The mildest comes first, and stays unless another is clearly faster.
        if best is not None and remedy.is_lossy and not best.is_lossy:
            break
        if _SMALLEST_GAIN * remedy.expected.seconds <= (now if best is None else best.expected.seconds):
            best = remedy
    return best


def _more_memory(outlook: Outlook, headroom: Headroom) -> Iterator[Remedy]:
    if outlook.limit is Limit.STAGING and headroom.lockable_bytes is not None:
        yield Remedy("ram", "auto", outlook.with_locked_ram(headroom.lockable_bytes))
    if outlook.limit is not Limit.COMPUTE and headroom.vram_bytes is not None:
        enough = min(int(_SPARE_VRAM * outlook.curve()[1].budget_bytes), outlook.forecasts.own.most_bytes)
        value = format_size(enough, round_up=True) if enough <= headroom.vram_bytes else "auto"
        yield Remedy("vram", value, outlook.with_vram(min(enough, headroom.vram_bytes)))


def _conversions(outlook: Outlook, may_encode: bool, may_use_eight_bits: bool) -> Iterator[Remedy]:
    if outlook.limit is not Limit.COMPUTE and may_encode:
        for name, expected in outlook.by_encoding().items():
            yield Remedy("weights", name, expected, is_lossy=ENCODINGS[name].quantizing is not None)
    if outlook.limit is Limit.COMPUTE and may_use_eight_bits and (in_eight_bits := outlook.in_eight_bits()):
        yield Remedy("compute", "8-bit", in_eight_bits, is_lossy=True)


def link_advice(outlook: Outlook | None) -> str:
    """The end of a run's log line, or nothing."""
    if outlook is None or outlook.limit not in (Limit.LINK, Limit.STAGING):
        return ""
    now = outlook.point().seconds
    estimates = [
        f"{name} about {now / seconds:.1f} x as fast" if is_trusted else f"{name} to be faster"
        for name, (seconds, is_trusted) in outlook.by_encoding().items()
        if name in ("lossless", "int8") and now >= _SMALLEST_GAIN * seconds
    ]
    limit = "The link" if outlook.limit is Limit.LINK else "RAM"  # Too little of it is locked for the link's rate.
    return f". {limit} is the limit" + (f"; expect weights = {', or '.join(estimates)}" if estimates else "")
