"""The results as Markdown tables."""

import statistics
from collections.abc import Iterable, Iterator, Sequence

from cases import (
    DEFAULT,
    FAST_DISK,
    LOSSLESS,
    MEASURED_BY,
    MMGP,
    OTHER_CHECKOUT,
    PACKING,
    PINNED,
    SPILLWAY,
    STAGED,
    STEPS_TIMED,
    THIS_CHECKOUT,
    UNCHANGED,
    Case,
    Result,
)

_MIB, _GIB = 1 << 20, 1 << 30
_ROUTE_CONTENDERS = (SPILLWAY, PINNED, DEFAULT, FAST_DISK, STAGED)
_Table = tuple[list[str], list[list[str]]]


def render(cases: Sequence[Case], results: Sequence[Result]) -> str:
    against = ["Case", "Size", THIS_CHECKOUT, OTHER_CHECKOUT, "Longer by", "Each turn", "Equal"]
    contents = [*(_contenders_tables(cases, results) if cases else ()), (against, [*_against_rows(results)])]
    return "\n\n".join(table(header, rows) for header, rows in contents if rows)


def _contenders_tables(cases: Sequence[Case], results: Sequence[Result]) -> list[_Table]:
    found = {(result.case, result.size, result.contender): result for result in results}
    steps = ["Case", "Size", SPILLWAY, "Default", MMGP, "All in VRAM", "Floor", "Over floor", "Speed-up", "Streamed"]
    lossless = ["Case", "Size", LOSSLESS, "Speed-up over the default", "Over as stored"]
    routes = ["Size", *_ROUTE_CONTENDERS, "Staged bytes", "Staging, GB/s", "Staged floor"]
    first = [
        result for result in results if (result.case, result.size) == (cases[0].name, next(iter(cases[0].latents)))
    ]
    loads = (
        [result.contender, f"{result.first_step_seconds:.1f} s", _gib(_peak_ram(result, results))] for result in first
    )
    budgets = (
        [f"{nbytes / _MIB:,.0f} MiB" for nbytes in (each.report["budget_bytes"], each.report["peak_vram_bytes"], drop)]
        for each in results
        if (drop := each.vram_drop_bytes)
    )
    return [
        ([*steps, "Link, GB/s", "Equal to stock"], [*_step_rows(cases, found)]),
        ([*lossless, "Weights", "Streamed", "Link, GB/s", "Equal to stock"], [*_lossless_rows(found)]),
        ([*routes, "Staged over floor", "Equal to stock"], [*_route_rows(cases[0], found)]),
        (
            ["Staged from disk", "Step", "Read a step", "GB/s", "The disk's GB/s", "Share"],
            [*_disk_rows(cases, results)],
        ),
        (
            ["Encoding", "Size", "Step", "Speed-up", "Weights", "Streamed", "Quantizing", "To first step"],
            [*_encoding_rows(cases, found)],
        ),
        (["Forecast from", "Size", "Change", "Forecast", "Measured", "Error", "Shown"], [*_forecast_rows(found)]),
        ([f"Case {cases[0].name}", "Load to end of first step", "Private RAM"], [*loads]),
        (["Budget", "Peak by Spillway's count", "Drop in the driver's free memory"], [*budgets]),
    ]


def _against_rows(results: Sequence[Result]) -> Iterator[list[str]]:
    turns: dict[tuple[str, str], list[Result]] = {}
    for result in (result for result in results if result.contender in (THIS_CHECKOUT, OTHER_CHECKOUT)):
        turns.setdefault((result.case, result.size), []).append(result)
    for key, taken in turns.items():
        ours, theirs = ([each for each in taken if each.contender == name] for name in (THIS_CHECKOUT, OTHER_CHECKOUT))
        if len(ours) == len(theirs):
            this, other = (statistics.mean(map(_median, side)) for side in (ours, theirs))
            yield [
                *key,
                *(f"{this:.3f}", f"{other:.3f}", f"{this / other - 1:+.1%}"),
                ", ".join(f"{_median(each):.3f}" for each in taken),
                "yes" if ours[-1].digest == theirs[-1].digest else "NO",
            ]


def _step_rows(cases: Sequence[Case], found: dict[tuple[str, str, str], Result]) -> Iterator[list[str]]:
    for case in cases:
        for size in case.latents:
            ours = found.get((case.name, size, SPILLWAY))
            if ours is None or case.counts_memory or case.beside:
                continue
            default, mmgp = (found.get((case.name, size, contender)) for contender in (DEFAULT, MMGP))
            resident = found.get((case.resident_case or "", size, DEFAULT))
            streamed, floor = ours.report["streamed_bytes_per_step"], None
            if resident and ours.link_bytes_per_second:
                floor = max(_median(resident), streamed / ours.link_bytes_per_second)
            # Like with like: on Hopper a process's first run differs from its later ones, in stock too.
            stock = default or resident
            yield [
                case.name,
                size,
                *(f"{_median(result):.3f}" if result else "" for result in (ours, default, mmgp, resident)),
                *((f"{floor:.3f}", f"{_median(ours) / floor:.3f} x") if floor else ("", "")),
                f"{_median(default) / _median(ours):.3f} x" if default else "",
                _gib(streamed),
                " / ".join(f"{(each.link_bytes_per_second or 0) / 1e9:.0f}" for each in (ours, default) if each),
                "" if stock is None else "yes" if stock.digest == ours.digest else "NO",
            ]


def _lossless_rows(found: dict[tuple[str, str, str], Result]) -> Iterator[list[str]]:
    for ours in (result for result in found.values() if result.contender == LOSSLESS):
        default, stored = (found.get((ours.case, ours.size, contender)) for contender in (DEFAULT, SPILLWAY))
        yield [
            ours.case,
            ours.size,
            f"{_median(ours):.3f}",
            *(f"{_median(peer) / _median(ours):.3f} x" if peer else "" for peer in (default, stored)),
            *(_gib(ours.report[key]) for key in ("weight_bytes", "streamed_bytes_per_step")),
            f"{(ours.link_bytes_per_second or 0) / 1e9:.0f}",
            "" if default is None else "yes" if default.digest == ours.digest else "NO",
        ]


def _route_rows(case: Case, found: dict[tuple[str, str, str], Result]) -> Iterator[list[str]]:
    for size in case.latents:
        row = [found.get((case.name, size, contender)) for contender in _ROUTE_CONTENDERS]
        staged, resident = row[-1], found.get((case.resident_case or "", size, DEFAULT))
        if staged is None or staged.read_bytes_per_second is None:
            continue
        streamed, rate = staged.report["streamed_bytes_per_step"], staged.read_bytes_per_second
        floor = max(_median(resident), streamed / rate) if resident else None
        equal = len({result.digest for result in row if result}) == 1
        yield [
            size,
            *(f"{_median(result):.3f}" if result else "" for result in row),
            _gib(streamed),
            f"{rate / 1e9:.1f}",
            *((f"{floor:.3f}", f"{_median(staged) / floor:.3f} x") if floor else ("", "")),
            "" if (case.name, size, DEFAULT) not in found else "yes" if equal else "NO",
        ]


def _encoding_rows(cases: Sequence[Case], found: dict[tuple[str, str, str], Result]) -> Iterator[list[str]]:
    for case in (case for case in cases if case.beside):
        for index, size in enumerate(case.latents):
            if result := found.get((case.name, size, case.contenders[0])):
                name, contender = case.beside or ("", "")
                stock, report = found.get((name, size, contender)), result.report
                yield [
                    case.name,
                    size,
                    f"{_median(result):.3f}",
                    f"{_median(stock) / _median(result):.2f} x {name}" if stock else "",
                    *(_gib(report[key]) if report else "" for key in ("weight_bytes", "streamed_bytes_per_step")),
                    *(
                        f"{seconds:.1f} s" if seconds and not index else ""
                        for seconds in (result.encoding_seconds, result.first_step_seconds)
                    ),
                ]


def _forecast_rows(found: dict[tuple[str, str, str], Result]) -> Iterator[list[str]]:
    for basis in (each for each in found.values() if each.contender != PACKING and not each.vram_drop_bytes):
        itself = basis.case, basis.contender
        for change, (case, contender) in ({UNCHANGED: itself} | MEASURED_BY.get(itself, {})).items():
            if change in basis.forecasts and (result := found.get((case, basis.size, contender))):
                (forecast, is_shown), measured = basis.forecasts[change], _median(result)
                figures = f"{forecast:.3f}", f"{measured:.3f}", f"{forecast / measured - 1:+.1%}"
                yield [", ".join(itself), basis.size, change, *figures, "yes" if is_shown else "no"]


def _disk_rows(cases: Sequence[Case], results: Sequence[Result]) -> Iterator[list[str]]:
    for result in results:
        if result.read_bytes_per_second and any(case.from_disk and case.name == result.case for case in cases):
            nbytes, seconds, disk = result.report["disk_bytes_per_step"], _median(result), result.read_bytes_per_second
            rates = (f"{rate / 1e9:.2f}" for rate in (nbytes / seconds, disk))
            yield [
                f"{result.case}, {result.size}",
                f"{seconds:.2f} s",
                _gib(nbytes),
                *rates,
                f"{nbytes / seconds / disk:.0%}",
            ]


def _median(result: Result) -> float:
    return statistics.median(result.step_seconds[-STEPS_TIMED:])


def _peak_ram(first: Result, results: Sequence[Result]) -> int:
    return max(
        each.private_ram_bytes for each in results if (each.case, each.contender) == (first.case, first.contender)
    )


def _gib(nbytes: int) -> str:
    return f"{nbytes / _GIB:.1f} GiB"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows))
