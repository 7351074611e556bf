"""All that the panel shows at one moment."""

import dataclasses
from typing import Any

from ...offload_core.facade import AUTO, Outlook, Report, Size, format_size
from ..comfyui.all_models.taking import left_alone
from ..comfyui.running.model import OffloadedModel, offloaded_models
from ..comfyui.running.overview import pools
from ..preferences import Preferences
from .recorder import Recorder, steps_within
from .timeline import last_job
from .verdict import LIMITS


def status_of(model: OffloadedModel, report: Report) -> dict[str, Any]:
    return {**dataclasses.asdict(report), "id": model.id, "kind": model.kind.value}


def snapshot(server: Any, recorder: Recorder, preferences: Preferences) -> dict[str, Any]:
    # In the order of loading, so that nothing moves under the pointer when another model runs.
    reports = [(model, model.handle.report()) for model in sorted(offloaded_models(), key=lambda model: model.id)]
    may_take_all = not preferences.all_models and "all_models" not in preferences.shown()["variables"]
    return {
        "job": last_job(server, recorder, may_take_all),
        "pools": [pool._asdict() for pool in pools(reports)],
        "models": [_model(*each) for each in reports],
        "left_to_comfyui": left_to_comfyui(),
    }


def left_to_comfyui() -> list[dict[str, str]]:
    return [{"name": name, "reason": reason} for name, reason in left_alone()]


def _model(model: OffloadedModel, report: Report) -> dict[str, Any]:
    insight = model.controls.insight
    outlook = insight.outlook()
    return {
        **status_of(model, report),
        "encoding": insight.encoding(),
        "budget_is_auto": insight.budget_is_auto,
        "keep_free": _typed(insight.budget.keep_free),
        "ram": _typed(insight.budget.ram),
        "running": model.is_running or any(steps_within(model, other) for other in offloaded_models()),
        "freeing": sorted(memory.value for memory in model.asked_to_free.copy()),
        "layers": [(name, nbytes, place.value) for name, nbytes, place in insight.layers()],
        "outlook": outlook and _outlook(outlook),
    }


def _typed(size: Size) -> str:
    if size == AUTO:
        return "auto"
    return format_size(size.nbytes or 0) if size.share is None else f"{float(size.share) * 100:g}%"


def _outlook(outlook: Outlook) -> dict[str, Any]:
    (points, enough), current = outlook.curve(), outlook.point()
    # Beyond the whole model, more budget changes nothing.
    current = current._replace(budget_bytes=min(current.budget_bytes, points[-1].budget_bytes))
    return {
        "limit": LIMITS[outlook.limit],
        "is_trusted": all(outlook.with_vram(point.budget_bytes).is_trusted for point in points),
        "curve": [point._asdict() for point in sorted({*points, current})],
        "current": current._asdict(),
        "enough": enough._asdict(),
    }
