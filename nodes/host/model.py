"""A ComfyUI model under the engine. It lives on `patcher.model`, which all clones share."""

import threading
import weakref
from collections import Counter
from typing import Any

import comfy.model_management
import torch
from comfy.cli_args import args

from ...offload_core import CheckpointError, offload
from ...offload_core.hosted import Hosted
from ...offload_core.report import Report
from .int8 import shorten_int8_layers
from .recipes import RecipeBook
from .settings import Settings

_models: weakref.WeakSet["OffloadedModel"] = weakref.WeakSet()
_models_lock = threading.Lock()
_spoilt: Counter[str | None] = Counter()


def reports() -> list[Report]:
    """Most recently used first."""
    with _models_lock:
        models = list(_models)
    return [model.handle.report() for model in sorted(models, key=lambda model: model.engine.last_used, reverse=True)]


def times_spoilt(name: str | None) -> int:
    """How many models of this name have had a file change under them. It may be one in the cache."""
    with _models_lock:
        for model in _models:
            if model.name == name and not model.is_spoilt:
                try:
                    model.engine.require_unchanged_files()
                except CheckpointError:
                    model.is_spoilt = True
                    _spoilt[name] += 1
        return _spoilt[name]


class OffloadedModel:
    def __init__(self, model: torch.nn.Module, device: torch.device, name: str, dynamic: bool) -> None:
        shorten_int8_layers(model)
        self._recipes = RecipeBook(model, device, dynamic)
        self.handle = offload(model, device, name=name, entry=model.get_submodule("diffusion_model"))
        self.engine = Hosted(self.handle)
        self.engine.leave_room_for(lambda: int(comfy.model_management.TOTAL_PINNED_MEMORY))
        self.engine.set_recipes(self._recipes.for_patches(self.engine.stored(), {}, {}))
        self.name = name
        self.is_spoilt = self.unload_was_put_off = False
        self._device = device
        self._dynamic = dynamic
        self._patches_id: Any = None
        self._casts_natively = {name: op.comfy_cast_weights for name, op in _ops(model)}
        with _models_lock:
            _models.add(self)

    def load(self, patcher: Any, settings: Settings) -> None:
        """Make the shared model the one that this clone describes."""
        if torch.device(patcher.load_device) != self._device:
            raise RuntimeError(
                f"A model from Load With Offload runs on the device that it was loaded for, {self._device}, "
                f"and not on {patcher.load_device}. Choose the device with ComfyUI's --cuda-device option."
            )
        self.unload_was_put_off = False
        # Some model patches run a VAE inside the forward, and then load again whatever was loaded.
        if self.engine.is_in_step and patcher.patches_uuid == self._patches_id:
            return
        self._refuse_patches_on_swapped_layers(patcher)
        self.use_patches(patcher)
        reserved = None if args.reserve_vram is None else int(comfy.model_management.extra_reserved_memory())
        self.engine.load(settings.budget, settings.priority, auto_keep_free=reserved)

    def unload(self) -> None:
        self.unload_was_put_off = self.engine.is_in_step
        if not self.unload_was_put_off:
            self.handle.free_vram()

    def use_patches(self, patcher: Any) -> None:
        if patcher.patches_uuid != self._patches_id:
            self._patches_id = None
            self._configure_ops(patcher)
            self._recipes.compute_dtype = patcher.model.get_dtype_inference()
            stored = self.engine.stored()
            self.engine.set_recipes(self._recipes.for_patches(stored, patcher.patches, patcher.weight_wrapper_patches))
            self._patches_id = patcher.patches_uuid

    def _refuse_patches_on_swapped_layers(self, patcher: Any) -> None:
        if not (patcher.object_patches and patcher.patches):
            return
        for path, module in patcher.model.named_modules():
            for name, _ in module.named_parameters(recurse=False):
                if f"{path}.{name}" in patcher.patches and not self.engine.serves(module, name):
                    raise RuntimeError(
                        f"Another node has replaced {path}, which a LoRA also changes. Load With Offload cannot "
                        "combine the two: leave one out, or load this model with Load Diffusion Model."
                    )

    def _configure_ops(self, patcher: Any) -> None:
        """Set each op's switches as the stock patcher of this ComfyUI would."""
        for name, op in _ops(patcher.model):
            op.comfy_cast_weights = self._dynamic or patcher.force_cast_weights or self._casts_natively.get(name, True)
            op.comfy_force_cast_weights = patcher.force_cast_weights and not self._dynamic
            op.weight_function = list(patcher.weight_wrapper_patches.get(f"{name}.weight", ()))
            op.bias_function = list(patcher.weight_wrapper_patches.get(f"{name}.bias", ()))
            for function in op.weight_function + op.bias_function:
                if hasattr(function, "move_to"):
                    function.move_to(device=patcher.load_device)


def _ops(model: torch.nn.Module) -> list[tuple[str, Any]]:
    return [(name, module) for name, module in model.named_modules() if hasattr(module, "comfy_cast_weights")]
