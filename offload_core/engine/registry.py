"""Which engine runs a module. It holds neither of the two alive."""

import weakref

import torch

from .engine import Engine

_engines: "weakref.WeakKeyDictionary[torch.nn.Module, weakref.ref[Engine]]" = weakref.WeakKeyDictionary()


def register(root: torch.nn.Module, engine: Engine) -> None:
    _engines.update(dict.fromkeys(root.modules(), weakref.ref(engine)))


def unregister(engine: Engine) -> None:
    """Modules that the model has lost since are forgotten too."""
    for module in (key() for key in _engines.keyrefs()):
        if module is not None and engine_of(module) is engine:
            del _engines[module]


def engine_of(module: torch.nn.Module) -> Engine | None:
    reference = _engines.get(module)
    return None if reference is None else reference()


def engines_within(module: torch.nn.Module) -> list[Engine]:
    return list(dict.fromkeys(filter(None, map(engine_of, module.modules()))))
