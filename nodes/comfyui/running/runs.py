"""What a sampler, a text encoder and a VAE have in common: a run under a clone's settings, made of steps."""

import contextlib
import logging
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import comfy.model_management
import torch

from ....offload_core.facade import Override, format_size
from ..progress import watched_by_comfyui
from ..reloading import reloading_if_a_file_changed
from ..settings import AfterUse, Memory
from .capped import Capped
from .job import MANY_PASSES
from .model import OffloadedModel, held_model
from .neighbours import SetAside, unload_clones
from .patcher import SpillwayPatcher

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

after_each_run: list[Callable[[OffloadedModel], None]] = []
after_each_failure: list[Callable[[OffloadedModel, BaseException], None]] = []


@contextlib.contextmanager
def running(
    patcher: Any, workload: Hashable, activation_bytes: int, is_companion: bool = False, passes: int = MANY_PASSES
) -> Iterator[None]:
    """`workload` is what the activations mostly depend on. Their estimate stands until a step has measured them.

    `passes` is how often the run will read each weight.
    """
    if isinstance(patcher, SpillwayPatcher):
        run = _on_engine(patcher, workload, activation_bytes, is_companion, passes)
        with reloading_if_a_file_changed(patcher.origin.is_adopted), run:
            yield
        return
    try:
        yield
    finally:
        if isinstance(patcher, Capped) and patcher.settings.after_use.frees:
            unload_clones(patcher)


@contextlib.contextmanager
def _on_engine(
    patcher: SpillwayPatcher, workload: Hashable, activation_bytes: int, is_companion: bool, passes: int
) -> Iterator[None]:
    offloaded = patcher.offloaded
    if offloaded.is_running:
        yield
        return
    offloaded.follow_device(patcher)
    offloaded.passes.add(passes)
    offloaded.share_bytes = None
    offloaded.neighbours = neighbours = SetAside(patcher, is_companion)
    try:
        with offloaded.handle.run(watched_by_comfyui(), workload, activation_bytes):
            yield
        tell_listeners(offloaded)
    except BaseException as error:
        tell_listeners(offloaded, error)
        raise
    finally:
        offloaded.neighbours = None
        neighbours.put_back()
        put_to_rest(offloaded, patcher.settings.after_use)


def put_to_rest(offloaded: OffloadedModel, after_use: AfterUse) -> None:
    offloaded.asked_to_free |= after_use.frees
    if offloaded.unload_was_put_off:
        offloaded.asked_to_free.add(Memory.VRAM)
    offloaded.rest()
    offloaded.free_as_asked()


def tell_listeners(offloaded: OffloadedModel, *error: BaseException) -> None:
    listeners: list[Any] = after_each_failure if error else after_each_run
    for listener in listeners:
        try:
            listener(offloaded, *error)
        except Exception:  # They only show things, which is never worth a finished run.
            logger.exception("Spillway: could not show the outcome of %s in the page.", offloaded.name)


def retrying(offloaded: OffloadedModel, attempt: Callable[[], Result]) -> Result:
    """Make room and try again for as long as memory runs out. The attempt must leave its inputs as they were."""
    while True:
        try:
            return attempt()
        except Exception as error:
            if offloaded.controls.is_in_step or not comfy.model_management.is_oom(error):
                raise
            if not any(each.controls.give_way() for each in (offloaded, *offloaded.companions)):
                report = offloaded.handle.report()
                minimum = format_size(report.minimum_bytes, round_up=True)
                raise torch.OutOfMemoryError(
                    f"{report.name} is down to its smallest budget, {minimum}, and the step still does not fit. "
                    "Use a smaller image or batch, or close other programs."
                ) from error
        # Only here, outside the handler, has the traceback let go of the failed step's activations.
        comfy.model_management.soft_empty_cache()
        logger.info("Spillway: out of memory, so the step runs again with fewer weights resident.")


class StepMethod(Override):
    """Makes one step of a method that ComfyUI calls in place of `forward`."""

    def __init__(self, model: torch.nn.Module, name: str, traced: bool = True) -> None:
        super().__init__(model, name)
        self._traced = traced

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        def call() -> Any:
            # Some encoders pop entries from their tokens, and a second attempt needs them too.
            return self.call_original(tuple(dict(each) if type(each) is dict else each for each in args), kwargs)

        if held := held_model(self.module):
            held.give_back_if_stock_has_loaded()
        if (offloaded := held_model(self.module)) is None:
            return call()
        return retrying(offloaded, lambda: offloaded.controls.call_as_step(call, self._traced))
