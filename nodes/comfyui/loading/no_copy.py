"""Makes the stock loader adopt a checkpoint's tensors instead of copying them, through torch's own hooks."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import comfy.model_management
import torch
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.overrides import TorchFunctionMode

from ....offload_core.facade import PLAIN_DTYPE_ATTRIBUTE, locate
from ..running.stock_state import fill_in_and_cast_buffers

_LAZY = "_spillway_is_lazy"

Fit = Callable[[torch.nn.Module, dict[str, torch.Tensor], str], None]


@contextlib.contextmanager
def loading_without_copies(fit: Fit | None = None) -> Iterator[None]:
    """`fit` may change a module's tensors in the state dict, just before that module loads them."""
    thread = threading.get_ident()
    hooks: dict[torch.nn.Module, Any] = {}
    lazy: set[torch.nn.Module] = set()

    def before_loading(
        module: torch.nn.Module, state_dict: Any, prefix: str, metadata: dict[str, Any], *_: Any
    ) -> None:
        metadata["assign_to_params_buffers"] = True
        if fit is not None:
            fit(module, state_dict, prefix)

    def load_lazy(module: torch.nn.Module, *args: Any) -> None:
        before_loading(module, *args)
        type(module)._load_from_state_dict(module, *args)

    def on_parameter(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> Any:
        if threading.get_ident() != thread or module in hooks:
            return None
        hooks[module] = module.register_load_state_dict_pre_hook(before_loading)
        # Nothing touches these pages, but Windows would charge the whole model to the page file for them.
        if name == "weight" and _is_linear_op_being_built(module):
            return torch.nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
        return None

    def on_module(parent: torch.nn.Module, name: str, module: torch.nn.Module | None) -> None:
        if threading.get_ident() == thread and module is not None and _is_lazy(module) and module not in lazy:
            lazy.add(module)
            # Its own loading runs no hooks.
            module.__dict__.update(_load_from_state_dict=functools.partial(load_lazy, module), **{_LAZY: True})

    registrations = [
        register_module_parameter_registration_hook(on_parameter),
        register_module_module_registration_hook(on_module),
    ]
    try:
        with torch.inference_mode(False), torch.no_grad(), _CopyOnWrite(), _staying_on_the_host():
            yield
    finally:
        for hook in (*registrations, *hooks.values()):
            hook.remove()
        for module in lazy:
            del module.__dict__["_load_from_state_dict"]


def missing_share(model: torch.nn.Module) -> float:
    """Of the linears' weights, those that the file did not have. Call before `finish_loading`."""
    ops = [op for op in model.modules() if hasattr(op, "comfy_cast_weights") and hasattr(op, "in_features")]
    sizes = [(op.in_features * op.out_features, _is_missing(op._parameters.get("weight"))) for op in ops]  # type: ignore[operator]
    return float(sum(size for size, is_missing in sizes if is_missing) / max(1, sum(size for size, _ in sizes)))


def finish_loading(model: torch.nn.Module, dynamic: bool, channels_last: bool) -> None:
    """Do what stock's copying would have done, or note it for the tensors that stay as the file has them."""
    fill_in_and_cast_buffers(model, casts=True)
    with torch.inference_mode(False):
        for module in model.modules():
            for name, parameter in module.named_parameters(recurse=False):
                if type(parameter) is not torch.nn.Parameter:
                    continue
                if channels_last and parameter.dim() == 4:
                    parameter.data = parameter.detach().to(memory_format=torch.channels_last)
                else:
                    parameter.data = parameter.detach().contiguous()
                dtype = getattr(module, f"{name}_comfy_model_dtype", None)
                # Stock leaves a lazy layer in the file's type.
                if dtype is not None and not dynamic and _LAZY not in module.__dict__:
                    parameter.__dict__[PLAIN_DTYPE_ATTRIBUTE] = dtype


@contextlib.contextmanager
def _staying_on_the_host() -> Iterator[None]:
    """Keep ComfyUI from building a checkpoint's model on the GPU, for which it has no option."""
    manager = comfy.model_management
    state, smart_memory_is_off = manager.vram_state, manager.DISABLE_SMART_MEMORY
    manager.DISABLE_SMART_MEMORY = True
    if state is manager.VRAMState.HIGH_VRAM:
        manager.vram_state = manager.VRAMState.NORMAL_VRAM
    try:
        yield
    finally:
        manager.vram_state, manager.DISABLE_SMART_MEMORY = state, smart_memory_is_off


def _is_missing(weight: torch.Tensor | None) -> bool:
    if weight is None or weight.is_meta:
        return True
    # With dynamic VRAM, stock has put in zeros already.
    is_own = type(weight) is torch.nn.Parameter and weight.dtype == torch.float32 and locate(weight) is None
    return is_own and not (weight[0].any() or weight.any())


def _is_linear_op_being_built(module: torch.nn.Module) -> bool:
    """ComfyUI notes each parameter's type once the model is built, before it loads any."""
    is_linear_op = isinstance(module, torch.nn.Linear) and hasattr(module, "comfy_cast_weights")
    return is_linear_op and not hasattr(module, "weight_comfy_model_dtype")


def _is_lazy(module: torch.nn.Module) -> bool:
    """Whether it is a linear or an embedding that dynamic VRAM built with no memory for its weight."""
    if not (hasattr(module, "comfy_cast_weights") and hasattr(module, "weight_comfy_model_dtype")):
        return False
    weight = module._parameters.get("weight")
    return isinstance(module, torch.nn.Linear | torch.nn.Embedding) and (weight is None or weight.is_meta)


class _CopyOnWrite(TorchFunctionMode):
    """Copies a mapped tensor before a key conversion writes to it, which would kill the process."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_")
        if writes and args and type(args[0]) is torch.Tensor and locate(args[0]) is not None:
            target = args[0]
            whole = target if target._base is None else target._base
            geometry = target.size(), target.stride(), target.storage_offset()
            whole.data = whole.clone()
            target.data = whole.as_strided(*geometry)
        return func(*args, **(kwargs or {}))
