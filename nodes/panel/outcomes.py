"""What each model's latest run did, kept by workflow and node for the lines on the canvas."""

import itertools
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..comfyui.origin import Kind
from ..comfyui.running.model import offloaded_models
from .supply import Supplier, Supply

MOST_LINES = 4096
_MOST_JOBS = 4096


class _Owner(NamedTuple):
    """A workflow or, until a page has said whose the job is, that page."""

    workflow: str | None = None
    client_id: str | None = None


class _Key(NamedTuple):
    owner: _Owner
    node_id: str
    kind: Kind


class _Line(NamedTuple):
    job_id: str
    model_id: int
    node: Supplier
    text: str
    is_error: bool


class Outcomes:
    """Safe from any thread. The oldest lines give way.

    A workflow's own id would not do as its key, since its copies share it. So pages name the workflow of their jobs.
    """

    def __init__(self) -> None:
        self._lines: dict[_Key, _Line] = {}
        self._workflows: dict[str, frozenset[str]] = {}  # By job: the one that queued it, and what that was saved as.
        self._lock = threading.Lock()

    def workflows_of(self, job_id: str) -> list[str]:
        return sorted(self._workflows.get(job_id, ()))

    def claim(self, client_id: str, workflow: str, job_ids: Iterable[str]) -> None:
        """The page's jobs that belong to no workflow yet, finished ones too, are this one's."""
        with self._lock:
            for job_id in job_ids:
                self._workflows.setdefault(job_id, frozenset([workflow]))
            unclaimed = {key: self._lines.pop(key) for key in [*self._lines] if key.owner.client_id == client_id}
            for key, line in unclaimed.items():
                for name in self._workflows.setdefault(line.job_id, frozenset([workflow])):
                    self._put(key._replace(owner=_Owner(name)), line)
            _drop_oldest(self._workflows, _MOST_JOBS)

    def copy(self, workflow: str, to: str, keep: bool) -> None:
        """`to` gets the workflow's lines and jobs, running ones too, in place of its own. Without `keep` they move."""
        gone = {to} if keep else {to, workflow}
        with self._lock:
            for job_id, names in self._workflows.items():
                self._workflows[job_id] = (names - gone) | ({to} if workflow in names else set())
            copies = {key: line for key, line in self._lines.items() if key.owner.workflow == workflow}
            self._lines = {key: line for key, line in self._lines.items() if key.owner.workflow not in gone}
            for key, line in copies.items():
                self._put(key._replace(owner=_Owner(to)), line)

    def note(self, job_id: str, client_id: str, model_id: int, supply: Supply, text: str, blamed: str | None) -> None:
        """With a node to blame, `text` is an error, and for that node alone."""
        with self._lock:
            names = self._workflows.get(job_id)
            owners = [_Owner(client_id=client_id)] if names is None else [_Owner(name) for name in names]
            for owner, (node_id, node) in itertools.product(owners, supply.nodes.items()):
                if blamed in (None, node_id):
                    self._put(_Key(owner, node_id, supply.kind), _Line(job_id, model_id, node, text, bool(blamed)))

    def shown(self, workflow: str) -> list[dict[str, Any]]:
        with self._lock:
            lines = {key: line for key, line in self._lines.items() if key.owner.workflow == workflow}
        holding = {model.id for model in offloaded_models() if model.controls.held_bytes}
        # A node that its model's latest job passed by has nothing to say.
        latest_jobs = {line.model_id: line.job_id for line in lines.values()}
        return [
            {
                "node": key.node_id,
                "kind": key.kind.value,
                "class_type": line.node.class_type,
                "values": line.node.values,
                "text": _wording(line, line.model_id in holding),
                "is_error": line.is_error,
                "is_held": line.model_id in holding,
            }
            for key, line in lines.items()
            if line.job_id == latest_jobs[line.model_id]
        ]

    def _put(self, key: _Key, line: _Line) -> None:
        self._lines.pop(key, None)
        self._lines[key] = line
        _drop_oldest(self._lines, MOST_LINES)


def _wording(line: _Line, is_held: bool) -> str:
    if line.node.is_overridden:
        return "Overridden by a later node"
    return line.text if is_held or line.is_error else f"Freed. Ran with {line.text}"


def _drop_oldest(entries: dict[Any, Any], most: int) -> None:
    while len(entries) > most:
        del entries[next(iter(entries))]
