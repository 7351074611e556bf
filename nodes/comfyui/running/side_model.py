"""A side model that a node calls by itself, such as an upscaler: each call is a step, until the node ends."""

import logging
import weakref
from typing import Any

import comfy.model_management
import torch
from comfy_execution.progress import ProgressHandler, add_progress_handler
from torch.utils._pytree import tree_leaves, tree_map_only

from ....offload_core.facade import GIB, Override, Scope
from ..reloading import reloading_if_a_file_changed
from .model import OffloadedModel, held_model
from .runs import put_to_rest, retrying, tell_listeners

logger = logging.getLogger(__name__)

# ComfyUI has made room for the node's own estimate. Running out of memory corrects one that is too low.
_USUAL_ACTIVATION_BYTES = GIB // 2


class SideForward(Override):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model, "forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if held := held_model(self.module):
            held.give_back_if_stock_has_loaded()
        offloaded = held_model(self.module)
        if offloaded is None or offloaded.is_running or offloaded.controls.is_in_step:
            return self.call_original(args, kwargs)
        add_progress_handler(_AtEndOfNode(offloaded))
        spare, unused = _copied((args, kwargs)), [(args, kwargs)]  # A failed attempt may have changed its inputs.
        shapes = tuple(tuple(each.shape) for each in tree_leaves(spare) if isinstance(each, torch.Tensor))
        scope = Scope(check=comfy.model_management.throw_exception_if_processing_interrupted)
        with (
            reloading_if_a_file_changed(offloaded.origin.is_adopted),
            offloaded.controls.run(scope, shapes, _USUAL_ACTIVATION_BYTES),
        ):
            return retrying(offloaded, lambda: self.call_original(*(unused.pop() if unused else _copied(spare))))


def end_with_its_node(patcher: Any, *_: Any) -> None:
    """A callback for loading. Some nodes call a model's parts, and never its forward, as after `prepare_decode`."""
    if (offloaded := held_model(patcher.model)) is not None and not offloaded.is_running:
        add_progress_handler(_AtEndOfNode(offloaded))


class _AtEndOfNode(ProgressHandler):
    """ComfyUI keeps one handler of each name, until the next job starts."""

    def __init__(self, offloaded: OffloadedModel) -> None:
        super().__init__(f"spillway {offloaded.id}")
        self._offloaded = weakref.ref(offloaded)

    def finish_handler(self, *_: Any) -> None:
        self.disable()
        if (offloaded := self._offloaded()) is None or offloaded.controls.is_released:
            return
        try:
            if (report := offloaded.handle.report()).steps:
                logger.info("Spillway: %s", report)
            tell_listeners(offloaded)
            put_to_rest(offloaded, offloaded.after_use)
        except Exception:  # ComfyUI calls this outside any node, where an error would end its worker.
            logger.exception("Spillway: could not free %s after its use.", offloaded.name)


def _copied(inputs: Any) -> Any:
    return tree_map_only(torch.Tensor, torch.clone, inputs)
