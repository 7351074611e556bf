"""Makes room for a convolution's workspace just before it is needed.

If cuDNN's workspace does not fit, torch raises nothing. It takes another algorithm, whose last bits differ, and keeps
that one for the rest of the process. So weights must give way before it asks.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.modules.conv import _ConvNd
from torch.overrides import TorchFunctionMode

from ..base.interrupts import calls_the_model

Convolution = _ConvNd

_TRANSPOSED = {torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d}
_FUNCTIONS = {torch.conv1d, torch.conv2d, torch.conv3d, torch.cudnn_convolution, *_TRANSPOSED}
_POSITIONS = {"input": 0, "weight": 1, "stride": 3, "groups": 6}  # Only the transposed ones need `groups`.
_PADDING_SHARE = 1 / 16  # cuDNN rounds the channels up.


class RoomForConvolutions(TorchFunctionMode):
    """Stands around a layer's forward, since that may pad its input or join earlier frames to it."""

    def __init__(self, make_room: Callable[[Sequence[int]], None]) -> None:
        super().__init__()
        self._make_room = make_room

    @calls_the_model
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_dynamo_compiling() and func in _FUNCTIONS:
            given = kwargs | {name: args[position] for name, position in _POSITIONS.items() if position < len(args)}
            x, weight, stride, groups = given["input"], given["weight"], given.get("stride", 1), given.get("groups", 1)
            self._make_room(_blocks(x, weight.shape, stride, groups, func in _TRANSPOSED))
        return func(*args, **kwargs)


def _blocks(x: torch.Tensor, kernel: torch.Size, stride: Any, groups: int, is_transposed: bool) -> list[int]:
    """The bytes that torch will ask for. For tensor cores, cuDNN copies all three tensors into their layout."""
    axes = len(kernel) - 2
    strides = (list(stride) if isinstance(stride, Sequence) else [stride]) * axes
    along = zip(x.shape[-axes:], strides, strict=False)
    places = math.prod(size * step if is_transposed else math.ceil(size / step) for size, step in along)
    output = math.prod(x.shape[: -axes - 1]) * (kernel[1] * groups if is_transposed else kernel[0]) * places
    workspace = math.ceil((x.numel() + kernel.numel() + output) * (1 + _PADDING_SHARE))
    is_dense = x.is_contiguous() or x.movedim(-axes - 1, -1).is_contiguous()
    return [count * x.element_size() for count in ([] if is_dense else [x.numel()]) + [output, workspace]]
