"""A budget for a model whose own pack loads and patches its weights, in a form that only that pack knows."""

from typing import Any

import comfy.model_management
import comfy.model_patcher
import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ....offload_core.facade import AUTO, Priority, arbiter_for, format_size, plain_parts, resolve_device
from ..settings import HasSettings, Settings

_STOCK_PATCHERS = (comfy.model_patcher.ModelPatcher, comfy.model_patcher.CoreModelPatcher)
_HANDLING_WEIGHTS = {
    *("load", "partially_load", "partially_unload", "patch_model", "unpatch_model", "patch_weight_to_device"),
    *("_load_list", "is_dynamic"),
}


def handles_its_own_weights(patcher: Any) -> bool:
    """Whether its pack loads or patches weights by code that the engine would have to replace."""
    if type(patcher) not in _STOCK_PATCHERS:
        classes = [each for each in type(patcher).__mro__ if each is not comfy.model_patcher.ModelPatcher]
        if any(_HANDLING_WEIGHTS & vars(each).keys() for each in classes):
            return True
    return overrides_weight_methods(patcher) or any(map(_has_its_own_format, patcher.model.modules()))


def overrides_weight_methods(patcher: Any) -> bool:
    """On the object itself."""
    return bool(_HANDLING_WEIGHTS & vars(patcher).keys())


def _has_its_own_format(op: torch.nn.Module) -> bool:
    converts = getattr(type(op), "set_weight", None) or getattr(type(op), "convert_weight", None)
    if converts is not None and not converts.__module__.startswith("comfy."):
        return True
    return any(
        not (type(each).__module__.startswith(("torch.", __name__.partition(".nodes.")[0] + ".")))
        and not is_traceable_wrapper_subclass(each)
        for each in op.parameters(recurse=False)
    )


def require_can_hold(settings: Settings, patcher: Any, node_name: str) -> None:
    if settings.budget.ram != AUTO or settings.priority is not Priority.normal or settings.is_converted:
        raise ValueError(
            f"{node_name}: this model's own pack ({type(patcher).__name__}) moves its weights, so `ram` must be auto, "
            "`priority` normal, and `weights` and `compute` unchanged. `vram`, `keep_free` and `after_use` work."
        )


class Capped(HasSettings):
    """Comes before that pack's patcher class, and offers it no more memory than the budget allows."""

    def clone(self: Any, *args: Any, **kwargs: Any) -> Any:
        own_class, clone = type(self), super().clone(*args, **kwargs)  # type: ignore[misc]
        if not isinstance(clone, Capped) and isinstance(clone, own_class.__bases__[-1]):  # Some name their own class.
            clone.__class__ = own_class
        return clone

    def partially_load(self: Any, device_to: torch.device, extra_memory: float = 0, *args: Any, **kwargs: Any) -> Any:
        budget, arbiter = self.settings.budget, arbiter_for(resolve_device(device_to))
        allowed = budget.cap(arbiter)
        if (keep_free := budget.keep_free.resolve(arbiter.total_bytes)) is not None:
            manager = comfy.model_management
            free = manager.get_free_memory(device_to) - keep_free - manager.minimum_inference_memory()
            allowed = min(allowed, max(0, int(self.loaded_size() + free)))
        extra = min(extra_memory, allowed - self.loaded_size())
        loaded = super().partially_load(device_to, extra, *args, **kwargs)  # type: ignore[misc]
        if self.is_dynamic():  # It loads as it runs, up to this address.
            self._vbar_get().set_watermark(max(0, allowed - self.model.model_loaded_weight_memory))
        elif device_to != self.offload_device and budget.vram != AUTO:
            self._require_kept(budget.cap(arbiter), device_to)
        return loaded

    def _require_kept(self: Any, cap: int, device: torch.device) -> None:
        """Some packs place layers by settings of their own, whatever memory they are offered."""
        tensors = (part for parameter in self.model.parameters() for part in plain_parts(parameter))
        if (loaded := sum(each.nbytes for each in tensors if each.device == device)) > cap:
            raise ValueError(
                f"This model's own pack put {format_size(loaded, round_up=True)} of it on the card, over its vram "
                f"budget of {format_size(cap)}. Raise `vram` to that, or set the limit in that pack's loader."
            )
