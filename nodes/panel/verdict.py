"""What limited a job, and the one change that would help it most."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...offload_core.facade import UNENCODED, Limit, Outlook, Remedy, best_remedy
from ..comfyui.origin import Kind
from ..comfyui.running.model import OffloadedModel
from .jobs import JobRecord, Refusal, Run
from .supply import Supply

LIMITS = {Limit.COMPUTE: "compute", Limit.LINK: "the link", Limit.STAGING: "RAM", Limit.DISK: "the disk"}
_LOADING, _OTHER_NODES = "loading", "other nodes"
_SPENT_ON = {
    "compute": "computing",
    "the link": "waiting for weights to reach the card",
    "RAM": "waiting for weights that are not in locked RAM",
    "the disk": "waiting for weights from disk",
    _LOADING: "loading models. The next job skips that for those that stay loaded",
    _OTHER_NODES: "loaders, other nodes and models that ComfyUI runs itself",
}
# Shares of the job. Any job computes, so a wait is its limit well before it takes longer than that.
_NOTICEABLE_WAIT = 0.1
_SMALLEST_SAVING = 0.02


class Advice(NamedTuple):
    text: str
    change: dict[str, Any] | None = None  # What the page's Apply button does.
    saved_seconds: float = 0.0


class Verdict(NamedTuple):
    cause: str
    advice: Advice


def verdict_on(job: JobRecord, seconds: float, models: Mapping[int, OffloadedModel], may_take_all: bool) -> Verdict:
    """`models` are those that are still loaded. `may_take_all` is whether that switch can be turned on."""
    if job.refusal is not None:
        return Verdict(job.refusal.message, _mending(job.refusal))
    endings = {run.model_id: run.ending for run in job.runs if run.model_id in models}
    outlooks = {key: found for key, end in endings.items() if (found := models[key].controls.insight.outlook(end))}
    spent = _seconds_by_limit(job, seconds, outlooks)
    limit = max(spent.keys() - {"compute", _OTHER_NODES}, key=spent.__getitem__)
    if spent[limit] < _NOTICEABLE_WAIT * seconds or spent[limit] < spent[_OTHER_NODES]:
        limit = max(("compute", _OTHER_NODES), key=spent.__getitem__)
    cause = f"Bound by {limit}: {_time(spent[limit])} of {_time(seconds)} went to {_SPENT_ON[limit]}."
    best = max(_advice_by_model(job, models, outlooks), key=lambda each: each.saved_seconds, default=None)
    if limit == _OTHER_NODES and job.has_stock_models and may_take_all:
        text = "Turn on Use Spillway for all models, so that it plans the others too. The picture stays the same."
        return Verdict(cause, Advice(text, {"setting": "all_models", "value": True}))
    if best is not None and best.saved_seconds >= _SMALLEST_SAVING * seconds:
        return Verdict(cause, best)
    return Verdict(cause, Advice(_without_a_change(limit, has_forecasts=bool(outlooks))))


def _seconds_by_limit(job: JobRecord, seconds: float, outlooks: Mapping[int, Outlook]) -> dict[str, float]:
    spent: dict[str, float] = defaultdict(float)
    covered = until = 0.0
    for run in sorted(job.runs, key=lambda run: run.times.started):
        (reading, waiting, computing), times = run.phases, run.times
        is_from_disk = 2 * times.disk_bytes > run.report.loaded_bytes > 0
        spent[LIMITS[Limit.DISK] if is_from_disk else _LOADING] += reading
        spent[LIMITS[_waited_for(run, outlooks.get(run.model_id))]] += waiting
        spent[LIMITS[Limit.COMPUTE]] += computing
        covered += max(0.0, times.ended - max(until, times.started))  # A ControlNet's run lies within its sampler's.
        until = max(until, times.ended)
    spent[_OTHER_NODES] = max(0.0, seconds - covered)
    return spent


def _waited_for(run: Run, outlook: Outlook | None) -> Limit:
    if outlook is not None:
        return Limit.LINK if outlook.limit is Limit.COMPUTE else outlook.limit
    return Limit.DISK if run.report.disk_bytes_per_step else Limit.LINK


def _advice_by_model(
    job: JobRecord, models: Mapping[int, OffloadedModel], outlooks: Mapping[int, Outlook]
) -> Iterator[Advice]:
    steps = Counter[int]()
    for run in job.runs:
        steps[run.model_id] += run.times.steps
    for model_id, run in {run.model_id: run for run in job.runs if run.model_id in outlooks}.items():
        model, outlook = models[model_id], outlooks[model_id]
        # Quantizing what is quantized already would add the two errors.
        is_exact = model.controls.insight.encoding() in (UNENCODED, "lossless")
        may_convert = run.kind is not Kind.SIDE
        if remedy := best_remedy(outlook, run.headroom, may_convert and is_exact, may_convert):
            now = outlook.point().seconds
            change = _change(run.supply, remedy.setting, remedy.value)
            yield Advice(_wording(model.name, remedy, now), change, steps[model_id] * (now - remedy.expected.seconds))


def _wording(model_name: str, remedy: Remedy, now: float) -> str:
    seconds, is_trusted = remedy.expected
    forecast = f" Expect a step of {_time(seconds)}, from {_time(now)}." * is_trusted
    picture = "This changes the picture." if remedy.is_lossy else "The picture stays the same."
    once = " The first job converts the model, which takes a while." * (remedy.setting in ("weights", "compute"))
    return f"Set {remedy.setting} to {remedy.value} for {model_name}.{forecast} {picture}{once}"


def _mending(refusal: Refusal) -> Advice:
    value = refusal.least if refusal.setting == "vram" else "auto"
    return Advice(f"Set {refusal.setting} to {value}.", _change(refusal.supply, refusal.setting, value))


def _change(supply: Supply, setting: str, value: str) -> dict[str, Any] | None:
    """On the budget node that holds or else on a new one, after the loader's output of that type."""
    change = {"setting": setting, "value": value}
    if supply.budget_node is not None:
        return change | {"node": supply.budget_node}
    return change | {"after": supply.loader, "type": supply.kind.name} if supply.loader else None


def _without_a_change(limit: str, has_forecasts: bool) -> str:
    if limit in (LIMITS[Limit.STAGING], LIMITS[Limit.DISK]):
        return "More free RAM would help, or a faster disk. What stays in RAM is not read again."
    if has_forecasts or limit == _OTHER_NODES:
        return "No setting of Spillway's would shorten the job."
    return "Advice needs a loaded model whose last two steps had this job's size, with this tab open."


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.095 else f"{seconds * 1000:.0f} ms"
