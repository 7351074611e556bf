"""The ModelPatcher through which ComfyUI's memory manager reaches the engine.

Newer ComfyUI versions add arguments, so every override takes and forwards what it does not know.
"""

import dataclasses
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP

from .model import OffloadedModel
from .settings import Settings

_SETTINGS_KEY = "spillway"


def with_settings(model: Any, node_name: str, **changes: Any) -> "SpillwayPatcher":
    """Return a clone that carries the settings. ComfyUI skips cached nodes, so they cannot act by side effect."""
    if not isinstance(model, SpillwayPatcher):
        raise TypeError(
            f"{node_name} needs a model from Load With Offload. Use that node in place of this model's loader."
        )
    clone: SpillwayPatcher = model.clone()
    clone.set_attachments(_SETTINGS_KEY, dataclasses.replace(model.settings, **changes))
    return clone


class SpillwayPatcher(ModelPatcher):
    @property
    def offloaded(self) -> OffloadedModel:
        offloaded: OffloadedModel = self.model.spillway
        return offloaded

    @property
    def settings(self) -> Settings:
        return self.get_attachment(_SETTINGS_KEY) or Settings()

    def model_size(self, *args: Any, **kwargs: Any) -> int:
        """ComfyUI clears this much room before a run. The file's size would flush every other model."""
        return max(self.loaded_size(), self.offloaded.engine.footprint(self.settings.budget))

    def loaded_size(self, *args: Any, **kwargs: Any) -> int:
        return self.offloaded.engine.held_bytes

    def get_free_memory(self, device: torch.device, *args: Any, **kwargs: Any) -> Any:
        """This decides how conds are batched, and so the last bits: it must not depend on our budgets."""
        return super().get_free_memory(device, *args, **kwargs) + self.offloaded.engine.arbiter.held_bytes()

    def partially_load(self, device_to: torch.device, *args: Any, **kwargs: Any) -> int:
        held = self.loaded_size()
        with self.use_ejected(skip_and_inject_on_exit_only=True):
            self.unpatch_model(unpatch_weights=False)
            self.patch_model(load_weights=False)
            try:
                self.load(device_to)
            except BaseException:
                self.detach()  # ComfyUI will not list this model, so it could never ask for the memory back.
                raise
        return self.loaded_size() - held

    def load(
        self,
        device_to: torch.device | None = None,
        lowvram_model_memory: float = 0,
        force_patch_weights: bool = False,
        full_load: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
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
        raise RuntimeError(
            "Hook LoRAs do not work on a model from Load With Offload. "
            "Apply the LoRA with Load LoRA, or load this model with Load Diffusion Model."
        )

    def get_key_patches(self, *args: Any, **kwargs: Any) -> Any:
        with self.offloaded.engine.showing_stored():
            return super().get_key_patches(*args, **kwargs)

    def model_state_dict_for_saving(self, model: Any = None, *args: Any, **kwargs: Any) -> dict[str, torch.Tensor]:
        """The weights exactly as a sampler would use them."""
        self.offloaded.use_patches(self)
        state = (self.model if model is None else model).state_dict()
        return {key: tensor.to("cpu", copy=True) for key, tensor in state.items()}

    def patch_weight_to_device(
        self, key: str, device_to: Any = None, inplace_update: bool = False, return_weight: bool = False, **kwargs: Any
    ) -> Any:
        """The engine applies patches itself, so nothing is ever written."""
        if not return_weight:
            return None
        with self.offloaded.engine.showing_stored():
            return super().patch_weight_to_device(key, device_to, return_weight=True, **kwargs)
