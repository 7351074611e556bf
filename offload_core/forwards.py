"""The `forward`s that an offloaded module runs under: one around the model, and one around each layer."""

import copy
import inspect
import threading
import weakref
from typing import Any

import torch

from .engine import Engine
from .marks import running_modules
from .parameters import is_layer
from .tables import TakeRows, gathered, row_taker
from .weight import Weight


class _Forward:
    """Set on an instance. Hooks would be slower, and would miss a cancel, which is no `Exception`.

    It holds its module weakly, so that dropping the model frees its memory at once and not at the next collection.
    """

    def __init__(self, engine: Engine, module: torch.nn.Module) -> None:
        self._engine: Engine | None = engine
        self._module = weakref.ref(module)
        self._replaced = module.__dict__.get("forward")
        module.__dict__["forward"] = self

    @property
    def __signature__(self) -> inspect.Signature:
        """Libraries choose a model's arguments by looking at its forward."""
        module = self._module()
        return inspect.signature(self._replaced or type(module).forward.__get__(module))  # type: ignore[union-attr]

    def __deepcopy__(self, memo: Any) -> None:
        raise TypeError("An offloaded module cannot be copied. Release it first, or load the model again.")

    def remove(self) -> None:
        """If someone has wrapped this forward since, it stays in their chain and does nothing."""
        self._engine, module = None, self._module()
        if module is not None and module.__dict__.get("forward") is self:
            del module.__dict__["forward"]
            if self._replaced is not None:
                module.__dict__["forward"] = self._replaced

    def _call_original(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._replaced is not None:
            return self._replaced(*args, **kwargs)
        module = self._module()
        if module is None:
            raise ReferenceError("This forward has outlived its module. Keep the module while you call it.")
        return type(module).forward(module, *args, **kwargs)


class ModelForward(_Forward):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._engine is None:
            return self._call_original(args, kwargs)
        with self._engine.step():
            return self._call_original(args, kwargs)


class LayerForward(_Forward):
    def __init__(self, engine: Engine, module: torch.nn.Module, weight: Weight) -> None:
        super().__init__(engine, module)
        self._table: dict[str, Any] = module._parameters
        self._weight = weight
        self._label = f"spillway compute {weight.name}"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        engine = self._engine
        if engine is None:
            return self._call_original(args, kwargs)
        if engine.step_thread != threading.get_ident():
            if engine.step_thread is not None:
                return self._call_beside_step(args, kwargs)
            with engine.part_of_step():
                return self(*args, **kwargs)
        placeholder = self._table["weight"]
        if placeholder is not engine.parameters.placeholders[self._weight]:
            return self._call_original(args, kwargs)  # Someone has put in a weight of their own.
        lease = engine.server.acquire(self._weight)
        engine.backend.push_range(self._label)
        try:
            kept = torch.is_grad_enabled() and _autograd_keeps(lease.tensor, args)
            self._table["weight"] = lease.tensor.clone() if kept else lease.tensor
            return lease.outlast(self._call_original(args, kwargs))
        finally:
            self._table["weight"] = placeholder
            engine.backend.pop_range()
            engine.server.release(lease)

    def _call_beside_step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Another thread is in a step and may be waiting for this call, so share nothing with it."""
        twin: Any = copy.copy(self._module())
        twin._parameters = {**self._table, "weight": self._weight.read()}
        return type(twin).forward(twin, *args, **kwargs)


class TableForward(_Forward):
    """Runs the layer's own forward on just the rows that are asked for."""

    def __init__(self, engine: Engine, module: torch.nn.Module, weight: Weight, take_rows: TakeRows) -> None:
        super().__init__(engine, module)
        self._weight = weight
        self._take_rows = take_rows

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        engine, weight = self._engine, self._weight
        twin: Any = copy.copy(self._module())
        # A table that is needed whole is plugged in, in place of its placeholder.
        if engine is None or twin._parameters["weight"] is not engine.parameters.placeholders[weight]:
            return self._call_original(args, kwargs)
        if not (args and engine.parameters.is_looked_up(weight)):
            return self._call_original(args, kwargs)
        rows, positions = gathered(weight, self._take_rows, args[0])
        twin._parameters = {**twin._parameters, "weight": rows}
        twin.padding_idx = None  # It matters only to gradients, and may lie past the last of these rows.
        return type(twin).forward(twin, positions, *args[1:], **kwargs)


class RefusedForward(_Forward):
    def __init__(self, engine: Engine, module: torch.nn.Module, name: str) -> None:
        super().__init__(engine, module)
        self._name = name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._engine is None:
            return self._call_original(args, kwargs)
        raise RuntimeError(f"{self._name} was called, but it or a module around it is marked with never_runs().")


def _autograd_keeps(weight: torch.Tensor, args: tuple[Any, ...]) -> bool:
    """A backward pass would read the weight long after the engine has reused its memory."""
    return any(isinstance(each, torch.Tensor) and each.requires_grad for each in (weight, *args))


def install_forwards(engine: Engine, root: torch.nn.Module, entry: torch.nn.Module) -> list[_Forward]:
    """Returns them outermost first, the order in which to remove them."""
    forwards: list[_Forward] = []
    for module in filter(is_layer, root.modules()):
        weight = engine.parameters.weight_at[id(module._parameters), "weight"]
        if weight in engine.residents.rank:
            forwards.append(LayerForward(engine, module, weight))
        elif weight in engine.parameters.tables and (take_rows := row_taker(module)):
            forwards.append(TableForward(engine, module, weight, take_rows))
    running = set(running_modules(root))
    unused = [(name, module) for name, module in root.named_modules(prefix=engine.name) if module not in running]
    refused = [RefusedForward(engine, module, name) for name, module in unused]
    return [ModelForward(engine, entry), *refused, *forwards]
