"""Something that several modules need while they are loaded, such as a workspace or a compiled kernel."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import torch

from ..base.errors import require_module
from ..base.scope import UNWATCHED, Scope

Value = TypeVar("Value")

_ATTRIBUTE = "_spillway_claims"


class SharedResource(Generic[Value]):
    """`prepare(scope)` runs before the first owner loads, and `release()` after the last unloads or is dropped.

    `release` also follows a `prepare` that raised, so it must cope with half the work done. Neither may call one of the
    resource's own owners, nor a model that has one.
    """

    def __init__(self, prepare: Callable[[Scope], Value], release: Callable[[], object] | None = None) -> None:
        self._prepare = prepare
        self._release = release
        self._holders: set[int] = set()
        self._value: list[Value] = []  # Empty while it is not prepared.
        self._is_preparing = False
        self._needs_release = False
        self._lock = threading.RLock()

    def __deepcopy__(self, memo: Any) -> "SharedResource[Value]":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedResource, (self._prepare, self._release)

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
            if self._is_preparing:
                raise RuntimeError("A shared resource's prepare() has called one of the resource's own owners.")
            # First, so that a collection during `prepare` cannot take the last other holder and release it.
            self._holders.add(holder)
            try:
                if not self._value:
                    self._is_preparing = self._needs_release = True
                    self._value.append(self._prepare(scope))
            except BaseException:
                self._holders.discard(holder)
                self._release_if_unused()
                raise
            finally:
                self._is_preparing = False

    def _release_if_unused(self) -> None:
        if self._holders:  # One of them may be preparing it, which nobody need wait for.
            return
        with self._lock:
            if self._needs_release and not self._holders:
                self._needs_release = False
                self._value.clear()
                if self._release is not None:
                    self._release()


class _Claim:
    """One owner's use of a resource. It lives on the owner: a finalizer would keep alive a model that is `prepare`."""

    def __init__(self, resource: SharedResource[Any]) -> None:
        self._resource = resource

    def __del__(self) -> None:
        self.let_go()

    @property
    def is_held(self) -> bool:
        return id(self) in self._resource._holders

    def hold(self, scope: Scope) -> None:
        self._resource._enter(id(self), scope)

    def let_go(self) -> None:
        self.leave()()

    def leave(self) -> Callable[[], None]:
        """Give the claim up, under no lock. Returns what releases the resource if nobody has claimed it by then."""
        self._resource._holders.discard(id(self))
        return self._resource._release_if_unused


class Holdings:
    """The claims of one model's modules. They are held weakly, since a resource may lead back to the model."""

    def __init__(self) -> None:
        self._taken: weakref.WeakSet[_Claim] = weakref.WeakSet()

    def take(self, modules: Iterable[torch.nn.Module], scope: Scope) -> None:
        """Prepare the modules' resources: all of them or, if one is interrupted, no more than before."""
        with contextlib.ExitStack() as undo:
            for claim in _claims(modules):
                if not claim.is_held:
                    undo.callback(claim.let_go)
                claim.hold(scope)
                self._taken.add(claim)
            undo.pop_all()

    def let_go(self, modules: Iterable[torch.nn.Module]) -> Callable[[], None]:
        """Give up every claim, also of modules that the model has lost. Returns what runs each due `release`."""
        releases = contextlib.ExitStack()
        for claim in (*self._taken, *_claims(modules)):
            releases.callback(claim.leave())
        self._taken.clear()
        return releases.close


def owns_resources(module: torch.nn.Module) -> bool:
    return bool(_claims([module]))


def _claims(modules: Iterable[torch.nn.Module]) -> list[_Claim]:
    return [claim for module in modules for claim in module.__dict__.get(_ATTRIBUTE, {}).values()]
