"""Loads a model outside its forward."""

import torch

from .engine import Engine
from .loading_progress import LoadingProgress
from .marks import running_modules
from .registry import engine_of, engines_within, require_module
from .resources import Holdings
from .scope import UNWATCHED, Scope


def preload(module: torch.nn.Module, *, scope: Scope = UNWATCHED) -> None:
    """Load the model's small weights and buffers, and those of this module's other weights that the budget keeps.

    A module that is not offloaded has only its shared resources to prepare.
    """
    require_module(module, "preload")
    Holdings().take((each for each in running_modules(module) if engine_of(each) is None), scope)
    for engine in engines_within(module):
        with engine.exclusively(), engine.watched_by(scope):
            if engine.step_thread is None:  # Inside its forward, the model has been prepared.
                _load(engine, module)


def _load(engine: Engine, module: torch.nn.Module) -> None:
    engine.prepare()
    own = {weight for each in module.modules() for weight in engine.weights_of(each)}
    kept = own.intersection(engine.residents.by_rank[: engine.placement.split.residents])
    as_read = dict.fromkeys([*engine.placement.crossing, *engine.residents.by_rank])
    lacking = [weight for weight in as_read if weight in kept and not engine.residents.is_loaded(weight)]
    progress = LoadingProgress(engine.scope, lacking)
    with engine.part_of_step():
        for weight in lacking:
            engine.server.release(engine.server.acquire(weight))
            progress(weight)
