"""The ModelPatcher through which ComfyUI's memory manager reaches the engine.

Newer ComfyUI versions add arguments, so every override takes and forwards what it does not know.
"""

from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP

from .model import USE_STOCK, OffloadedModel
from .settings import Settings

COMPILE_KEY = "torch.compile"
_SETTINGS_KEY = "spillway"
# A patcher's attributes that describe its model or its loading. All the others are what nodes have done to it.
_OF_THE_MODEL = {
    *("model", "size", "parent", "load_device", "offload_device", "cached_patcher_init", "clone_base_uuid"),
    *("backup", "backup_buffers", "object_patches_backup", "pinned", "is_injected"),
    *("hook_backup", "cached_hook_patches", "current_hooks"),
}


class SpillwayPatcher(ModelPatcher):
    @property
    def offloaded(self) -> OffloadedModel:
        offloaded: OffloadedModel = self.model.spillway
        return offloaded

    @property
    def settings(self) -> Settings:
        return self.get_attachment(_SETTINGS_KEY) or Settings()

    @settings.setter
    def settings(self, settings: Settings) -> None:
        self.set_attachments(_SETTINGS_KEY, settings)

    def take_patches_of(self, stock: ModelPatcher) -> None:
        """Take the LoRAs, patches and options of a stock patcher of the same file."""
        own, copied = self.__dict__, vars(stock.clone())
        own.update({name: copied[name] for name in own.keys() & copied.keys() - _OF_THE_MODEL})

    def loaded_size(self, *args: Any, **kwargs: Any) -> int:
        """What ComfyUI can get before this model is empty, which includes all that our models of lower rank hold.

        Asked for more than this, ComfyUI empties the model outright, where it would otherwise let the arbiter choose.
        """
        engine = self.offloaded.engine
        return engine.held_bytes + engine.held_below_bytes

    def model_size(self, *args: Any, **kwargs: Any) -> int:
        """ComfyUI clears room for the part that is not loaded. The file's size would flush every other model."""
        neighbours = self.offloaded.neighbours
        if neighbours is not None and neighbours.are_back:  # Loaded again within its run, as after a ControlNet's VAE.
            return self.loaded_size()
        return self.loaded_size() + max(0, self.offloaded.engine.wanted_bytes(self.settings.budget))

    def current_loaded_device(self, *args: Any, **kwargs: Any) -> Any:
        """Were it another, ComfyUI would clear room for the loaded part too."""
        return self.load_device

    def model_mmap_residency(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """Older versions look at every weight's storage here, which would copy it. None is in a map of theirs."""
        return 0, self.model_size()

    def get_free_memory(self, device: torch.device, *args: Any, **kwargs: Any) -> Any:
        """This decides how conds are batched, and so the last bits: it must not depend on our budgets."""
        arbiter = self.offloaded.engine.arbiter
        with arbiter.lock:  # Memory that another thread frees between the two readings would be in neither.
            return super().get_free_memory(device, *args, **kwargs) + arbiter.held_bytes()

    def partially_load(self, device_to: torch.device, *args: Any, **kwargs: Any) -> int:
        self.offloaded.follow_device(self)
        held = self.offloaded.engine.held_bytes
        with self.use_ejected(skip_and_inject_on_exit_only=True):
            self.unpatch_model(unpatch_weights=False)
            self.patch_model(load_weights=False)
            try:
                self.load(device_to)
            except BaseException:
                self.detach()  # ComfyUI will not list this model, so it could never ask for the memory back.
                raise
        return self.offloaded.engine.held_bytes - held

    def load(
        self,
        device_to: torch.device | None = None,
        lowvram_model_memory: float = 0,
        force_patch_weights: bool = False,
        full_load: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if any(hasattr(patch, "_orig_mod") for patch in self.object_patches.values()):
            raise _compile_error()
        with self.use_ejected():
            self.offloaded.load(self, self.settings)
            self.model.device = self.load_device
            self.model.current_weight_patches_uuid = self.patches_uuid
            for callback in self.get_all_callbacks(CallbacksMP.ON_LOAD):
                callback(self, device_to, lowvram_model_memory, force_patch_weights, full_load)
            self.apply_hooks(self.forced_hooks, force_apply=True)

    def partially_unload(self, device_to: torch.device, memory_to_free: float = 0, *args: Any, **kwargs: Any) -> int:
        """ComfyUI knows no priority, so the arbiter chooses which of our models pays."""
        arbiter = self.offloaded.engine.arbiter
        return arbiter.shed(int(min(memory_to_free + 1, arbiter.total_bytes))) if memory_to_free > 0 else 0

    def unpatch_model(self, device_to: Any = None, unpatch_weights: bool = True, *args: Any, **kwargs: Any) -> None:
        # The base class would move the whole model. Host state and the plan stay, for a quick return.
        super().unpatch_model(None, False, *args, **kwargs)
        if unpatch_weights:
            self.offloaded.unload()
            self.model.device = self.offload_device

    def patch_hook_weight_to_device(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError(f"Hook LoRAs do not work with Spillway. Apply the LoRA with Load LoRA, {USE_STOCK}")

    def add_wrapper_with_key(self, wrapper_type: str, key: str | None, *args: Any, **kwargs: Any) -> None:
        if key == COMPILE_KEY:
            raise _compile_error()
        super().add_wrapper_with_key(wrapper_type, key, *args, **kwargs)

    def get_key_patches(self, *args: Any, **kwargs: Any) -> Any:
        with self.offloaded.engine.showing_stored():
            return super().get_key_patches(*args, **kwargs)

    def model_state_dict_for_saving(self, model: Any = None, *args: Any, **kwargs: Any) -> dict[str, torch.Tensor]:
        """The weights exactly as a sampler would use them."""
        self.offloaded.use_patches(self)
        state = (self.model if model is None else model).state_dict()
        return {key: tensor.to("cpu", copy=True) for key, tensor in state.items()}

    def state_dict_for_saving(self, *args: Any, **kwargs: Any) -> Any:
        """As newer versions do it. Older ones would read the weights past `model_state_dict_for_saving`."""
        network = self.model_state_dict_for_saving(self.model.diffusion_model)
        return self.model.state_dict_for_saving(network, *args, **kwargs)

    def patch_weight_to_device(
        self, key: str, device_to: Any = None, inplace_update: bool = False, return_weight: bool = False, **kwargs: Any
    ) -> Any:
        """The engine applies patches itself, so nothing is ever written."""
        if not return_weight:
            return None
        with self.offloaded.engine.showing_stored():
            return super().patch_weight_to_device(key, device_to, return_weight=True, **kwargs)


def _compile_error() -> RuntimeError:
    return RuntimeError(
        "torch.compile does not work with Spillway, whose weights move while the model runs. "
        f"Remove the compile node, {USE_STOCK}"
    )
