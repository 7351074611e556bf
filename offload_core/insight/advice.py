"""An outlook in words."""

from ..base.sizes import GIB
from .outlook import Limit, Outlook

MORE_BYTES = 2 * GIB
_SMALLEST_GAIN = 1.05
_CAUSES = {
    Limit.COMPUTE: "compute",
    Limit.LINK: "the link",
    Limit.STAGING: "the link, which waits for weights outside locked RAM",
    Limit.DISK: "the disk",
}


def verdict(outlook: Outlook) -> str:
    """One sentence: the limit, and the step time to expect from each remedy."""
    encoded, now = outlook.seconds_by_encoding(), outlook.point().seconds
    remedies = {f"{MORE_BYTES // GIB} GB more": outlook.point(MORE_BYTES).seconds}
    remedies |= {name: encoded[name] for name in ("lossless", "int4") if name in encoded}
    cause = f"Bound by {_CAUSES[outlook.limit]}"
    faster = outlook.seconds_in_eight_bits()
    if outlook.limit is Limit.COMPUTE and faster is not None and now >= _SMALLEST_GAIN * faster:
        return f"{cause}: expect a step of {_time(faster)} with compute = 8-bit, which changes the picture slightly."
    if outlook.limit is Limit.COMPUTE and now < _SMALLEST_GAIN * min(remedies.values()):
        return f"{cause}: expect the same {_time(now)} a step with {_either([*remedies])}."
    times = [f"{_time(seconds)} with {name}" for name, seconds in remedies.items()]
    return f"{cause}: expect a step of {_either(times)}."


def link_advice(outlook: Outlook | None) -> str:
    """The end of a run's log line, or nothing."""
    if outlook is None or outlook.limit not in (Limit.LINK, Limit.STAGING):
        return ""
    encoded, now = outlook.seconds_by_encoding(), outlook.point().seconds
    gains = {name: now / encoded[name] for name in ("lossless", "int8") if name in encoded}
    estimates = [f"{name} about {gain:.1f} x as fast" for name, gain in gains.items() if gain >= _SMALLEST_GAIN]
    return ". The link is the limit" + (f"; expect weights = {', or '.join(estimates)}" if estimates else "")


def _either(choices: list[str]) -> str:
    *others, last = choices
    return f"{', '.join(others)} or {last}" if others else last


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.095 else f"{seconds * 1000:.0f} ms"
