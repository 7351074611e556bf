"""A short way from an int8 layer to its own kernel.

Stock gets there through a tensor subclass and a custom op. That costs more host time than streaming the layer does,
and int8 steps are often bound by the host.
"""

from typing import Any

import comfy.ops
import comfy.quant_ops
import torch
from comfy.quant_ops import QuantizedTensor

from ....offload_core.facade import Override

_PROBE_ROWS = 32


def shorten_int8_layers(model: torch.nn.Module) -> list[Override]:
    verdicts: dict[str, bool] = {}
    overrides: list[Override] = []
    for op in model.modules():
        parameters = op._parameters
        is_int8_linear = getattr(op, "quant_format", None) == "int8_tensorwise" and hasattr(op, "in_features")
        if is_int8_linear and parameters.keys() <= {"weight", "bias"} and op.weight.ndim == 2:
            is_stocks = "forward" not in vars(op) and type(op).forward.__module__ == comfy.ops.__name__
            overrides += [_Int8Forward(op, verdicts)] if is_stocks else []
    return overrides


class _Int8Forward(Override):
    """Used only once it has matched this ComfyUI's own forward, to the bit, on a layer with the same settings."""

    def __init__(self, op: Any, verdicts: dict[str, bool]) -> None:
        super().__init__(op, "forward")
        self._verdicts = verdicts
        self._matches_stock: bool | None = None
        self._is_removed = False

    def remove(self) -> None:
        self._is_removed = True
        super().remove()

    def __call__(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        op: Any = self.module
        weight, bias = op._parameters["weight"], op._parameters["bias"]
        is_plain_call = (
            not self._is_removed
            and type(x) is torch.Tensor
            and isinstance(weight, QuantizedTensor)
            and (x.dtype, x.device) == (weight.dtype, weight.device)
            and (bias is None or bias.dtype == x.dtype)
            and not (args or kwargs or x.requires_grad or op.weight_function or op.bias_function)
            and not getattr(op, "comfy_force_cast_weights", False)
        )
        if is_plain_call and self._matches_stock is None:
            self._matches_stock = self._check(op, weight, bias)
        if not (is_plain_call and self._matches_stock):
            return type(op).forward(op, x, *args, **kwargs)
        comfy.ops.run_every_op()
        return _multiply(x, weight, bias)

    def _check(self, op: Any, weight: Any, bias: torch.Tensor | None) -> bool:
        fields = (*vars(op).items(), *vars(weight.params).items())
        settings = repr([(name, value) for name, value in fields if isinstance(value, bool | str)])
        if settings not in self._verdicts:
            ramp = torch.arange(_PROBE_ROWS * op.in_features, device=weight.device)
            probe = ramp.sin().view(1, _PROBE_ROWS, -1).to(weight.dtype)
            expected = type(op).forward(op, probe)
            try:
                self._verdicts[settings] = torch.equal(_multiply(probe, weight, bias), expected)
            except (AttributeError, TypeError):  # A version whose kernel is called differently.
                self._verdicts[settings] = False
        return self._verdicts[settings]


def _multiply(x: torch.Tensor, weight: Any, bias: torch.Tensor | None) -> Any:
    values, scale = comfy.quant_ops.TensorWiseINT8Layout.get_plain_tensors(weight)
    rotation = {"convrot": weight.params.convrot, "convrot_groupsize": weight.params.convrot_groupsize}
    return comfy.quant_ops.ck.int8_linear(x.contiguous(), values, scale, bias, x.dtype, **rotation)
