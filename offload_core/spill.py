"""Moves tensors and modules into file-backed memory, which the system can page out without swap."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .backends import backend_for
from .backends.address_space import ALIGNMENT
from .file_map import locate
from .in_place import is_read_in_place
from .layout import Layout, plain_parts
from .placeholder import Placeholder, is_left_over
from .registry import AnyModule, require_module
from .scope import UNWATCHED, Scope
from .spill_file import write_spill_file
from .subclassing import mark_as_parameter


def to_mmap(tensor: torch.Tensor, *, scope: Scope = UNWATCHED) -> torch.Tensor:
    """Return a CPU tensor with the same values, type and strides, in a file that goes when its last view does."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"to_mmap() takes a torch.Tensor, not {type(tensor).__name__}.")
    require_values("The tensor", tensor)
    return spilled([tensor], scope)[0]


def model_to_mmap(module: AnyModule, *, scope: Scope = UNWATCHED) -> AnyModule:
    """Move a module's parameters, gradients and buffers into one file, in place. If that fails, nothing has moved."""
    require_module(module, "model_to_mmap")
    for device in _spill_module(module, scope):
        backend_for(device).empty_cache()
    return module


def _spill_module(module: torch.nn.Module, scope: Scope) -> set[torch.device]:
    """Returns the devices that the tensors have left."""
    named = [*module.named_parameters(), *module.named_buffers()]
    named += [(f"{name}.grad", each.grad) for name, each in module.named_parameters() if each.grad is not None]
    for name, tensor in named:
        require_values(name, tensor)
    tensors = {id(tensor): tensor for _, tensor in named}
    devices = {tensor.device for tensor in tensors.values()}
    moved = dict(zip(tensors, spill_in_place(list(tensors.values()), scope), strict=True))
    tables: list[dict[str, Any]] = [table for each in module.modules() for table in (each._parameters, each._buffers)]
    for table in tables:
        table.update({name: moved[id(tensor)] for name, tensor in table.items() if id(tensor) in moved})
    return devices


def require_values(name: str, tensor: torch.Tensor) -> None:
    is_placeholder = any(isinstance(part, Placeholder) for part in plain_parts(tensor))
    if (is_placeholder and not is_left_over(tensor)) or is_read_in_place(tensor):
        raise ValueError(f"{name} is offloaded already. Release its handle first.")
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device and has no values. Load the weights first.")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ValueError(f"{name} is sparse or nested. Only dense tensors can be spilled or offloaded.")


def spill_in_place(tensors: Sequence[torch.Tensor], scope: Scope) -> list[torch.Tensor]:
    """Returns the same objects, moved. Only a subclass that wraps other tensors is replaced by a new one."""
    moved = []
    for tensor, copy in zip(tensors, spilled(tensors, scope), strict=True):
        if not is_traceable_wrapper_subclass(tensor):
            tensor.data = copy
        moved.append(copy if is_traceable_wrapper_subclass(tensor) else tensor)
    return moved


def spilled(tensors: Sequence[torch.Tensor], scope: Scope) -> list[torch.Tensor]:
    """Copies in one new file. Tensors that share memory still do, and what lies in a file already stays there."""
    parts = [part for tensor in tensors for part in plain_parts(tensor)]
    with torch._C.DisableTorchFunctionSubclass(), torch.no_grad():
        copies = {id(part): part.detach() for part in parts if part.device.type == "cpu" and locate(part)}
        copies |= {id(part): _on(torch.UntypedStorage(), 0, part) for part in parts if not part.numel()}
        runs = list(_runs([part for part in parts if id(part) not in copies]))
        written = write_spill_file([run.as_bytes() for run in runs], scope) if runs else []
        for run, data in zip(runs, written, strict=True):
            for part in run.parts:
                offset = int(part.storage_offset()) - run.start // part.element_size()
                copies[id(part)] = _on(data.untyped_storage(), offset, part)
    return [_like(tensor, [copies[id(part)] for part in plain_parts(tensor)]) for tensor in tensors]


@dataclass
class _Run:
    """The bytes of one storage that some overlapping tensors span."""

    start: int
    end: int
    parts: list[torch.Tensor]

    def as_bytes(self) -> torch.Tensor:
        whole = torch.empty(0, dtype=torch.uint8, device=self.parts[0].device).set_(self.parts[0].untyped_storage())
        return whole[self.start : self.end]


def _runs(parts: Sequence[torch.Tensor]) -> Iterator[_Run]:
    """A slice of a large tensor takes only its own span to the file."""
    by_storage: dict[tuple[torch.device, int], list[_Run]] = defaultdict(list)
    for part in parts:
        first = int(part.storage_offset())
        last = first + sum((length - 1) * stride for length, stride in zip(part.size(), part.stride(), strict=True))
        run = _Run(first * part.element_size(), (last + 1) * part.element_size(), [part])
        by_storage[part.device, part.untyped_storage().data_ptr()].append(run)
    for spans in by_storage.values():
        runs: list[_Run] = []
        for span in sorted(spans, key=lambda span: span.start):
            if runs and span.start < runs[-1].end:
                runs[-1].end = max(runs[-1].end, span.end)
                runs[-1].parts += span.parts
            else:
                # Alignment is kept, since it changes a result's last bits.
                runs.append(_Run(span.start - span.start % ALIGNMENT, span.end, span.parts))
        yield from runs


def _on(storage: torch.UntypedStorage, offset: int, part: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(part.is_inference()):
        # torch's own quantized types keep their scales outside the storage, and only an alias shares those.
        shell = part.detach().cpu() if part.is_quantized else torch.empty(0, dtype=part.dtype, device="cpu")
        copy = shell.set_(storage, offset, part.size(), part.stride())
        torch._C._set_conj(copy, part.is_conj())
        torch._C._set_neg(copy, part.is_neg())
    return copy


def _like(tensor: torch.Tensor, parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """Put the parts together as the original's class, with its attributes."""
    with torch.inference_mode(tensor.is_inference()):
        (copy,) = Layout([tensor]).assemble(parts)
        if not is_traceable_wrapper_subclass(tensor):
            copy = torch.Tensor._make_subclass(type(tensor), copy)
            copy.__dict__.update(tensor.__dict__)
        elif isinstance(tensor, torch.nn.Parameter):
            mark_as_parameter(copy)
        return copy.requires_grad_(tensor.requires_grad)
