"""A ComfyUI model under the engine. It lives on `patcher.model`, which all clones share."""

import itertools
import threading
import weakref
from collections import Counter
from enum import Enum
from typing import Any

import comfy.memory_management
import comfy.model_management
import torch
from comfy.cli_args import args

from ...offload_core import CheckpointError, Scope, offload
from ...offload_core.encodings.base import Packing
from ...offload_core.hosted import Hosted
from ...offload_core.ram.share import HostRam
from .int8 import shorten_int8_layers
from .neighbours import SetAside, unload_clones
from .progress import watched_by_comfyui
from .recipes import RecipeBook
from .settings import Memory, Settings

USE_STOCK = "or use a stock loader and no Spillway node for this model."

watchers: set[str] = set()  # The clients that have the panel open.

_ids = itertools.count(1)
_models: weakref.WeakSet["OffloadedModel"] = weakref.WeakSet()
_models_lock = threading.Lock()
_spoilt: Counter[str | None] = Counter()


class Kind(Enum):
    MODEL = "model"
    CLIP = "clip"
    VAE = "vae"

    def network_of(self, model: torch.nn.Module) -> torch.nn.Module:
        return model.get_submodule("diffusion_model" if self is Kind.MODEL else "")

    def patcher_of(self, owner: Any) -> Any:
        return owner if self is Kind.MODEL else owner.patcher


def offloaded_models() -> list["OffloadedModel"]:
    """Most recently used first."""
    with _models_lock:
        models = list(_models)
    return sorted(models, key=lambda model: model.engine.last_used, reverse=True)


def times_spoilt(name: str | None) -> int:
    """How many models of this name have had a file change under them. None stands for all from stock loaders."""
    for model in offloaded_models():
        if (None if model.is_adopted else model.name) == name:
            model.has_lost_a_file()
    return _spoilt[name]


class OffloadedModel:
    def __init__(
        self,
        model: torch.nn.Module,
        kind: Kind,
        name: str,
        device: torch.device,
        dynamic: bool,
        compute_dtype: torch.dtype | None,
    ) -> None:
        """A diffusion model has no `compute_dtype` of its own, since a patch may change it."""
        shorten_int8_layers(model)
        self.id = next(_ids)
        self.kind = kind
        self.name = name
        self.is_adopted = self.unload_was_put_off = self._is_spoilt = False
        self.neighbours: SetAside | None = None  # For the length of a run.
        self.asked_to_free: set[Memory] = set()
        self._dynamic = dynamic
        self._compute_dtype = compute_dtype
        self._packing: Packing | None = None
        self._patches_id: Any = None
        self._casts_natively = {name: op.comfy_cast_weights for name, op in _ops(model)}
        self._start_engine(model, device)
        with _models_lock:
            _models.add(self)

    @property
    def is_running(self) -> bool:
        return self.neighbours is not None

    def free_as_asked(self) -> None:
        """Safe from any thread. A running model would only load again, so it frees when its run ends."""
        engine = self.engine  # A move to another device releases it, and then puts another in its place.
        with engine.arbiter.lock:
            asked = set() if self.is_running or engine.is_released else self.asked_to_free.copy()
            if Memory.VRAM in asked:
                self.handle.free_vram()
                comfy.model_management.soft_empty_cache()
            if Memory.RAM in asked:
                self.handle.free_ram()
            self.asked_to_free -= asked

    def has_lost_a_file(self) -> bool:
        """It may be one in the cache."""
        if not self._is_spoilt:
            try:
                self.engine.require_unchanged_files()
            except CheckpointError:
                self._is_spoilt = True
                _spoilt[None if self.is_adopted else self.name] += 1
        return self._is_spoilt

    def pack(self, packing: Packing, scope: Scope) -> None:
        self.engine.pack(packing, scope)
        self._packing = packing

    def follow_device(self, patcher: Any) -> None:
        """ComfyUI's Select Device nodes, and other packs, only change a clone's `load_device`."""
        device = torch.device(patcher.load_device)
        if device != self._device:
            torch.empty(0, device=device)  # One that does not exist fails here, with the model still whole.
            unload_clones(patcher)
            patcher.unpatch_model(unpatch_weights=False)
            self.handle.release()
            self._start_engine(patcher.model, device)
            if self._packing is not None:
                self.pack(self._packing, watched_by_comfyui())

    def load(self, patcher: Any, settings: Settings) -> None:
        """Make the shared model the one that this clone describes."""
        self.unload_was_put_off = False
        if self.neighbours is not None:
            self.neighbours.put_back()
        # Some model patches run a VAE inside the forward, and then load again whatever was loaded.
        if self.engine.is_in_step and patcher.patches_uuid == self._patches_id:
            return
        self._refuse_patches_on_swapped_layers(patcher)
        self.use_patches(patcher)
        reserved = None if args.reserve_vram is None else int(comfy.model_management.extra_reserved_memory())
        ask_host = None if self.neighbours is None else self.neighbours.free_vram
        self.engine.load(settings.budget, settings.priority, reserved, ask_host)

    def unload(self) -> None:
        self.unload_was_put_off = self.engine.is_in_step
        if not self.unload_was_put_off:
            self.handle.free_vram()

    def use_patches(self, patcher: Any) -> None:
        if patcher.patches_uuid != self._patches_id:
            self._patches_id = None
            self._configure_ops(patcher)
            self._recipes.compute_dtype = self._compute_dtype or patcher.model.get_dtype_inference()
            stored = self.engine.stored()
            self.engine.set_recipes(self._recipes.for_patches(stored, patcher.patches, patcher.weight_wrapper_patches))
            self._patches_id = patcher.patches_uuid

    def _start_engine(self, model: Any, device: torch.device) -> None:
        self._recipes = RecipeBook(model, device, self._dynamic, self._compute_dtype or model.get_dtype_inference())
        self.handle = offload(model, device, name=self.name, entry=self.kind.network_of(model))
        self.engine = Hosted(self.handle)
        self.engine.leave_room_for(_ram_of_comfyui)
        self.engine.time_runs_while(lambda: bool(watchers))
        self._device = device
        self._patches_id = None
        self.engine.set_recipes(self._recipes.for_patches(self.engine.stored(), {}, {}))

    def _refuse_patches_on_swapped_layers(self, patcher: Any) -> None:
        if not (patcher.object_patches and patcher.patches):
            return
        for path, module in patcher.model.named_modules():
            for name, _ in module.named_parameters(recurse=False):
                if f"{path}.{name}" in patcher.patches and not self.engine.serves(module, name):
                    raise RuntimeError(
                        f"Another node has replaced {path}, which a LoRA also changes. Spillway cannot "
                        f"combine the two: leave one out, {USE_STOCK}"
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


def _ram_of_comfyui() -> HostRam:
    # Below this headroom ComfyUI drops nodes' outputs, the conditioning among them. Older versions have none.
    headroom = getattr(comfy.memory_management, "RAM_CACHE_HEADROOM", 0)
    return HostRam(int(comfy.model_management.TOTAL_PINNED_MEMORY), int(headroom))


def _ops(model: torch.nn.Module) -> list[tuple[str, Any]]:
    return [(name, module) for name, module in model.named_modules() if hasattr(module, "comfy_cast_weights")]
