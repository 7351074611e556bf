"""Something that several modules need while they are loaded, such as a workspace or a compiled kernel."""

import contextlib
import threading
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import torch

from .registry import require_module
from .scope import UNWATCHED, Scope

Value = TypeVar("Value")

_ATTRIBUTE = "_spillway_claims"


class SharedResource(Generic[Value]):
    """`prepare(scope)` runs before the first owner loads, and `release()` after the last unloads or is dropped.

    `release` also follows a `prepare` that raised, so it must cope with half the work done.
    """

    def __init__(self, prepare: Callable[[Scope], Value], release: Callable[[], object] = lambda: None) -> None:
        self._prepare = prepare
        self._release = release
        self._holders: set[int] = set()
        self._value: list[Value] = []  # Empty while it is not prepared.
        self._lock = threading.RLock()

    def __deepcopy__(self, memo: Any) -> "SharedResource[Value]":
        return self

    @property
    def is_prepared(self) -> bool:
        return bool(self._value)

    def add_owner(self, owner: torch.nn.Module) -> None:
        self._claim_of(owner)

    def get(self, owner: torch.nn.Module) -> Value:
        """What `prepare` returned. For an owner that no engine loads, this is when it is prepared."""
        with self._lock:
            self._claim_of(owner).hold(UNWATCHED)
            return self._value[0]

    def _claim_of(self, owner: torch.nn.Module) -> "_Claim":
        require_module(owner, "add_owner")
        claims: dict[SharedResource[Any], _Claim] = owner.__dict__.setdefault(_ATTRIBUTE, {})
        if self not in claims:
            claims[self] = _Claim(self)
        return claims[self]

    def _enter(self, holder: int, scope: Scope) -> None:
        with self._lock:
            # First, so that a collection during `prepare` cannot take the last other holder and release it.
            self._holders.add(holder)
            try:
                if not self._value:
                    self._value.append(self._prepare(scope))
            except BaseException:
                self._leave(holder)
                raise

    def _leave(self, holder: int) -> None:
        with self._lock:
            if holder in self._holders:
                self._holders.remove(holder)
                if not self._holders:
                    self._value.clear()
                    self._release()


class _Claim:
    """It lives on its owner. A finalizer would keep alive a model whose own method is `prepare`."""

    def __init__(self, resource: SharedResource[Any]) -> None:
        self._resource = resource

    def __del__(self) -> None:
        self.let_go()

    def hold(self, scope: Scope) -> None:
        self._resource._enter(id(self), scope)

    def let_go(self) -> None:
        self._resource._leave(id(self))


def hold_resources(modules: Iterable[torch.nn.Module], scope: Scope) -> None:
    """All of them or, if one is interrupted, none."""
    with contextlib.ExitStack() as undo:
        for claim in _claims(modules):
            claim.hold(scope)
            undo.callback(claim.let_go)
        undo.pop_all()


def let_resources_go(modules: Iterable[torch.nn.Module]) -> None:
    """All of them, even if one's `release` raises."""
    with contextlib.ExitStack() as each:
        for claim in _claims(modules):
            each.callback(claim.let_go)


def _claims(modules: Iterable[torch.nn.Module]) -> list[_Claim]:
    return [claim for module in modules for claim in module.__dict__.get(_ATTRIBUTE, {}).values()]
