"""The ModelPatcher through which ComfyUI's memory manager reaches the engine.

Newer ComfyUI versions add arguments, so every override takes and forwards what it does not know.
"""

import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP
from comfy.quant_ops import QuantizedTensor

from ....offload_core.facade import Arbiter, EncodedWeight, Priority, arbiter_for, resolve_device, with_parts
from ..origin import Kind, Origin
from ..reloading import reloading_if_a_file_changed
from ..settings import HasSettings
from .model import OffloadedModel, held_model
from .saving import within_ram
from .stock_requests import bytes_really_lacking

ORIGIN_KEY = "spillway origin"
_MORE_THAN_ANY_REQUEST = 1 << 50


class SpillwayPatcher(HasSettings, ModelPatcher):
    @property
    def origin(self) -> Origin:
        origin: Origin = self.get_attachment(ORIGIN_KEY)
        return origin

    @property
    def offloaded(self) -> OffloadedModel:
        """Takes the module, unless the engine has it."""
        with reloading_if_a_file_changed(self.origin.is_adopted):
            if held := held_model(self.model):
                held.give_back_if_stock_has_loaded()
            return held_model(self.model) or OffloadedModel(self, self.origin)

    def clone(self, *args: Any, **kwargs: Any) -> Any:
        """A node clones before it reads or changes the module."""
        if (held := held_model(self.model)) and not held.is_running:
            held.rest()
        return super().clone(*args, **kwargs)

    def is_clone(self, other: Any) -> bool:
        """ComfyUI asks this of a patcher that it is about to load, and then detaches the other."""
        is_clone: bool = super().is_clone(other)
        if is_clone and (held := held_model(self.model)):
            held.is_swapping_clones = True
        return is_clone

    def detach(self, unpatch_all: bool = True, *args: Any, **kwargs: Any) -> Any:
        """Our clones share their residents. A stock one is told at once how much is free, and needs their room."""
        if (held := held_model(self.model)) and not unpatch_all:
            if self.origin.is_adopted and not held.is_swapping_clones:
                held.unload()
                self.model.device = self.offload_device
            held.is_swapping_clones = False
        return super().detach(unpatch_all, *args, **kwargs)

    def __del__(self) -> None:
        super().detach(unpatch_all=False)

    def cleanup(self, *args: Any, **kwargs: Any) -> None:
        super().cleanup(*args, **kwargs)
        self._rest()

    def loaded_size(self, *args: Any, **kwargs: Any) -> int:
        """What ComfyUI can get before this model is empty, which includes all that our models of lower rank hold.

        Asked for more than this, ComfyUI empties the model outright, where it would otherwise let the arbiter choose.
        """
        held = held_model(self.model)
        if held is None:
            return 0
        is_spared = held.controls.priority is Priority.high and bytes_really_lacking(self.load_device) is not None
        return _MORE_THAN_ANY_REQUEST if is_spared else held.controls.held_bytes + held.controls.held_below_bytes

    def model_size(self, *args: Any, **kwargs: Any) -> int:
        """ComfyUI clears room for the part that is not loaded. The file's size would flush every other model."""
        if (held := held_model(self.model)) is None:
            return int(min(super().model_size(), self.settings.budget.cap(self._arbiter)))
        if held.neighbours is not None and held.neighbours.are_back:  # Loaded again in its run, as after a VAE.
            return self.loaded_size()
        return self.loaded_size() + max(0, held.controls.wanted_bytes(self.settings.budget))

    def current_loaded_device(self, *args: Any, **kwargs: Any) -> Any:
        """Were it another, ComfyUI would clear room for the loaded part too."""
        return self.load_device

    def get_free_memory(self, device: torch.device, *args: Any, **kwargs: Any) -> Any:
        """This decides how conds are batched, and so the last bits: it must not depend on our budgets."""
        arbiter = self._arbiter
        with arbiter.lock:  # Memory that another thread frees between the two readings would be in neither.
            return super().get_free_memory(device, *args, **kwargs) + arbiter.held_bytes()

    def partially_load(self, device_to: torch.device, extra_memory: float = math.inf, *args: Any, **kwargs: Any) -> int:
        offloaded = self.offloaded
        offloaded.follow_device(self)
        held = offloaded.controls.held_bytes
        if self.origin.kind in (Kind.SIDE, Kind.VAE) and not offloaded.is_running:
            # Only ComfyUI knows what the node expects its activations to take, and has left that out of its offer.
            offloaded.share_bytes = int(min(self.loaded_size() + extra_memory, offloaded.controls.most_bytes))
        with self.use_ejected(skip_and_inject_on_exit_only=True):
            self.unpatch_model(unpatch_weights=False)
            self.patch_model(load_weights=False)
            try:
                self.load(device_to)
            except BaseException:
                self.detach()  # ComfyUI will not list this model, so it could never ask for the memory back.
                raise
        return offloaded.controls.held_bytes - held

    def patch_model(self, *args: Any, **kwargs: Any) -> Any:
        """Object patches go onto the engine's forwards, and put aside the plain module's parameters."""
        self.offloaded.rest()
        return super().patch_model(*args, **kwargs)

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
            self.unpatch_hooks()
            self.offloaded.load(self, self.settings)
            self.model.device = self.load_device
            for callback in self.get_all_callbacks(CallbacksMP.ON_LOAD):
                callback(self, device_to, lowvram_model_memory, force_patch_weights, full_load)
            self.apply_hooks(self.forced_hooks, force_apply=True)

    def partially_unload(self, device_to: torch.device, memory_to_free: float = 0, *args: Any, **kwargs: Any) -> int:
        """ComfyUI knows no priority, so the arbiter chooses which of our models pays."""
        arbiter = self._arbiter
        asked = int(min(memory_to_free + 1, arbiter.total_bytes)) if memory_to_free > 0 else 0
        if bytes_really_lacking(self.load_device) is None:
            return arbiter.shed(asked)
        freed = arbiter.shed(asked, below=Priority.high)
        freed += arbiter.shed(min(asked - freed, bytes_really_lacking(self.load_device) or 0))
        is_high = (held := held_model(self.model)) and held.controls.priority is Priority.high
        return int(memory_to_free + 1) if is_high else freed  # With less, ComfyUI would empty it.

    def unpatch_model(self, device_to: Any = None, unpatch_weights: bool = True, *args: Any, **kwargs: Any) -> None:
        # The base class would move the whole model. Host state and the plan stay, for a quick return.
        self._rest()
        super().unpatch_model(None, False, *args, **kwargs)
        if unpatch_weights and (held := held_model(self.model)):
            held.unload()
            self.model.device = self.offload_device

    def patch_hooks(self, hooks: Any, *args: Any, **kwargs: Any) -> None:
        """A patch that runs a VAE inside the forward loads this model again, which must leave its hooks on."""
        held = held_model(self.model)
        if held is not None and held.controls.is_in_step:
            return
        self.current_hooks = None
        if held is not None:
            held.use_hooks(self, self.get_combined_hook_patches(hooks))
        self.current_hooks = hooks

    def unpatch_hooks(self, *args: Any, **kwargs: Any) -> None:
        self.patch_hooks(None)

    def get_key_patches(self, filter_prefix: str | None = None) -> Any:
        """A quantized weight's scales have keys of their own, which stock looks for as attributes and fails on."""
        if self.origin.is_gguf:  # Until it is taken, ComfyUI-GGUF's model shows empty weights.
            self.offloaded.rest()
        self._rest()
        state = {key: value for key, value in self.model_state_dict().items() if _is_attribute(self.model, key)}
        return ModelPatcher.get_key_patches(
            SimpleNamespace(**vars(self), model_state_dict=lambda: state), filter_prefix
        )

    def patch_weight_to_device(
        self, key: str, device_to: Any = None, inplace_update: bool = False, return_weight: bool = False, **kwargs: Any
    ) -> Any:
        """The engine applies patches itself, so nothing is ever written."""
        if not return_weight:
            return None
        self._rest()
        return super().patch_weight_to_device(key, device_to, return_weight=True, **kwargs)

    def model_state_dict_for_saving(self, model: Any = None, prefix: str = "") -> dict[str, torch.Tensor]:
        """What stock saves: the plain module's weights, with the patches merged."""
        self.offloaded.rest()
        state = (self.model if model is None else model).state_dict()
        nbytes = sum(each.nbytes for each in state.values())
        state.update(within_ram(self._merged(state, prefix), nbytes, self.offloaded, self.settings.budget.ram))
        return state  # type: ignore[no-any-return]

    def _merged(self, state: dict[str, torch.Tensor], prefix: str) -> Iterator[tuple[str, torch.Tensor]]:
        """Each tensor in turn, with real memory on the host."""
        unpatched = dict(state)
        for key in [key for key in state if prefix + key in self.patches]:
            merged = self.patch_weight_to_device(prefix + key, self.load_device, return_weight=True)
            parts = merged.state_dict(key) if isinstance(merged, QuantizedTensor) else {key: merged}
            for name in [name for name in parts if unpatched.pop(name, None) is not None]:
                yield name, self._on_host(parts[name])
        for key, each in unpatched.items():
            yield key, self._on_host(each)

    def _on_host(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, EncodedWeight):  # The device decodes it far sooner.
            tensor = with_parts(tensor, lambda part: part.to(self.load_device, copy=True))
        return tensor.to("cpu", copy=type(tensor) is not torch.Tensor)

    @property
    def _arbiter(self) -> Arbiter:
        held = held_model(self.model)
        return arbiter_for(resolve_device(self.load_device)) if held is None else held.controls.arbiter

    def _rest(self) -> None:
        if held := held_model(self.model):
            held.rest()


def _is_attribute(model: torch.nn.Module, key: str) -> bool:
    try:
        comfy.utils.get_attr(model, key)
    except AttributeError:
        return False
    return True
