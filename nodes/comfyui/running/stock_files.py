"""Moves a stock-loaded module's weights onto maps of their files, and back.

With dynamic VRAM, stock has left them on a read-only map of its own, and says where. Without, it has copied them to
RAM, where any node may have changed them. Such a weight goes to a file only if it equals a tensor there, to the bit.
"""

import functools
import os
import sys
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ....offload_core.facade import (
    PLAIN_DTYPE_ATTRIBUTE,
    CheckpointError,
    FileMap,
    FileSpan,
    Scope,
    TensorIndex,
    is_plain,
    locate,
    mark_as_parameter,
    mend_broken_parameters,
    plain_parts,
    set_data,
    with_parts,
)

_WORKERS = min(8, os.cpu_count() or 1)


class StockFiles:
    def __init__(self, name: str, paths: Sequence[str]) -> None:
        self._name = name
        self._paths = paths
        self._maps: dict[int, FileMap] = {}  # By stock's handle of the file.
        self._stocks_own: dict[Hashable, torch.Tensor] = {}  # By our view of the same bytes.

    def move_onto_files(self, model: torch.nn.Module, may_map: bool, scope: Scope) -> None:
        mend_broken_parameters(model)
        _change_parameters(model, self._on_our_map)
        copies = [each for each in model.parameters() if each.dim() > 1 and not (each.is_meta or _is_on_file(each))]
        if may_map and copies and (index := TensorIndex(self._paths)):
            workers = ThreadPoolExecutor(_WORKERS, "spillway-compare")
            try:
                found = {}
                for parameter, on_file in zip(
                    copies, workers.map(functools.partial(_on_file, index), copies), strict=True
                ):
                    found[id(parameter)] = on_file
                    scope.advance(len(found), len(copies))
            finally:
                workers.shutdown(cancel_futures=True)
            index.require_unchanged()
            _change_parameters(model, lambda each: found.get(id(each), each))

    def move_off_files(self, model: torch.nn.Module) -> None:
        """Leave each weight where stock had it: on stock's map, or in RAM where it can be written."""
        _change_parameters(model, self._as_stock_had_it)
        for parameter in model.parameters():
            parameter.__dict__.pop(PLAIN_DTYPE_ATTRIBUTE, None)

    def _on_our_map(self, parameter: torch.Tensor) -> torch.Tensor:
        def mapped(part: torch.Tensor) -> torch.Tensor:
            place = getattr(part.untyped_storage(), "_comfy_tensor_file_slice", None)
            if place is None or not isinstance(place.file_ref, int):
                return part
            if place.file_ref not in self._maps:
                self._maps[place.file_ref] = self._map_of(place.file_ref)
            file_map = self._maps[place.file_ref]
            if place.offset + place.size > len(file_map):
                raise CheckpointError(f"{self._name} has been cut short since it was loaded. Queue the job again.")
            flat = file_map.tensor(place.offset, part.dtype, (place.size // part.itemsize,))
            ours = flat.as_strided(part.shape, part.stride(), part.storage_offset()).detach()
            self._stocks_own[_view_key(ours)] = part.detach()
            return ours

        return _with_changed_parts(parameter, mapped)

    def _as_stock_had_it(self, parameter: torch.Tensor) -> torch.Tensor:
        if not (is_plain(parameter) or is_traceable_wrapper_subclass(parameter)):
            return parameter  # Another pack's.
        dtype = parameter.__dict__.get(PLAIN_DTYPE_ATTRIBUTE)

        def unmapped(part: torch.Tensor) -> torch.Tensor:
            span = _place_in_model_file(part)
            if span is None:
                return part if dtype is None else part.detach().to(dtype)
            values = self._stocks_own.get(_view_key(part))
            values = part.detach().to(dtype or part.dtype, copy=True) if values is None else values
            span.file_map.require_unchanged()
            return values

        return _with_changed_parts(parameter, unmapped)

    def _map_of(self, handle: int) -> FileMap:
        """Map the file by stock's handle, since its path may lead to another file by now."""
        with open(_descriptor_for(handle), "rb") as file:
            opened = os.fstat(file.fileno())
            same = (each for each in map(Path, self._paths) if each.exists() and os.path.samestat(each.stat(), opened))
            if not opened.st_size:
                raise CheckpointError(f"{self._name} has been emptied since it was loaded. Queue the job again.")
            return FileMap.of(file, next(same, Path(self._name)), replaceable=True)


def files_named_by(patcher: Any) -> tuple[str, ...]:
    """The files among the arguments that the patcher's loader recorded, whoever wrote that loader."""
    _, arguments, *_ = getattr(patcher, "cached_patcher_init", None) or (None, ())
    values = [each for value in arguments for each in (value if isinstance(value, list | tuple) else [value])]
    return tuple(os.fspath(each) for each in values if isinstance(each, str | Path) and os.path.isfile(each))  # noqa: PTH113


def _on_file(index: TensorIndex, parameter: torch.Tensor) -> torch.Tensor:
    """The parameter itself, if no file has it. A quantized one's parts must be there in their own type."""
    with torch.no_grad():
        return _with_changed_parts(parameter, lambda part: index.find(part, may_cast=is_plain(parameter)))


def _view_key(part: torch.Tensor) -> Hashable:
    return part.data_ptr(), part.dtype, part.shape, part.stride()


def _place_in_model_file(part: torch.Tensor) -> FileSpan | None:
    """A spill file's tensors can be written, and may stay where they are."""
    span = locate(part) if part.device.type == "cpu" else None
    return span if span is not None and span.file_map.path is not None else None


def _is_on_file(parameter: torch.Tensor) -> bool:
    return any(part.device.type == "cpu" and locate(part) for part in plain_parts(parameter))


def _with_changed_parts(parameter: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """The parameter itself, if no part changes."""
    before = plain_parts(parameter)
    after = [*map(change, before)]
    if all(new is old for new, old in zip(after, before, strict=True)):
        return parameter
    if is_plain(parameter):
        return after[0]
    remaining = iter(after)
    with torch.inference_mode(not parameter.requires_grad):  # As stock's loaders make it.
        return with_parts(parameter, lambda _: next(remaining))


def _change_parameters(model: torch.nn.Module, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """A plain parameter stays the same object, since other packs may hold it."""
    replaced: dict[int, Any] = {}
    parameters = list(model.parameters())
    for parameter in parameters:
        with torch.inference_mode(parameter.is_inference()):
            if (values := change(parameter)) is parameter:
                continue
            if is_plain(parameter):
                parameter.__dict__.setdefault(PLAIN_DTYPE_ATTRIBUTE, parameter.dtype)
                set_data(parameter, values)
            else:
                mark_as_parameter(replaced.setdefault(id(parameter), values))
    for own in (module._parameters for module in model.modules()):
        own.update({name: replaced[id(each)] for name, each in own.items() if id(each) in replaced})


def _descriptor_for(handle: int) -> int:
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        process = _winapi.GetCurrentProcess()
        own = _winapi.DuplicateHandle(process, handle, process, 0, False, _winapi.DUPLICATE_SAME_ACCESS)
        return msvcrt.open_osfhandle(own, os.O_RDONLY)
    return os.dup(handle)
