"""Tells the engine which models a job runs, in which order and how often: from its graph, and from earlier runs."""

import functools
import graphlib
import logging
import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context

from ....offload_core.facade import Controls, Job
from ..choices import MODEL_TYPES
from ..origin import Kind
from .graph import Link, Prompt, files_named_in, links_carrying, links_of, names_file, output_types, type_of

logger = logging.getLogger(__name__)

# Until a model's runs have said more. Only an encoder is known to read each weight once.
MANY_PASSES = 8

_CARRIERS = (*MODEL_TYPES, "GUIDER")
_KINDS = {"MODEL": Kind.MODEL, "CLIP": Kind.CLIP, "VAE": Kind.VAE}

_last_jobs: deque[str | None] = deque(maxlen=2)


@dataclass
class Passes:
    """How often jobs read a model's weights."""

    job_id: str | None = None  # The last job that ran it.
    in_that_job: int = 0
    in_the_one_before: int = 0

    def add(self, passes: int) -> None:
        job_id = context.prompt_id if (context := get_executing_context()) else None
        if job_id not in _last_jobs:
            _last_jobs.append(job_id)
        if job_id != self.job_id:
            self.job_id, self.in_that_job, self.in_the_one_before = job_id, 0, self.in_that_job
        self.in_that_job += passes

    @property
    def have_stopped(self) -> bool:
        """Whether a whole job has gone by without it, as when it is on a branch that is cached or switched off."""
        return self.job_id is not None and self.job_id not in _last_jobs

    def expected(self, job_id: str, kind: Kind) -> int:
        return max(self.in_that_job, self.in_the_one_before * (job_id == self.job_id)) or _usual_passes(kind)


class Use(NamedTuple):
    """A model of a graph."""

    loader: str
    kind: Kind
    readers: frozenset[str]  # The nodes that take it and do not pass it on.


def job_around(running: Any, loaded: Sequence[Any]) -> Job | None:
    """Both are `OffloadedModel`s, the most recently used first. None outside a run that a queued job makes."""
    if (context := get_executing_context()) is None or not running.is_running:
        return None
    try:
        return _job_around(running, loaded, context.prompt_id, context.node_id)
    except Exception:  # The plan only saves time, and ComfyUI checks no node that leads to no output.
        logger.warning("Spillway: could not read the job's graph, so each model plans alone.", exc_info=True)
        return None


def _job_around(running: Any, loaded: Sequence[Any], job_id: str, node_id: str) -> Job:
    graph = get_progress_state().dynprompt
    prompt = graph.get_original_prompt()
    earlier = _ancestors(prompt, graph.get_real_node_id(node_id))
    before: dict[Controls | tuple[Path, ...], int] = {}
    after: dict[Controls | tuple[Path, ...], int] = {}
    for use in uses_in(prompt):
        from_loader = [each for each in loaded if names_file(prompt[use.loader], each.name)]
        named = [each for each in from_loader if each.kind is use.kind]
        model, is_past = running if running in named else next(iter(named), None), use.readers <= earlier
        if model is None:
            # A checkpoint's size says little of any part but its diffusion model.
            if not is_past and (use.kind is Kind.MODEL or not from_loader):
                after.setdefault(tuple(map(Path, files_named_in(prompt[use.loader]))), _usual_passes(use.kind))
        elif model.passes.job_id == job_id or not (is_past or model.passes.have_stopped):
            (before if is_past else after)[model.controls] = model.passes.expected(job_id, model.kind)
    # Packs may run models that no link shows.
    before |= {
        each.controls: each.passes.expected(job_id, each.kind) for each in loaded if each.passes.job_id == job_id
    }
    models = {running.controls: running.passes.expected(job_id, running.kind)} | after | before
    models |= {each.controls: 0 for each in loaded if each.controls not in models}
    return Job([*models.items()], _files_of_next_job(loaded))


def uses_in(prompt: Prompt) -> list[Use]:
    """In the order in which the job is done with them."""

    @functools.cache
    def loaded_from(link: Link) -> frozenset[Link]:
        carried = type_of(prompt, link)
        sources = links_carrying(prompt, link[0], ["MODEL", "GUIDER"] if carried == "GUIDER" else [carried])
        return frozenset().union(*map(loaded_from, sources)) if sources else frozenset([link])

    readers: dict[Link, set[str]] = {}
    order = graphlib.TopologicalSorter({each: _sources(prompt, each) for each in prompt.keys()})  # noqa: SIM118
    try:
        node_ids = [*order.static_order()]
    except graphlib.CycleError:  # ComfyUI minds a cycle only where it leads to an output.
        return []
    for node_id in node_ids:
        outputs = {"MODEL" if each == "GUIDER" else each for each in output_types(prompt[node_id])}
        for link in links_carrying(prompt, node_id, _CARRIERS):
            for origin in loaded_from(link) if type_of(prompt, link) not in outputs else ():
                readers[origin] = readers.pop(origin, set()) | {node_id}
    return [
        Use(link[0], _KINDS.get(type_of(prompt, link), Kind.SIDE), frozenset(each)) for link, each in readers.items()
    ]


def _usual_passes(kind: Kind) -> int:
    return 1 if kind is Kind.CLIP else MANY_PASSES


def _sources(prompt: Prompt, node_id: str) -> list[str]:
    return [source for source, _ in links_of(prompt, node_id).values()]


def _ancestors(prompt: Prompt, node_id: str) -> set[str]:
    found, waiting = set[str](), [node_id]
    while waiting:
        waiting += (new := set(_sources(prompt, waiting.pop())) - found)
        found |= new
    return found


def _files_of_next_job(loaded: Sequence[Any]) -> list[Path]:
    server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
    if server is None or not (queued := server.prompt_queue.get_current_queue_volatile()[1]):
        return []
    prompt = queued[0][2]  # The queue is a heap.
    loaders = dict.fromkeys(use.loader for use in uses_in(prompt))
    unloaded = (each for each in loaders if not any(names_file(prompt[each], model.name) for model in loaded))
    return [Path(path) for loader in unloaded for path in files_named_in(prompt[loader])]
