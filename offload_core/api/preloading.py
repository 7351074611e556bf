"""Loads a model outside its forward."""

import torch

from ..base.errors import require_module
from ..base.scope import UNWATCHED, Scope
from ..engine.registry import engine_of, engines_within
from ..model.marks import running_modules
from ..model.resources import Holdings


def preload(module: torch.nn.Module, *, scope: Scope = UNWATCHED) -> None:
    """Load the model's small weights and buffers, and those of this module's other weights that the budget keeps.

    A module that is not offloaded has only its shared resources to prepare.
    """
    require_module(module, "preload")
    Holdings().take((each for each in running_modules(module) if engine_of(each) is None), scope)
    for engine in engines_within(module):
        with engine.turn.unless_stalled() as has_turn:
            if has_turn and engine.turn.step_thread is None:  # In a step, the model has been prepared.
                with engine.turn.watched_by(scope):
                    engine.steps.preload({weight for each in module.modules() for weight in engine.weights_of(each)})
