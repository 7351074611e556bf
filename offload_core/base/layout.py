"""Tensors as runs of bytes: taking them apart, and viewing device bytes as tensors again."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .sizes import ALIGNMENT, align_up
from .watched import Watched

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter, Watched)


def plain_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The ordinary tensors that hold a tensor's data: itself, or a quantized tensor's values and scales."""
    if not is_traceable_wrapper_subclass(tensor):
        return [tensor]
    return [part for name in tensor.__tensor_flatten__()[0] for part in plain_parts(getattr(tensor, name))]


def bulk_of(tensor: torch.Tensor) -> torch.Tensor:
    """Its largest part: a plain tensor itself, or a quantized one's values."""
    return max(plain_parts(tensor), key=lambda part: part.nbytes)


def is_plain(value: object) -> bool:
    return type(value) in PLAIN_TYPES


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill one run of memory, in any order of dimensions."""
    if tensor.is_contiguous():
        return True
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


def raw_bytes(part: torch.Tensor) -> torch.Tensor:
    """A plain tensor's bytes in the order that `Layout` expects. Dense tensors are not copied."""
    dense = part.detach() if is_dense(part) else part.detach().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def have_equal_bytes(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Of two tensors on one device. Unlike `torch.equal`, it tells -0 from 0 and works for every type."""
    pairs = zip(plain_parts(one), plain_parts(other), strict=True)
    is_alike = Layout([one]).parts == Layout([other]).parts
    return is_alike and all(_are_equal(raw_bytes(left), raw_bytes(right)) for left, right in pairs)


def _are_equal(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Eight bytes at a time, where they allow it."""
    in_words = not any(
        each % 8 for data in (left, right) for each in (len(data), data.storage_offset(), data.data_ptr())
    )
    return torch.equal(left.view(torch.int64), right.view(torch.int64)) if in_words else torch.equal(left, right)


class Part(NamedTuple):
    """Where one of a weight's plain tensors lies in a run of bytes."""

    offset: int
    nbytes: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def view(self, memory: torch.Tensor) -> torch.Tensor:
        return memory[self.offset : self.offset + self.nbytes].view(self.dtype).as_strided(self.shape, self.stride)


@dataclass(frozen=True)
class _Wrapper:
    """How to put a tensor subclass back together. An inner entry of None is a plain part."""

    tensor_class: Any
    context: Any
    shape: torch.Size
    stride: tuple[int, ...]
    inner: dict[str, "_Wrapper | None"]


def _describe(tensor: torch.Tensor) -> _Wrapper | None:
    if not is_traceable_wrapper_subclass(tensor):
        return None
    names, context = tensor.__tensor_flatten__()
    inner = {name: _describe(getattr(tensor, name)) for name in names}
    return _Wrapper(type(tensor), context, torch.Size(tensor.size()), tuple(tensor.stride()), inner)


def _assemble(wrapper: _Wrapper | None, parts: Iterator[torch.Tensor]) -> torch.Tensor:
    if wrapper is None:
        return next(parts)
    inner = {name: _assemble(each, parts) for name, each in wrapper.inner.items()}
    tensor: torch.Tensor = wrapper.tensor_class.__tensor_unflatten__(
        inner, wrapper.context, wrapper.shape, wrapper.stride
    )
    return tensor


def with_parts(tensor: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """The same kind of tensor, around changed parts."""
    return _assemble(_describe(tensor), map(change, plain_parts(tensor)))


class Layout:
    """Where the parts of some tensors lie in one run of bytes. It keeps none of their data."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._wrappers = [_describe(tensor) for tensor in tensors]
        self.parts: list[Part] = []
        self.nbytes = 0
        for part in (part for tensor in tensors for part in plain_parts(tensor)):
            stride = part.stride() if is_dense(part) else torch.empty(part.shape, device="meta").stride()
            self.parts.append(Part(self.nbytes, part.nbytes, part.dtype, tuple(part.shape), stride))
            self.nbytes += align_up(part.nbytes, ALIGNMENT)
        self.data_bytes = sum(part.nbytes for part in self.parts)

    def assemble(self, parts: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        remaining = iter(parts)
        return [_assemble(wrapper, remaining) for wrapper in self._wrappers]

    def view(self, memory: torch.Tensor) -> list[torch.Tensor]:
        # Views are kept from step to step, so they must work outside inference mode too.
        with torch.inference_mode(False):
            return self.assemble(part.view(memory) for part in self.parts)
