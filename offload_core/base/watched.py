"""Tensor subclasses with real storage, through which every write to a weight is noticed."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .gradients import shared_grad
from .subclassing import same_role


def set_data(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """`tensor.data = values`, past any subclass. torch's own breaks an inference tensor that is given a normal one."""
    with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(tensor.is_inference()):
        if values.is_inference() != tensor.is_inference():
            values = _alias_in_this_mode(values)
        torch._C.TensorBase.data.__set__(tensor, values)  # type: ignore[attr-defined]


def mend_broken_parameters(module: torch.nn.Module) -> None:
    """A module that was made in inference mode and moved outside it has parameters that refuse to be viewed."""
    for parameter in module.parameters():
        if type(parameter) is torch.nn.Parameter and not parameter.is_inference():
            try:
                _ = parameter._version
            except RuntimeError:
                with torch.inference_mode():
                    parameter.data = _alias_in_this_mode(parameter)


def _alias_in_this_mode(values: torch.Tensor) -> torch.Tensor:
    alias = torch.empty(0, dtype=values.dtype, device=values.device)
    return alias.set_(values.untyped_storage(), values.storage_offset(), values.shape, values.stride())


class Watched(torch.Tensor):
    """A weight's copy on the device. Its `_version` counts writes through `.data` too, which torch's does not."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    grad = shared_grad

    @classmethod
    def on(cls, values: torch.Tensor) -> "Watched":
        """Wrap the values. The result shares their memory, and has a version counter of its own."""
        with torch.inference_mode(False):
            alone = values.clone() if values.is_inference() else values.data
            return torch.Tensor._make_subclass(cls, alone, values.requires_grad)

    def detach(self) -> "Watched":
        return torch.Tensor._make_subclass(Watched, self)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if values is not self:
            with torch.inference_mode(False):
                set_data(self, values.detach().clone())
                torch.autograd.graph.increment_version(self)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return same_role(super().detach().clone(), self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return same_role(super().detach(), self).__reduce_ex__(protocol)


class Forwarding(torch.nn.Parameter):
    """The class of a module's own parameter object while it is offloaded, for code that took it before.

    Whatever is done to it is done to `target`, a placeholder of its weight.
    """

    target: torch.Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda each: each.target, (args, kwargs or {}))
        name = getattr(func, "__name__", "")
        # By name, since a placeholder has methods of its own in place of some of torch's.
        if name in ("__get__", "__set__"):
            return (getattr if name == "__get__" else setattr)(args[0], func.__self__.__name__, *args[1:])
        if getattr(torch.Tensor, name, None) is func and args and isinstance(args[0], torch.Tensor):
            return getattr(args[0], name)(*args[1:], **kwargs)
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.target.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.target.__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.target)


def forward_to(parameter: torch.Tensor, target: torch.Tensor) -> None:
    parameter.__class__ = Forwarding
    parameter.__dict__["target"] = target


def stop_forwarding(parameter: torch.Tensor) -> None:
    parameter.__class__ = torch.nn.Parameter
    parameter.__dict__.pop("target", None)
