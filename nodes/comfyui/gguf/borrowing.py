"""Lets the engine run a model that ComfyUI-GGUF has loaded, by swapping that pack's tensors for ours and back."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import folder_paths
import torch

from ....offload_core.facade import (
    PLAIN_KINDS,
    PURE_LAYERS_FROM,
    GgufTensor,
    block_sizes,
    files_holding,
    gguf_kind,
    is_plain,
    locate,
    plain_parts,
    tensor_of,
)
from ..choices import gguf_files_in
from .layers import DECODES_AT_USE

_PATCHER = "GGUFModelPatcher"
_ITS_OWN_FLOATS = ("F16", "F32")
_PROBED_VALUES = 1024


class _Shell(NamedTuple):
    """All of one of that pack's tensors but its bytes."""

    tensor_class: Any
    attributes: dict[str, Any]
    raw_shape: torch.Size

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Shell":
        return cls(type(tensor), dict(vars(tensor)), tensor.size())

    def around(self, data: torch.Tensor) -> torch.Tensor:
        tensor: torch.Tensor = data.detach().view(self.raw_shape).as_subclass(self.tensor_class)
        vars(tensor).update(self.attributes, patches=[])
        return tensor


def is_its_patcher(patcher: Any) -> bool:
    return type(patcher).__name__ == _PATCHER


def decodes_as_we_do(model: torch.nn.Module) -> bool:
    """False with its Advanced loader's other types, and for a fork that decodes otherwise."""
    probed: dict[str, bool] = {}
    for module, _, tensor in _its_tensors(model):
        if (kind := _kind_of(tensor)) is None or kind in _ITS_OWN_FLOATS:
            continue
        if not hasattr(module, "get_weight") or module.dequant_dtype is not None or module.patch_dtype is not None:
            return False
        if kind not in probed:
            probed[kind] = _decodes_alike(module, tensor, kind)
    return all(probed.values())


def files_of_its_model(model: torch.nn.Module, folder: str) -> tuple[str, ...]:
    paths = (folder_paths.get_full_path(folder, name) for name in gguf_files_in(folder))
    tensors = (tensor for *_, tensor in _its_tensors(model) if len(tensor.shape) > 1)
    parts = [_as_ours(each, kind) for each in tensors if (kind := _kind_of(each))]
    return tuple(files_holding([plain_parts(each)[0] for each in parts], [path for path in paths if path]))


class Borrowed:
    """Holds none of that pack's bytes, so that those which are found in a file leave RAM."""

    def __init__(self, model: torch.nn.Module, dtype: torch.dtype) -> None:
        """Quantized weights are to read as `dtype`."""
        self._shells: dict[tuple[str, str], _Shell] = {}
        paths = {module: path for path, module in model.named_modules()}
        for module, name, tensor in [*_its_tensors(model)]:
            kind, is_table = _kind_of(tensor), isinstance(module, torch.nn.Embedding)
            module._parameters[name] = _as_parameter(
                _as_ours(tensor, kind, torch.float32 if is_table else dtype, is_table)
            )
            if kind is not None:
                self._shells[paths[module], name] = _Shell.of(tensor)
            if kind not in (None, *_ITS_OWN_FLOATS):
                vars(module)[DECODES_AT_USE] = True
            if hasattr(module, "get_weight"):
                PURE_LAYERS_FROM.update({type(module).__module__, type(module).forward.__module__})

    def leave_its_maps(self, model: torch.nn.Module) -> None:
        """Copy what is not on our own maps by now. Nothing guards that pack's against a file that is cut short."""
        for module, name, _ in self._places(model):
            (part,) = plain_parts(tensor := module._parameters[name])
            if locate(part) is None:
                own = part.detach().clone()
                module._parameters[name] = _as_parameter(
                    own if is_plain(tensor) else type(tensor)(tensor.spec, {"blocks": own})
                )

    def give_back(self, model: torch.nn.Module) -> None:
        for module, name, shell in self._places(model):
            tensor, kind = module._parameters[name], shell.attributes["tensor_type"].name
            is_unchanged = gguf_kind(tensor) == kind or (is_plain(tensor) and tensor.dtype == PLAIN_KINDS.get(kind))
            if is_unchanged and tensor.shape == shell.attributes["tensor_shape"]:
                (part,) = plain_parts(tensor)
                module._parameters[name] = shell.around(part if kind in _ITS_OWN_FLOATS else part.view(torch.uint8))
        for module in model.modules():
            vars(module).pop(DECODES_AT_USE, None)

    def _places(self, model: torch.nn.Module) -> Iterator[tuple[Any, str, _Shell]]:
        for path, module in model.named_modules():
            for name, tensor in [*module._parameters.items()]:
                if tensor is not None and (path, name) in self._shells:
                    yield module, name, self._shells[path, name]


def _its_tensors(model: torch.nn.Module) -> Iterator[tuple[Any, str, torch.Tensor]]:
    for module in model.modules():
        for name, tensor in module._parameters.items():
            if tensor is not None and type(tensor).__name__ == "GGMLTensor":
                yield module, name, tensor


def _kind_of(tensor: torch.Tensor) -> str | None:
    """None for one that the pack has computed, which has its class and no type."""
    return getattr(getattr(tensor, "tensor_type", None), "name", None)


def _as_ours(
    tensor: torch.Tensor, kind: str | None, dtype: torch.dtype = torch.float16, as_blocks: bool = False
) -> torch.Tensor:
    """On the same memory."""
    shape = tuple(tensor.shape)
    with torch._C.DisableTorchFunctionSubclass():
        data = torch.Tensor.detach(tensor)
    if kind is None or kind in _ITS_OWN_FLOATS:
        return data
    return tensor_of(GgufTensor(kind, shape, data.reshape(-1)), dtype, as_blocks=as_blocks)


def _as_parameter(values: Any) -> torch.Tensor:
    with torch.inference_mode(values.is_inference()):
        return torch.nn.Parameter(values, False) if is_plain(values) else values.as_parameter()


def _decodes_alike(module: Any, tensor: torch.Tensor, kind: str) -> bool:
    """The blocks are made up, so that nothing is read from that pack's map."""
    values, nbytes = block_sizes(kind)
    # As the upper half of an fp16 number, no byte under 0x40 is infinite.
    data = torch.randint(
        0x40, (_PROBED_VALUES // values * nbytes,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    shape = torch.Size((1, _PROBED_VALUES))
    shell = _Shell(type(tensor), vars(tensor) | {"tensor_shape": shape}, torch.Size((1, len(data))))
    try:
        ours = tensor_of(GgufTensor(kind, shape, data), torch.float32).float()
    except NotImplementedError:
        return False
    return torch.equal(ours.nan_to_num(), module.get_weight(shell.around(data), torch.float32).nan_to_num())
