"""Notes each model's run as it ends, on the job's thread: for the lines on nodes, and for the job's timeline."""

from collections import deque
from typing import Any

from ...offload_core.facade import BudgetTooSmallError, format_size
from ..comfyui.job_queue import running_job
from ..comfyui.running.model import OffloadedModel, offloaded_models
from .jobs import JobRecord, Refusal, Run
from .outcomes import Outcomes
from .supply import Supply, has_stock_models

EVENT = "spillway.outcome"


class Recorder:
    def __init__(self, server: Any) -> None:
        self.outcomes = Outcomes()
        self.jobs: deque[JobRecord] = deque(maxlen=2)  # The latest may still be running.
        self._server = server

    def note_run(self, model: OffloadedModel) -> None:
        for each in _with_those_within(model):
            times = each.controls.insight.take_times()
            if times is None or (found := self._job_and_supply(each)) is None:
                continue
            (job, supply), report = found, each.handle.report()
            headroom = each.controls.insight.headroom()
            if not supply.limits_vram:  # Then a flag has, or a side model's share.
                headroom = headroom._replace(vram_bytes=None)
            job.add(Run(each.id, each.kind, times, report, headroom, supply, each.controls.insight.moment()))
            if report.steps:
                streamed = report.streamed_bytes_per_step
                text = f"{format_size(report.resident_bytes)} resident"
                self._show(job, each, supply, text + f", {format_size(streamed)} streamed" * bool(streamed))

    def note_failure(self, model: OffloadedModel, error: BaseException) -> None:
        for each in _with_those_within(model):
            each.controls.insight.take_times()  # Or they would count for the next run.
        if isinstance(error, BudgetTooSmallError) and error.model_name == model.name:
            self._note_refusal(model, error)

    def _note_refusal(self, model: OffloadedModel, error: BudgetTooSmallError) -> None:
        if error.setting is None or (found := self._job_and_supply(model)) is None:
            return
        (job, supply), least = found, format_size(error.minimum_bytes, round_up=True)
        if supply.budget_node is not None:
            job.refusal = Refusal(str(error), error.setting, least, supply)
            text = f"vram must be at least {least}" if error.setting == "vram" else f"keep_free must leave it {least}"
            self._show(job, model, supply, text, blamed=supply.budget_node)

    def _job_and_supply(self, model: OffloadedModel) -> tuple[JobRecord, Supply] | None:
        if (running := running_job(self._server)) is None:
            return None
        job_id, prompt, node_id = running
        if not self.jobs or self.jobs[-1].id != job_id:
            self.jobs.append(JobRecord(job_id, self._server.client_id, has_stock_models(prompt)))
        return self.jobs[-1], Supply.of(prompt, node_id, model.kind, model.name)

    def _show(
        self, job: JobRecord, model: OffloadedModel, supply: Supply, text: str, blamed: str | None = None
    ) -> None:
        if job.client_id is not None:
            self.outcomes.note(job.id, job.client_id, model.id, supply, text, blamed)
            message = {"job": job.id, "nodes": [*supply.nodes], "text": text, "blamed": blamed}
            self._server.send_sync(EVENT, message, job.client_id)


def _with_those_within(model: OffloadedModel) -> list[OffloadedModel]:
    return [model, *(each for each in offloaded_models() if each.kind is model.kind and steps_within(each, model))]


def steps_within(model: OffloadedModel, other: OffloadedModel) -> bool:
    """Whether it has been called in the other's run without one of its own, as a guider's second model is."""
    own, others = model.controls.insight.times, other.controls.insight.times
    if model.is_running or not other.is_running or own is None or others is None:
        return False
    return own.started >= others.started
