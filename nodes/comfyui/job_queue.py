"""ComfyUI's queue of jobs, which its server keeps."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class RunningJob(NamedTuple):
    prompt: Mapping[str, Any]
    extra_data: Any
    node_id: str


def running_job(server: Any) -> RunningJob | None:
    running, _ = server.prompt_queue.get_current_queue_volatile()
    return RunningJob(running[0][2], running[0][3], server.last_node_id) if running else None


def has_jobs(server: Any) -> bool:
    return bool(server.prompt_queue.get_tasks_remaining())


def replace_outdated_nodes(server: Any, prompt: Mapping[str, Any]) -> None:
    """In place, as ComfyUI does to each job that is queued."""
    server.node_replace_manager.apply_replacements(prompt)
