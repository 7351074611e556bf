"""A linear layer with int4 or int8 weights, for use by itself."""

from collections.abc import Callable
from typing import Any

import torch

from ...kernels.marlin.quantizing import NotFiniteError
from ..backends import DeviceLike
from ..encodings.input_order import order_by_group, order_by_importance
from ..encodings.marlin import MarlinEncoding, marlin_product, zero_dead_rows
from ..encodings.tensor import EncodedWeight, Spec, needs_gradient

_GROUP_SIZES = (32, 64, 128)
_PER_CHANNEL = (None, -1)
_WIDEST = 1 << 22


class MarlinLinear(torch.nn.Module):
    """A new layer is all zeros. Fill it by `load_state_dict`, or make one by `from_linear`.

    A `group_size` of None or -1 is one scale for each output. `weight` reads as the decoded matrix.
    """

    weight: EncodedWeight
    bias: torch.nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        bits: int = 4,
        group_size: int | None = 64,
        max_multiprocessors: int | None = None,
        device: DeviceLike = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, width in {"in_features": in_features, "out_features": out_features}.items():
            if not (isinstance(width, int) and 0 < width <= _WIDEST):
                raise ValueError(f"{name}: {width!r} is not a whole number from 1 to {_WIDEST:,}.")
        if type(bits) is not int or bits not in (4, 8):
            raise ValueError(f"bits: {bits!r} is neither 4 nor 8.")
        if not isinstance(group_size, int | None) or group_size not in (*_GROUP_SIZES, *_PER_CHANNEL):
            raise ValueError(f"group_size: {group_size!r} is not 32, 64, 128, or None for one group for each output.")
        self.in_features, self.out_features = in_features, out_features
        self.bits, self.group_size = bits, None if group_size in _PER_CHANNEL else group_size
        self.max_multiprocessors = max_multiprocessors
        self._encoding = MarlinEncoding(bits, self.group_size or 0)
        zeros = torch.zeros(out_features, device=device, dtype=dtype)
        self._set_weight(dict(self._encoding.zeros((out_features, in_features), zeros.device)), zeros.dtype)
        self.register_parameter("bias", torch.nn.Parameter(zeros, requires_grad=False) if bias else None)

    @classmethod
    def from_linear(
        cls,
        linear: torch.nn.Linear,
        bits: int = 4,
        group_size: int | None = 64,
        *,
        importance: torch.Tensor | None = None,
        group_index: torch.Tensor | None = None,
        max_multiprocessors: int | None = None,
    ) -> "MarlinLinear":
        """Quantize on the linear's device. It is not changed.

        Inputs are grouped in order of `importance`, or by their `group_index`. Each has one value for each input.
        """
        if not isinstance(linear, torch.nn.Linear):
            raise TypeError(f"from_linear() takes a torch.nn.Linear, not {type(linear).__name__}.")
        if importance is not None and group_index is not None:
            raise ValueError("Give importance or group_index, not both.")
        if linear.weight.is_meta:
            raise ValueError("The linear is on the meta device and has no values. Load its weights first.")
        weight, (outputs, inputs) = linear.weight.detach(), linear.weight.shape
        settings: dict[str, Any] = {"bits": bits, "group_size": group_size, "max_multiprocessors": max_multiprocessors}
        layer = cls(inputs, outputs, linear.bias is not None, device="meta", dtype=weight.dtype, **settings)
        order = None if importance is None else order_by_importance(importance, inputs).to(weight.device)
        if group_index is not None:
            order = order_by_group(group_index, inputs, layer.group_size or inputs).to(weight.device)
        columns = slice(None) if order is None else order
        try:
            parts = dict(layer._encoding.encode(lambda start, stop: weight[start:stop, columns], (outputs, inputs)))
        except NotFiniteError as error:
            raise ValueError(f"{linear} {error}, and cannot be quantized.") from None
        parts |= {} if order is None else {"order": order}
        layer._set_weight({name: part.to(weight.device) for name, part in parts.items()}, weight.dtype)
        if linear.bias is not None:
            layer.bias = torch.nn.Parameter(linear.bias.detach().clone(), requires_grad=False)
        return layer

    @property
    def max_multiprocessors(self) -> int | None:
        """Leaves the rest of the card to other streams."""
        return self._max_multiprocessors

    @max_multiprocessors.setter
    def max_multiprocessors(self, count: int | None) -> None:
        if count is not None and (type(count) is not int or count < 1):
            raise ValueError(f"max_multiprocessors: {count!r} is neither None nor a whole number above 0.")
        self._max_multiprocessors = count

    def forward(self, x: torch.Tensor, row_count: torch.Tensor | None = None) -> torch.Tensor:
        """`row_count` is one int32 on the device, read when the kernel runs. Rows from there on come out as zeros."""
        weight, shape = self.weight, (self.out_features, self.in_features)
        if row_count is not None and not (
            isinstance(row_count, torch.Tensor)
            and (row_count.numel(), row_count.dtype, row_count.device) == (1, torch.int32, x.device)
        ):
            raise ValueError(f"row_count must be a tensor of one int32 on {x.device}.")
        if needs_gradient(x, self.bias) or not isinstance(weight, EncodedWeight):
            y = torch.nn.functional.linear(x, weight, self.bias).view(-1, shape[0])
            y = y if row_count is None else zero_dead_rows(y, row_count)
        else:
            rows, bias = weight.checked_rows(x, self.bias)
            y = marlin_product(self._encoding, rows, weight.parts, shape, bias, self._max_multiprocessors, row_count)
        return y.view(*x.shape[:-1], shape[0])

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bits={self.bits}, group_size={self.group_size}"

    def _set_weight(self, parts: dict[str, torch.Tensor], dtype: torch.dtype) -> None:
        spec = Spec(self._encoding, (self.out_features, self.in_features), dtype, marlin_product)
        self._parameters["weight"] = EncodedWeight(spec, parts).as_parameter()  # type: ignore[assignment]

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "MarlinLinear":
        """Moves the parts. A cast changes only the type that they decode to."""
        weight = self.weight
        parts = {name: fn(part.view(torch.uint8)).view(part.dtype) for name, part in weight.parts.items()}
        dtype = fn(torch.empty(0, dtype=weight.dtype, device=weight.device)).dtype
        self._parameters["weight"] = None
        try:
            super()._apply(fn, recurse)
        finally:
            self._set_weight(parts, dtype)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[f"{prefix}weight"]
        destination.update({prefix + name: part for name, part in self.weight.parts.items()})

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *report: Any) -> None:
        """Takes an input order if the state has one, and drops its own if not."""
        strict, missing, unexpected, errors = report
        weight, names = self.weight, ("codes", "scales", "order")
        given = {name: state[prefix + name] for name in names if prefix + name in state}
        missing += [prefix + name for name in names[:2] if name not in given]
        unexpected += [prefix + "weight"] * (prefix + "weight" in state)
        complaint = self._complaint_about(given) if given else None
        if complaint:
            errors.append(f"{prefix}{complaint}")
            return
        self._parameters["weight"] = None
        try:
            others = {key: value for key, value in state.items() if key.removeprefix(prefix) not in (*names, "weight")}
            super()._load_from_state_dict(others, prefix, metadata, strict, missing, unexpected, errors)
        finally:
            self._parameters["weight"] = weight  # type: ignore[assignment]
        if given:
            device = given["codes"].device if metadata.get("assign_to_params_buffers") else weight.device
            # In place where it can be, so that a captured graph sees the new weights.
            own = weight.parts if weight.device == device else {}
            with torch.no_grad():
                parts = {
                    name: own.get(name, part.new_empty(part.shape, device=device)).copy_(part)
                    for name, part in given.items()
                }
            self._set_weight(parts, weight.dtype)

    def _complaint_about(self, given: dict[str, torch.Tensor]) -> str | None:
        order = torch.arange(self.in_features, dtype=torch.int32)
        wanted = {**self._encoding.zeros((self.out_features, self.in_features), torch.device("meta")), "order": order}
        for name in dict.fromkeys(("codes", "scales", *given)):
            part, like = given.get(name), wanted[name]
            if not isinstance(part, torch.Tensor) or (part.shape, part.dtype) != (like.shape, like.dtype):
                return (
                    f"{name} must be {like.dtype} of shape {tuple(like.shape)} for {self}. Check bits and group_size."
                )
        if "order" in given and not torch.equal(given["order"].cpu().sort().values, order):
            return "order does not name each input once."
        return None
