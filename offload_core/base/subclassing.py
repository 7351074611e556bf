"""Helpers for tensor subclasses that have no storage of their own."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

ALIASING_OPS = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)

_MOST_EXPOSED = 8
# Each with its owner and the thread that asked, the oldest first.
_exposed: dict[int, tuple["weakref.ref[Any]", int, torch.Tensor]] = {}
_threads_in_steps: list[int] = []


class ServesCopies(torch.Tensor):
    """A tensor subclass that answers `data_ptr`, `numpy` and other calls that bypass torch's dispatcher."""

    def _owned(self) -> torch.Tensor:
        """The values, for the caller to keep."""
        raise NotImplementedError

    def _exposed(self) -> torch.Tensor:
        """The values, kept for long enough that a kernel can be given their address."""
        raise NotImplementedError

    def _assign(self, values: torch.Tensor) -> None:
        """`tensor.data = values`."""
        raise NotImplementedError

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if values is not self:
            self._assign(values)

    def set_(self, source: Any = None, *geometry: Any, **named: Any) -> Any:
        if geometry or named or not isinstance(source, torch.Tensor):
            raise RuntimeError("An offloaded or quantized weight can be set to a tensor, and not to a storage.")
        self.data = source
        return self

    def data_ptr(self) -> int:
        return self._exposed().data_ptr()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._exposed().__dlpack__(*args, **kwargs)

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._exposed().untyped_storage()

    def numpy(self, *, force: bool = False) -> Any:
        values = self._owned().numpy(force=force)
        values.flags.writeable = False  # A write to this copy would be lost.
        return values

    def tolist(self) -> Any:
        return self._owned().tolist()

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return same_role(self._owned(), self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return same_role(self._owned(), self).__reduce_ex__(protocol)


def same_role(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The values as a parameter, if `like` is one."""
    return torch.nn.Parameter(values, like.requires_grad) if isinstance(like, torch.nn.Parameter) else values


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """What nn.Parameter does for a tensor subclass, less its detach."""
    tensor.__dict__["_is_param"] = True


def keep_exposed(owner: object, values: torch.Tensor) -> None:
    """Keep a copy whose address has been handed out, until its owner goes or several others have been."""
    key = id(values)
    _exposed[key] = weakref.ref(owner, lambda _: _exposed.pop(key, None)), threading.get_ident(), values
    for oldest in list(_exposed)[:-_MOST_EXPOSED]:
        _exposed.pop(oldest, None)


def drop_exposed(device: torch.device) -> None:
    """Free the kept copies, but for those of another thread's step, which may be about to launch its kernel."""
    for key, (_, thread, values) in list(_exposed.items()):
        if values.device == device and (thread == threading.get_ident() or thread not in _threads_in_steps):
            _exposed.pop(key, None)


@contextlib.contextmanager
def exposing(device: torch.device) -> Iterator[None]:
    """Wrap a step in this, so that other threads leave alone the copies whose addresses it hands out."""
    drop_exposed(device)
    _threads_in_steps.append(threading.get_ident())
    try:
        yield
    finally:
        _threads_in_steps.remove(threading.get_ident())


def written_tensors(func: Any, args: Any, kwargs: Any) -> Iterator[Any]:
    """The arguments that an op changes in place."""
    if func._schema.is_mutable:
        for position, argument in enumerate(func._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                yield from tree_leaves(args[position] if position < len(args) else kwargs.get(argument.name))
