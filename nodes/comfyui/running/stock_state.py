"""What stock patchers keep on a module that they share with ours."""

import uuid
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import comfy.ops
import comfy.utils
import torch

from ....offload_core.facade import (
    EncodedWeight,
    NotCopied,
    PlainState,
    Stored,
    is_left_over,
    named_modules,
    own_copy_of,
)
from ..origin import Origin
from .neighbours import unload_clones

# What clones of one model share, beside the model.
SHARED_BY_CLONES = ("backup", "backup_buffers", "object_patches_backup", "pinned", "hook_backup")
_SWITCHES = ("comfy_cast_weights", "comfy_force_cast_weights", "weight_function", "bias_function")
# Dynamic VRAM's handles of its own memory. With them an op would fetch its weight by itself, and a copy free them.
_HANDLES_ON_OPS = (
    "_v",
    "_v_weight",
    "_v_bias",
    "_pins",
    "_pin_state",
    "weight_lowvram_function",
    "bias_lowvram_function",
)
# Without these, an op would quantize its input for the file's own kernel, and fused paths would skip its forward.
_FOR_ENCODED_WEIGHT = {"layout_type": None, "comfy_force_forward": True}
_HANDLES_ON_MODEL = ("dynamic_vbars", "dynamic_pins", "dynamic_patchers")


def unload_stock(patcher: Any, origin: Origin) -> None:
    """Take off the module whatever the stock clone that ran last has put on it."""
    unload_clones(patcher)
    stock = origin.stock_class(patcher.model, patcher.load_device, patcher.offload_device, size=1)
    vars(stock).update({name: vars(patcher)[name] for name in SHARED_BY_CLONES if name in vars(patcher)})
    stock.unpatch_model(patcher.offload_device, unpatch_weights=True)


def fill_in_and_cast_buffers(model: torch.nn.Module, casts: bool) -> None:
    """As stock's loading does, which has warned of what the file lacks. No buffer stays on a file's map."""
    with torch.inference_mode(False):
        for module in model.modules():
            for name, parameter in module.named_parameters(recurse=False):
                if parameter.is_meta:
                    module._parameters[name] = torch.nn.Parameter(torch.zeros_like(parameter, device="cpu"), False)
            for name, buffer in module.named_buffers(recurse=False) if casts else ():
                module._buffers[name] = buffer.to(getattr(module, f"{name}_comfy_model_dtype", buffer.dtype), copy=True)


def undo_object_patches(model: torch.nn.Module, backup: dict[str, Any]) -> None:
    for key, value in backup.items():
        comfy.utils.set_attr(model, key, value)
    backup.clear()


def keep_values_in(backup: dict[str, Any]) -> None:
    """Replace with real tensors the placeholders that a stock clone put in its backup while we had the module."""
    for key, kept in backup.items():
        if is_left_over(kept.weight):
            backup[key] = kept._replace(weight=own_copy_of(kept.weight))


class OpSwitches:
    """Sets each op's switches as the stock patcher of this ComfyUI would, and later puts back what they were."""

    def __init__(self, model: torch.nn.Module, dynamic: bool) -> None:
        self._dynamic = dynamic
        self._before: weakref.WeakKeyDictionary[torch.nn.Module, dict[str, Any]] = weakref.WeakKeyDictionary()
        self._formats: weakref.WeakKeyDictionary[torch.nn.Module, dict[str, Any]] = weakref.WeakKeyDictionary()
        for op in model.modules():
            if hasattr(op, "comfy_cast_weights"):
                self._note(op)

    def set_for(self, patcher: Any, stored: Mapping[str, Stored]) -> None:
        for name, op in named_modules(patcher.model):
            if not hasattr(op, "comfy_cast_weights"):
                continue
            self._note(op)
            casts = self._before[op].get("comfy_cast_weights", getattr(type(op), "comfy_cast_weights", False))
            op.comfy_cast_weights = self._dynamic or patcher.force_cast_weights or casts
            op.comfy_force_cast_weights = patcher.force_cast_weights and not self._dynamic
            op.weight_function = list(patcher.weight_wrapper_patches.get(f"{name}.weight", ()))
            op.bias_function = list(patcher.weight_wrapper_patches.get(f"{name}.bias", ()))
            self._set_format(op, weight := stored.get(f"{name}.weight"))
            if self._dynamic and not patcher.hook_patches and _becomes_fp8_on_arrival(op, weight):
                op.bias_function.append(_unchanged)  # Any function turns its fp8 product off.
            for function in op.weight_function + op.bias_function:
                if hasattr(function, "move_to"):
                    function.move_to(device=patcher.load_device)

    def put_back(self, stock_has_set_them: bool) -> None:
        for op, before in self._before.items():
            self._set_format(op, None)
            if stock_has_set_them:
                vars(op).update({key: value for key, value in before.items() if key not in vars(op)})
                continue
            for key in _SWITCHES:
                vars(op).pop(key, None)
            # Lists of its own: stock extends them, and the class's are every op's.
            vars(op).update({"weight_function": [], "bias_function": []} | before)

    def _set_format(self, op: Any, weight: Stored | None) -> None:
        if weight is not None and isinstance(weight.tensor, EncodedWeight):
            self._formats.setdefault(op, {key: vars(op)[key] for key in _FOR_ENCODED_WEIGHT if key in vars(op)})
            vars(op).update(_FOR_ENCODED_WEIGHT)
        elif op in self._formats:
            for key in _FOR_ENCODED_WEIGHT:
                vars(op).pop(key, None)
            vars(op).update(self._formats.pop(op))

    def _note(self, op: torch.nn.Module) -> None:
        if op not in self._before:
            switches = {key: vars(op)[key] for key in _SWITCHES if key in vars(op)}
            self._before[op] = switches | {key: vars(op).pop(key) for key in _HANDLES_ON_OPS if key in vars(op)}


def _becomes_fp8_on_arrival(op: torch.nn.Module, weight: Stored | None) -> bool:
    """With dynamic VRAM, stock's layer sees only the file's type, and so does not multiply in fp8."""
    if weight is None or isinstance(weight.tensor, EncodedWeight) or not isinstance(op, comfy.ops.fp8_ops.Linear):
        return False
    return weight.tensor.dtype != torch.float8_e4m3fn


def _unchanged(bias: torch.Tensor) -> torch.Tensor:
    return bias


class StateWithoutHandles(PlainState):
    """Keeps dynamic VRAM's handles out of copies. They stay on the model, where stock clones read them."""

    def __call__(self) -> Any:
        return {name: value for name, value in super().__call__().items() if name not in _HANDLES_ON_MODEL}


class Claim(NotCopied):
    """Stands in the module's `current_weight_patches_uuid` while the engine has it.

    Nothing else tells us that a stock clone is about to load. The first thing that one does is to compare this with its
    own id, to learn whether the module still has its patches.
    """

    def __init__(self, give_back: Callable[[], None]) -> None:
        self.replaced = uuid.uuid4()  # No clone's, so that stock then patches afresh.
        self._give_back = weakref.WeakMethod(give_back)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, uuid.UUID) and (give_back := self._give_back()) is not None:
            give_back()
        return other is self

    __hash__ = object.__hash__
