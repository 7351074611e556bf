"""Tells the page that queued a job what each run did, for the nodes on its canvas."""

from typing import Any

from ...offload_core.facade import format_size
from ..comfyui.job_queue import running_job
from ..comfyui.running.graph import suppliers
from ..comfyui.running.model import OffloadedModel

EVENT = "spillway.outcome"


def send_outcome(server: Any, model: OffloadedModel) -> None:
    if server.client_id is None:
        return
    job, report = running_job(server), model.handle.report()
    if job is None or not report.steps:
        return
    prompt, extra, running_node = job
    text = f"{format_size(report.resident_bytes)} resident"
    text += f", {format_size(report.streamed_bytes_per_step)} streamed" if report.streamed_bytes_per_step else ""
    found = suppliers(prompt, running_node, model.kind, model.name)
    message = {
        "workflow": _workflow_id(extra),
        "nodes": {node_id: prompt[node_id]["class_type"] for node_id in found},
        "kind": model.kind.value,
        "text": text,
    }
    server.send_sync(EVENT, message, server.client_id)


def _workflow_id(extra: Any) -> str | None:
    match extra:
        case {"extra_pnginfo": {"workflow": {"id": str(workflow_id)}}}:
            return workflow_id
    return None
