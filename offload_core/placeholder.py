"""What `.weight` is outside its layer's forward: a tensor with no memory, served whenever it is read."""

import contextlib
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .layout import plain_parts
from .serving import Lease
from .subclassing import ALIASING_OPS, ServesCopies, written_tensors
from .weight import Weight


class Lender(Protocol):
    copies_in_use: deque[torch.Tensor]

    def lending(
        self, weights: Sequence[Weight], keep_others: bool = False
    ) -> contextlib.AbstractContextManager[list[Lease]]: ...


def private_lease(weight: Weight) -> Lease:
    lease = Lease()
    lease.tensor = weight.read()
    return lease


class Placeholder(ServesCopies):
    """Stands for one plain part of a weight, with the shape, type and device that its layer sees."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _weight: Weight
    _index: int
    _lender: "weakref.ref[Lender]"

    @staticmethod
    def __new__(cls: Any, weight: Weight, index: int, lender: "weakref.ref[Lender]") -> "Placeholder":
        part = weight.served.parts[index]
        placeholder: Placeholder = torch.Tensor._make_wrapper_subclass(
            cls, part.shape, strides=part.stride, dtype=part.dtype, device=weight.device
        )
        placeholder._weight, placeholder._index, placeholder._lender = weight, index, lender
        return placeholder

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        _refuse_writes(func, args, kwargs)
        if not func.is_view:
            return call_on_values(func, args, kwargs)
        # `to` and `contiguous` often change nothing, which their own definitions find out without the values.
        decomposed = func.decompose(*args, **kwargs)
        if decomposed is not NotImplemented:
            return decomposed
        base = args[0]
        # Autograd ties a view to its base, and the two must be of one kind.
        with torch.inference_mode(base.is_inference()), torch.no_grad():
            if func in ALIASING_OPS:
                return base.alias()
            return call_on_values(func, args, kwargs)

    def alias(self) -> "Placeholder":
        return type(self)(self._weight, self._index, self._lender)

    def _owned(self) -> torch.Tensor:
        with torch.no_grad():
            return self.detach().clone()

    def _exposed(self) -> torch.Tensor:
        """The values for a kernel that takes raw memory: in place inside a step, else in a copy."""
        lender = self._lender()
        with _lending([self], keep_others=True) as leases:
            values = self._part_of(leases).detach()
            if leases[self._weight].memory is None and lender is not None:
                lender.copies_in_use.append(values)
        return values

    def _part_of(self, leases: dict[Weight, Lease]) -> torch.Tensor:
        return plain_parts(leases[self._weight].tensor)[self._index]

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Placeholder({self._weight.name}, {tuple(self.shape)}, {self.dtype}, {self.device})"


def placeholder_for(
    weight: Weight, lender: "weakref.ref[Lender]", kind: type[Placeholder] = Placeholder
) -> torch.Tensor:
    """A quantized weight keeps its own class around placeholders, since its readers choose kernels by it."""
    with torch.inference_mode(False):
        parts = (kind(weight, index, lender) for index in range(len(weight.served.parts)))
        (tensor,) = weight.served.assemble(parts)
        tensor.requires_grad_(weight.stored.requires_grad)
    tensor.__dict__["_is_param"] = True  # What nn.Parameter does for a tensor subclass, less its detach.
    return tensor


def _refuse_writes(func: Any, args: Any, kwargs: Any) -> None:
    for value in written_tensors(func, args, kwargs):
        if isinstance(value, Placeholder):
            raise RuntimeError(
                f"{value._weight.name} is offloaded and cannot be changed in place. "
                "Change it before offloading or, in ComfyUI, through a model patch."
            )


@contextlib.contextmanager
def _lending(placeholders: Sequence[Placeholder], keep_others: bool = False) -> Iterator[dict[Weight, Lease]]:
    by_lender: dict[Lender | None, dict[Weight, None]] = {}
    for placeholder in placeholders:
        by_lender.setdefault(placeholder._lender(), {})[placeholder._weight] = None
    leases: dict[Weight, Lease] = {}
    with contextlib.ExitStack() as stack:
        for lender, weights in by_lender.items():
            if lender is None:
                lent = [private_lease(weight) for weight in weights]
            else:
                lent = stack.enter_context(lender.lending(list(weights), keep_others))
            leases.update(zip(weights, lent, strict=True))
        yield leases


def call_on_values(func: Any, args: Any, kwargs: Any) -> Any:
    placeholders = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Placeholder)]
    with _lending(placeholders) as leases:
        args, kwargs = tree_map_only(Placeholder, lambda each: each._part_of(leases), (args, kwargs))
        result = func(*args, **kwargs)
        if getattr(func, "is_view", False):
            # Always, and not only for lent memory: strides must not depend on where the weight was.
            return tree_map_only(torch.Tensor, torch.clone, result)
        for lease in leases.values():
            result = lease.outlast(result)
        return result
