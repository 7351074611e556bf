"""The last finished job that ran a model on Spillway, as the panel shows it."""

from typing import Any

from ..comfyui.job_queue import start_and_end_of
from ..comfyui.running.model import offloaded_models
from .jobs import Run
from .recorder import Recorder
from .verdict import verdict_on


def last_job(server: Any, recorder: Recorder, may_take_all: bool) -> dict[str, Any] | None:
    for job in reversed([*recorder.jobs]):
        if (job.runs or job.refusal) and (span := start_and_end_of(server, job.id)):
            started, ended = span
            models = {model.id: model for model in offloaded_models()}
            cause, advice = verdict_on(job, ended - started, models, may_take_all)
            return {
                "id": job.id,
                "workflows": recorder.outcomes.workflows_of(job.id),
                "seconds": ended - started,
                "runs": [_row(run, started) for run in sorted(job.runs, key=lambda run: run.times.started)],
                "runs_left_out": job.runs_left_out,
                "cause": cause,
                "advice": advice.text,
                "change": advice.change,
            }
    return None


def _row(run: Run, job_started: float) -> dict[str, Any]:
    started = max(job_started, run.times.started)
    return {
        "model": run.model_id,
        "name": run.report.name,
        "kind": run.kind.value,
        "start": started - job_started,
        "seconds": run.times.ended - started,
        "disk_bytes": run.times.disk_bytes,
        **run.phases._asdict(),
    }
