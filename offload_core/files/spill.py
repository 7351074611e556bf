"""Copies tensors into a spill file, keeping their class, strides and shared memory."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ..base.layout import Layout, plain_parts
from ..base.scope import Scope
from ..base.sizes import ALIGNMENT
from ..base.subclassing import mark_as_parameter
from .file_map import locate
from .spill_file import write_spill_file


def spill_in_place(tensors: Sequence[torch.Tensor], scope: Scope) -> list[torch.Tensor]:
    """Move tensors into a file, and return them. Only a subclass that wraps others becomes a new object."""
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
    """Group tensors by the bytes that they span, so that a slice takes only its own span to the file."""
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
