"""ComfyUI's queue of jobs, which its server keeps."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context


class RunningJob(NamedTuple):
    id: str
    prompt: Mapping[str, Any]
    node_id: str


def running_job(server: Any) -> RunningJob | None:
    running, _ = server.prompt_queue.get_current_queue_volatile()
    if not running:
        return None
    # The server notes the node only for a job that names its client. A side model's run ends after its node's context.
    context, prompt = get_executing_context(), get_progress_state().dynprompt
    node_id = server.last_node_id if context is None else prompt.get_display_node_id(context.node_id)
    return RunningJob(running[0][1], running[0][2], node_id)


def unfinished_jobs_of(server: Any, client_id: str) -> list[str]:
    running, queued = server.prompt_queue.get_current_queue_volatile()
    return [job[1] for job in (*running, *queued) if job[3].get("client_id") == client_id]


def start_and_end_of(server: Any, job_id: str) -> tuple[float, float] | None:
    """By `time.time`. None while the job runs, and once the history has been cleared."""
    status = server.prompt_queue.get_history(job_id, map_function=lambda entry: entry["status"]).get(job_id)
    moments = [details["timestamp"] / 1000 for _, details in status["messages"]] if status else []
    return (min(moments), max(moments)) if moments else None


def has_jobs(server: Any) -> bool:
    return bool(server.prompt_queue.get_tasks_remaining())


def replace_outdated_nodes(server: Any, prompt: Mapping[str, Any]) -> None:
    """In place, as ComfyUI does to each job that is queued."""
    server.node_replace_manager.apply_replacements(prompt)


def put_handler_last(server: Any, handler: object) -> None:
    """It runs as the server starts, which an error here would prevent."""
    getattr(server, "on_prompt_handlers", []).sort(key=lambda each: each is handler)
