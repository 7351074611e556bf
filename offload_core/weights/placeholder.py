"""What `.weight` is outside its layer's forward: a tensor with no memory, through which it is read and written."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..base import interrupts
from ..base.gradients import share_gradient, shared_grad
from ..base.layout import Part, plain_parts, raw_bytes, with_parts
from ..base.subclassing import ALIASING_OPS, ServesCopies, keep_exposed, mark_as_parameter, same_role, written_tensors
from ..base.uncompiled import never_compiled
from ..base.watched import Forwarding, set_data
from .lease import Lease
from .weight import Weight

_HOST = torch.device("cpu")


class Lender(Protocol):
    @property
    def is_released(self) -> bool: ...

    def lend(self, weights: Sequence[Weight], keep_others: bool) -> list[Lease]: ...

    def before_access(self, weight: Weight) -> None: ...

    def write(self, weight: Weight, values: torch.Tensor | Weight, is_served: bool) -> None: ...


@dataclass(eq=False)
class _Link:
    """The weight that a parameter's views share. `parameter.data = other` leaves them the old one, as in torch."""

    weight: Weight


_links_of_views: "weakref.WeakKeyDictionary[Weight, weakref.ref[_Link]]" = weakref.WeakKeyDictionary()


class Placeholder(ServesCopies):
    """Stands for one plain part of a weight, or for a view of that.

    It has the values, type and device that its layer sees or, if `_at_rest`, those of the plain module between runs.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    grad = shared_grad
    _link: _Link
    _index: int
    _lender: "weakref.ref[Lender]"
    _at_rest: bool
    _is_alias: bool
    _viewed: Part | None  # The whole part's layout, unless this is all of it.

    @staticmethod
    def __new__(
        cls: Any,
        weight: Weight,
        index: int,
        lender: "weakref.ref[Lender]",
        at_rest: bool = False,
        like: torch.Tensor | None = None,
    ) -> "Placeholder":
        part, offset = _part(weight, index, at_rest), 0
        if like is not None:
            part, offset = Part(0, 0, like.dtype, tuple(like.shape), like.stride()), int(like.storage_offset())
        device = weight.plain_device if at_rest else weight.device
        placeholder: Placeholder = torch.Tensor._make_wrapper_subclass(
            cls, part.shape, part.stride, offset, dtype=part.dtype, device=device
        )
        placeholder.__dict__.update(_link=_Link(weight), _index=index, _lender=lender, _at_rest=at_rest)
        placeholder._is_alias, placeholder._viewed = False, None
        return placeholder

    @property
    def _weight(self) -> Weight:
        return self._link.weight

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if written := [each for each in written_tensors(func, args, kwargs) if isinstance(each, Placeholder)]:
            return _call_writing(func, args, kwargs, written)
        if func is torch.ops.aten._to_copy.default and (cast := args[0]._cast_in_ram(**kwargs)) is not None:
            return cast
        if not func.is_view:
            return call_on_values(func, args, kwargs)
        # `to` and `contiguous` often change nothing, which their own definitions find out without the values.
        decomposed = func.decompose(*args, **kwargs)
        if decomposed is not NotImplemented:
            return decomposed
        base, *rest = args
        # Autograd ties a view to its base, and the two must be of one kind.
        with torch.inference_mode(base.is_inference()), torch.no_grad():
            if func in ALIASING_OPS:
                return base.alias()
            views = func(base._in_shape_alone(), *rest, **kwargs)
            if any(view.is_conj() or view.is_neg() for view in tree_leaves(views)):
                return func(base._owned(), *rest, **kwargs)
            return tree_map_only(torch.Tensor, lambda view: base._view(Placeholder, view), views)

    def alias(self) -> "Placeholder":
        return self._view(type(self), self if self._viewed else None)

    def follow_layout(self) -> None:
        """Take the shape and type that the weight has now."""
        part = _part(self._weight, self._index, self._at_rest)
        has_moved = self._at_rest and self.device != self._weight.plain_device
        if has_moved or (self.dtype, self.shape, self.stride()) != (part.dtype, part.shape, part.stride):
            with torch.inference_mode(self.is_inference()):
                set_data(self, Placeholder(self._weight, self._index, self._lender, self._at_rest))

    def view_of(self, part: torch.Tensor) -> torch.Tensor:
        """Given the whole part's values, those that this stands for."""
        viewed = self._viewed
        if viewed is None:
            return part
        if (part.dtype, part.shape) != (viewed.dtype, viewed.shape):
            raise RuntimeError(f"{self._weight.name} has changed its shape or type since this view of it was made.")
        flat = raw_bytes(part).view(self.dtype)
        view = flat.as_strided(self.shape, self.stride(), flat.storage_offset() + self.storage_offset())
        return view.requires_grad_(part.requires_grad and self.requires_grad)

    def untyped_storage(self) -> torch.UntypedStorage:
        """The host's storage, where possible: savers ask for every weight's at once, to find the tied ones."""
        return super().untyped_storage() if (stored := self._stored()) is None else stored.untyped_storage()

    def _view(self, kind: "type[Placeholder]", like: torch.Tensor | None) -> "Placeholder":
        view = kind(self._weight, self._index, self._lender, self._at_rest, like)
        view._link, view._is_alias = self._link if self._is_alias else _link_of_views(self._weight), True
        if like is not None:
            view._viewed = self._viewed or _part(self._weight, self._index, self._at_rest)
        return view

    def _in_shape_alone(self) -> torch.Tensor:
        part = self._viewed or _part(self._weight, self._index, self._at_rest)
        flat = torch.empty(part.nbytes // self.element_size(), dtype=self.dtype, device="meta")
        return flat.as_strided(self.shape, self.stride(), self.storage_offset())

    def _stored(self) -> torch.Tensor | None:
        """The part on the host, if that has these very bytes."""
        _before_access(self)
        weight = self._weight.unpatched if self._at_rest else self._weight.detour or self._weight
        is_same = weight.plain_dtype == weight.stored.dtype if self._at_rest else weight.is_served_as_stored
        weight.require_readable()
        return plain_parts(weight.stored)[self._index].detach() if is_same else None

    def _cast_in_ram(self, dtype: torch.dtype | None = None, device: Any = None, **options: Any) -> torch.Tensor | None:
        """A layer casts its whole weight to its input's type. An oversized one has no room for that on the device."""
        weight = self._weight
        if not (weight.from_ram and weight.is_read_from_ram) or self._at_rest or self._viewed is not None:
            return None
        is_cast_alone = device in (None, self.device) and options.get("memory_format") in (None, torch.preserve_format)
        return weight.from_ram(weight, dtype) if is_cast_alone and dtype and dtype != self.dtype else None

    def _owned(self) -> torch.Tensor:
        with torch.inference_mode(False), torch.no_grad():
            return self.detach().clone()

    @never_compiled
    def _exposed(self) -> torch.Tensor:
        """The values for a kernel that takes raw memory: where they are, or in a copy that is kept."""
        if self.device == _HOST and self._is_alias and (stored := self._stored()) is not None:
            return self.view_of(stored)
        with _lending([self], keep_others=True) as leases:
            lease = leases[self._weight, self._at_rest]
            values = self.view_of(plain_parts(lease.tensor)[self._index]).detach()
        if lease.memory is None:
            keep_exposed(self._weight, values)
            if self._is_alias and self.device == _HOST:  # A saver takes all the addresses before it reads any.
                self.__dict__.setdefault("_addressed", []).append(values)
        return values

    def _assign(self, values: torch.Tensor) -> None:
        values = values.target if isinstance(values, Forwarding) else values
        weight, is_served = self._weight, not self._at_rest
        if len(weight.stored_layout.parts) > 1:
            raise RuntimeError(f"{weight.name} is quantized, and a part of it cannot be replaced. Use copy_().")
        _before_access(self)
        new: torch.Tensor | Weight = values
        if isinstance(values, Placeholder):
            _before_access(values)
            other = values._weight
            # Values that were put aside return to their file.
            returns = other.name == weight.name and values._viewed is None and values._at_rest == self._at_rest
            returns &= values._lender() is self._lender() and other.unpatched is (other.detour or other)
            new = other.snapshot() if returns else values._owned()
        with interrupts.held_back():
            if self._is_alias:  # It becomes a tensor of its own.
                self._link, self._is_alias, self._viewed = _Link(weight.snapshot()), False, None
            elif (shared := _links_of_views.pop(weight, None)) and (link := shared()):
                link.weight = weight.snapshot()
            if self._at_rest:
                self._weight.plain_device = values.device
            _write(self, new, is_served)
            self.follow_layout()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Placeholder({self._weight.name}, {tuple(self.shape)}, {self.dtype}, {self.device})"


def placeholder_for(
    weight: Weight, lender: "weakref.ref[Lender]", kind: type[Placeholder] = Placeholder, at_rest: bool = False
) -> torch.Tensor:
    """A parameter that stands for the weight. A quantized one keeps its class, by which readers choose kernels."""
    layout = weight.stored_layout if at_rest else weight.form.served
    with torch.inference_mode(False):
        parts = [kind(weight, index, lender, at_rest) for index in range(len(layout.parts))]
    # In inference mode, other packages' classes cannot detach a tensor that was made outside it.
    with torch.inference_mode(torch.is_inference_mode_enabled() and not weight.stored.requires_grad):
        (tensor,) = layout.assemble(parts)
        tensor.requires_grad_(weight.stored.requires_grad)
    mark_as_parameter(tensor)
    return share_gradient(tensor, weight) if isinstance(tensor, Placeholder) else tensor


def whole_weight_of(tensor: torch.Tensor, lender: "weakref.ref[Lender]") -> Weight | None:
    """The weight of this lender that a tensor stands for, if it stands for all of one."""
    first, *_ = plain_parts(tensor.target if isinstance(tensor, Forwarding) else tensor)
    is_whole = isinstance(first, Placeholder) and first._viewed is None and first._lender is lender
    return first._weight if isinstance(first, Placeholder) and is_whole else None


def is_left_over(tensor: torch.Tensor) -> bool:
    """Whether it is a placeholder that other code has kept beyond its engine."""
    first, *_ = plain_parts(tensor)
    return isinstance(first, Placeholder) and ((lender := first._lender()) is None or lender.is_released)


def own_copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """A real tensor with a placeholder's values. A quantized weight stays quantized."""
    return same_role(with_parts(tensor, lambda part: part.detach().clone()), tensor)


def call_on_values(func: Any, args: Any, kwargs: Any) -> Any:
    placeholders = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Placeholder)]
    with _lending(placeholders) as leases:

        def values_of(each: Placeholder) -> torch.Tensor:
            return each.view_of(plain_parts(leases[each._weight, each._at_rest].tensor)[each._index])

        args, kwargs = tree_map_only(Placeholder, values_of, (args, kwargs))
        result = func(*args, **kwargs)
        for lease in leases.values():
            result = lease.outlast(result)
        return result


def _call_writing(func: Any, args: Any, kwargs: Any, written: Sequence[Placeholder]) -> Any:
    """Run the op on a copy of each weight that it changes, and make those copies the weights."""
    if torch.Tag.inplace_view in func.tags:
        raise RuntimeError(f"{written[0]._weight.name} is offloaded, so {func} cannot change its shape in place.")
    targets = {(each._weight, each._at_rest): each for each in written}
    copies = {key: _copy_to_change(each) for key, each in targets.items()}
    stand_ins: dict[int, tuple[torch.Tensor, Placeholder]] = {}

    def in_copy(each: Placeholder) -> torch.Tensor:
        if (whole := copies.get((each._weight, each._at_rest))) is None:
            return each
        values = each.view_of(plain_parts(whole)[each._index].detach())
        stand_ins[id(values)] = values, each
        return values

    args, kwargs = tree_map_only(Placeholder, in_copy, (args, kwargs))
    result = func(*args, **kwargs)
    if any(values.shape != each.shape for values, each in stand_ins.values()):
        raise RuntimeError(f"{written[0]._weight.name} is offloaded, so {func} cannot resize it.")
    with interrupts.held_back():
        for key, each in targets.items():
            _write(each, copies[key], is_served=not each._at_rest)
    return tree_map_only(torch.Tensor, lambda each: stand_ins.get(id(each), (None, each))[1], result)


def _copy_to_change(placeholder: Placeholder) -> torch.Tensor:
    _before_access(placeholder)
    if not placeholder._at_rest:
        return placeholder._weight.read()
    with torch.inference_mode(False):
        return with_parts(_resting_lease(placeholder._weight).tensor, lambda part: part.detach().clone())


def _write(placeholder: Placeholder, values: torch.Tensor | Weight, is_served: bool) -> None:
    weight = placeholder._weight
    if (lender := placeholder._lender()) is not None:
        lender.write(weight, values, is_served)
    else:
        write_through(weight, values, is_served)


def write_through(weight: Weight, values: torch.Tensor | Weight, is_served: bool) -> None:
    """Write to a weight whose engine is gone. Its stored tensor may be a module's parameter again."""
    parameter = weight.stored
    weight.write(values, is_served)
    weight.take_up_write()
    if type(parameter) is torch.nn.Parameter:
        set_data(parameter, weight.stored)
        weight.move_to(parameter)


def _before_access(placeholder: Placeholder) -> None:
    if (lender := placeholder._lender()) is not None:
        lender.before_access(placeholder._weight)


def _part(weight: Weight, index: int, at_rest: bool) -> Part:
    if not at_rest:
        return (weight.detour or weight).form.served.parts[index]
    weight = weight.unpatched
    part, dtype = weight.stored_layout.parts[index], weight.plain_dtype
    if dtype == weight.stored.dtype:
        return part
    return part._replace(dtype=dtype, nbytes=weight.stored.numel() * dtype.itemsize)


def _link_of_views(weight: Weight) -> _Link:
    link = reference() if (reference := _links_of_views.get(weight)) else None
    if link is None:
        link = _Link(weight)
        _links_of_views[weight] = weakref.ref(link)
    return link


def _resting_lease(weight: Weight) -> Lease:
    device, weight = weight.plain_device, weight.unpatched
    weight.require_readable()
    if weight.plain_dtype != weight.stored.dtype or device != _HOST:
        return Lease(weight.stored.to(device).to(weight.plain_dtype))
    return Lease(weight.stored, raw_bytes(weight.stored) if len(weight.stored_layout.parts) == 1 else None)


@contextlib.contextmanager
def _lending(
    placeholders: Sequence[Placeholder], keep_others: bool = False
) -> Iterator[dict[tuple[Weight, bool], Lease]]:
    by_lender: dict[Lender | None, dict[Weight, None]] = {}
    leases: dict[tuple[Weight, bool], Lease] = {}
    for placeholder in placeholders:
        _before_access(placeholder)
        if placeholder._at_rest:
            leases[placeholder._weight, True] = _resting_lease(placeholder._weight)
        elif (weight := placeholder._weight).from_ram and weight.is_read_from_ram:
            values = weight.from_ram(weight, weight.form.served.parts[0].dtype)
            leases[weight, False] = Lease(weight.form.as_parameter(values), raw_bytes(values))
        else:
            by_lender.setdefault(placeholder._lender(), {})[placeholder._weight] = None
    for lender, weights in by_lender.items():
        lent = [Lease(each.read()) for each in weights] if lender is None else lender.lend([*weights], keep_others)
        leases.update({(weight, False): lease for weight, lease in zip(weights, lent, strict=True)})
    yield leases
    for weight, at_rest in leases:
        if at_rest:  # Those were read on the file's map.
            weight.unpatched.require_readable()
