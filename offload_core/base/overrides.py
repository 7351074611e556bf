"""Methods that are set on one module in place of its class's, and that its copies do not get."""

import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .interrupts import calls_the_model


class NotCopied:
    """An attribute of an offloaded module that a copy of it goes without."""

    replaced: Any = None


class Override(NotCopied):
    """A callable in a module's `__dict__` that shadows one of its methods.

    It holds the module weakly, so that dropping the model frees its memory without a garbage collection.
    """

    def __init__(self, module: torch.nn.Module, name: str) -> None:
        self._module = weakref.ref(module)
        self._name = name
        self.replaced = module.__dict__.get(name)
        module.__dict__[name] = self

    @property
    def has_module(self) -> bool:
        return self._module() is not None

    @property
    def module(self) -> torch.nn.Module:
        module = self._module()
        if module is None:
            raise ReferenceError(f"This {self._name} has outlived its module. Keep the module while you call it.")
        return module

    @property
    def __self__(self) -> torch.nn.Module:
        """Patches take the method apart, as they would a bound one."""
        return self.module

    @property
    def __func__(self) -> Any:
        return self._original().__func__

    @property
    def __name__(self) -> str:
        return self._name

    @property
    def __signature__(self) -> inspect.Signature:
        """Libraries choose a model's arguments by looking at its forward."""
        return inspect.signature(self._original())

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the method that it shadows. A module's copy has no attributes yet, so this finds its class's."""
        return (getattr, (self.module, self._name)) if self.replaced is None else (_itself, (self.replaced,))

    def remove(self) -> None:
        """Restore the method. If other code has wrapped this since, it stays in their chain and must do nothing."""
        module = self._module()
        if module is not None and module.__dict__.get(self._name) is self:
            del module.__dict__[self._name]
            if self.replaced is not None:
                module.__dict__[self._name] = self.replaced

    @calls_the_model
    def call_original(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        module = self.module
        return getattr(type(module), self._name)(module, *args, **kwargs)

    def _original(self) -> Any:
        return self.replaced or getattr(type(self.module), self._name).__get__(self.module)


class PlainState(Override):
    """A `__getstate__` that leaves out our attributes, so that `copy` and `pickle` get a plain module."""

    def __init__(self, module: torch.nn.Module, before: Callable[[], None] | None = None) -> None:
        super().__init__(module, "__getstate__")
        self._before = before

    def __call__(self) -> Any:
        if self._before is not None:
            self._before()
        state = self.call_original((), {})
        if not isinstance(state, dict):
            return state
        plain = {name: _beneath(value) for name, value in state.items()}
        return {name: value for name, value in plain.items() if value is not None or state[name] is None}


def _beneath(value: Any) -> Any:
    if isinstance(value, types.MethodType) and isinstance(value.__self__, NotCopied):
        value = value.__self__
    while isinstance(value, NotCopied):
        value = value.replaced
    return value


def _itself(value: Any) -> Any:
    return value
