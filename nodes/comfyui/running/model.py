"""A ComfyUI model while the engine has it. It lives on the module, which all clones share, stock ones too."""

import dataclasses
import itertools
import threading
import weakref
from collections import Counter
from typing import Any

import comfy.model_management
import torch

from ....offload_core.facade import (
    AUTO,
    MIB,
    PURE_LAYERS_FROM,
    UNENCODED,
    CheckpointError,
    Choice,
    Controls,
    Conversion,
    NotCopied,
    Override,
    Size,
    eight_bit_for,
    offload,
    plain_name,
)
from .. import flags
from ..gguf.borrowing import Borrowed
from ..origin import Kind, Origin
from ..patches.casting import skip_needless_casts
from ..patches.hooks import every_hook_patch
from ..patches.int8 import shorten_int8_layers
from ..patches.quantized import one_scale, rows_of_quantized
from ..patches.recipes import RecipeBook
from ..progress import watched_by_comfyui
from ..reloading import reloading_if_a_file_changed
from ..settings import AfterUse, Compute, Memory, Settings
from ..stock_headroom import show_our_vram_to_stock
from .compiler import forbid_graphs, without_comfy_compiler
from .job import Passes, job_around
from .neighbours import SetAside, listed_clones, unload_clones
from .stock_files import StockFiles
from .stock_state import (
    Claim,
    OpSwitches,
    StateWithoutHandles,
    fill_in_and_cast_buffers,
    keep_values_in,
    undo_object_patches,
    unload_stock,
)

WORKING_BYTES = 256 * MIB  # What encoding takes of the device.

_UNCONVERTED = Choice(), None, None

PURE_LAYERS_FROM.add("comfy.ops")
skip_needless_casts()

watchers: set[str] = set()  # The clients that have the panel open.

_ids = itertools.count(1)
_models: weakref.WeakSet["OffloadedModel"] = weakref.WeakSet()
_models_lock = threading.Lock()
_spoilt: Counter[str] = Counter()


def offloaded_models() -> list["OffloadedModel"]:
    """Most recently used first."""
    with _models_lock:
        models = list(_models)
    return sorted(models, key=lambda model: model.controls.last_used, reverse=True)


def held_model(module: torch.nn.Module) -> "OffloadedModel | None":
    return vars(module).get("spillway")


def times_spoilt(name: str) -> int:
    """How many models of this name have had a file change under them."""
    for model in offloaded_models():
        if model.name == name:
            model.has_lost_a_file()
    return _spoilt[name]


class OffloadedModel(NotCopied):
    def __init__(self, patcher: Any, origin: Origin) -> None:
        """Takes the module. If that fails, it is as stock had it."""
        model = patcher.model
        self.id = next(_ids)
        self.kind, self.name = origin.kind, origin.name
        self.unload_was_put_off = self.is_swapping_clones = self._is_spoilt = self._is_hooked = False
        self.neighbours: SetAside | None = None  # For the length of a run.
        self.companions: list[OffloadedModel] = []  # The side models of a sampler's run.
        self.patch_models: list[OffloadedModel] = []  # Those of them that run inside its steps.
        self.share_bytes: int | None = None  # What `vram = auto` gives at most, outside a run of its own.
        self._enclosing: Override | None = None
        self.asked_to_free: set[Memory] = set()
        self.origin = origin
        self.passes = Passes()
        self.after_use = AfterUse.KEEP  # Of the clone that was loaded last.
        self._recipes_are_for: object = None
        self._patches_id: object = None
        self._converted_for: object = None
        self._model = weakref.ref(model)
        self._backup, self._object_patches_backup = patcher.backup, patcher.object_patches_backup
        self._files = StockFiles(origin.name, origin.paths)
        self._claim = Claim(self.give_back)
        if origin.is_adopted:
            unload_stock(patcher, origin)
        self._borrowed = None
        if origin.is_adopted and origin.is_gguf:
            self._borrowed = Borrowed(model, model.get_dtype_inference() if self.kind is Kind.MODEL else torch.float16)
        if origin.dynamic:
            forbid_graphs(model)
        self._switches = OpSwitches(model, origin.dynamic)
        self._overrides = [
            StateWithoutHandles(model),
            *shorten_int8_layers(model),
            *origin.override_methods(model, origin.dynamic),
        ]
        try:
            self._files.move_onto_files(model, flags.may_map_files(), watched_by_comfyui())
            if self._borrowed is not None:
                self._borrowed.leave_its_maps(model)
            fill_in_and_cast_buffers(model, casts=origin.dynamic)
            self._start_engine(patcher)
        except BaseException:
            self._switches.put_back(stock_has_set_them=False)
            self._leave_module(model, for_stock=origin.is_adopted)
            raise
        model.spillway, model.current_weight_patches_uuid = self, self._claim
        with _models_lock:
            _models.add(self)

    @property
    def is_running(self) -> bool:
        return self.neighbours is not None

    def give_back(self, stock_has_loaded: bool = False) -> None:
        """Leave the module as stock had it, with all that other code has done to it since."""
        model: Any = self._model()
        if model is None or held_model(model) is not self:
            return
        if not stock_has_loaded:
            undo_object_patches(model, self._object_patches_backup)
        # Stock has then moved the buffers to where it wants them.
        buffers = [(each._buffers, dict(each._buffers)) for each in model.modules() if stock_has_loaded]
        self._stop_engine()
        for own, as_loaded in buffers:
            own.update(as_loaded)
        keep_values_in(self._backup)
        with _models_lock:
            _models.discard(self)
        del model.spillway
        self._switches.put_back(stock_has_loaded)
        if not stock_has_loaded:
            model.current_weight_patches_uuid = self._claim.replaced
        self._leave_module(model, for_stock=True)

    def free_as_asked(self) -> None:
        """Safe from any thread. A running model would only load again, so it frees when its run ends."""
        controls = self.controls  # A move to another device releases it, and then puts another in its place.
        with controls.awaiting_turn():
            asked = set() if self.is_running or controls.is_released else self.asked_to_free.copy()
            if Memory.VRAM in asked:
                self.handle.free_vram()
                comfy.model_management.soft_empty_cache()
            if Memory.RAM in asked:
                self.handle.free_ram()
            self.asked_to_free -= asked

    def has_lost_a_file(self) -> bool:
        """Whether one of its files, or of the cache's, has changed under it."""
        if not self._is_spoilt:
            try:
                self.controls.require_unchanged_files()
            except CheckpointError:
                self._is_spoilt = True
                _spoilt[self.name] += 1
        return self._is_spoilt

    def follow_device(self, patcher: Any) -> None:
        """Move to the clone's `load_device`, which is all that Select Device nodes and other packs change."""
        device = torch.device(patcher.load_device)
        if device != self._device:
            torch.empty(0, device=device)  # One that does not exist fails here, with the model still whole.
            unload_clones(patcher)
            patcher.unpatch_model(unpatch_weights=False)
            self._stop_engine()
            self._start_engine(patcher)

    def load(self, patcher: Any, settings: Settings) -> None:
        """Make the shared model the one that this clone describes."""
        self.unload_was_put_off = self.is_swapping_clones = False
        if self.neighbours is not None:
            self.neighbours.put_back()
        # Some model patches run a VAE inside the forward, and then load again whatever was loaded.
        if self.controls.is_in_step and patcher.patches_uuid == self._patches_id:
            return
        self.after_use = settings.after_use
        self._use_patches(patcher)
        patcher.model.current_weight_patches_uuid = self._claim
        self.use_hooks(patcher, every_hook_patch(patcher))  # The budget must hold them, though they come on later.
        try:
            self._take_settings(settings)
        finally:
            self.use_hooks(patcher, {})

    def rest(self) -> None:
        """Between runs, other nodes see the plain module's weights, whatever patches the last run had."""
        self.controls.rest()

    def unload(self) -> None:
        self.unload_was_put_off = self.controls.is_in_step
        if not self.unload_was_put_off:
            self.handle.free_vram()
            self.rest()

    def use_hooks(self, patcher: Any, hook_patches: dict[str, Any]) -> None:
        """Add these to the loaded clone's patches, in place of those before. Other weights stay loaded."""
        if hook_patches or self._is_hooked:
            self._is_hooked = True
            patches, wrappers = _by_plain_name(patcher.patches), _by_plain_name(patcher.weight_wrapper_patches)
            hooked = self._book.for_hooks(self.controls.stored(), patches, wrappers, _by_plain_name(hook_patches))
            self.controls.set_recipes(self._recipes | hooked)
            self._is_hooked = bool(hook_patches)

    def _take_settings(self, settings: Settings) -> None:
        ask_for = None if self.neighbours is None else self.neighbours.free_vram
        budget = flags.within_flags(settings.budget, self.controls.least_bytes)
        if budget.vram == AUTO and self.share_bytes is not None and self.share_bytes < self.controls.most_bytes:
            budget = dataclasses.replace(budget, vram=Size(max(self.share_bytes, self.controls.least_bytes)))
        self.controls.load(
            budget, settings.priority, flags.reserved_vram(), ask_for, job_around(self, offloaded_models())
        )

    def _use_patches(self, patcher: Any) -> None:
        compute_dtype = self.origin.compute_dtype or patcher.model.get_dtype_inference()
        patches_id, has_hooks = patcher.patches_uuid, bool(patcher.hook_patches)
        self._follow_conversion(patcher, changes := self.controls.take_up_changes())
        state = patches_id, changes, compute_dtype, patcher.force_cast_weights, has_hooks
        if state != self._recipes_are_for:
            self._recipes_are_for = self._patches_id = None
            self._switches.set_for(patcher, self.controls.stored())
            self._set_recipes(patcher, patcher.patches, patcher.weight_wrapper_patches, has_hooks)
            self._recipes_are_for, self._patches_id = state, patches_id

    def _follow_conversion(self, patcher: Any, changes: int) -> None:
        """Serve the weights as the clone's `weights` and `compute` say. It then needs its recipes anew."""
        settings = patcher.settings
        choice = self.kind.choice_named(UNENCODED if self.origin.quantized_to else settings.weights)
        eight_bit = eight_bit_for(self._device) if settings.compute is Compute.EIGHT_BIT else None
        # A weight that was written to has the same values whether it is packed again or not.
        wanted = choice, eight_bit, changes if choice.quantizing or eight_bit else None
        if wanted == self._converted_for:
            return
        was_converted = self._converted_for != _UNCONVERTED
        self._converted_for = self._recipes_are_for = self._patches_id = None
        if was_converted:
            self.controls.store_as_they_are()
        if wanted != _UNCONVERTED:
            self._set_recipes(patcher, {}, {})
            comfy.model_management.free_memory(WORKING_BYTES, self._device, keep_loaded=listed_clones(patcher))
            conversion = Conversion(choice, eight_bit, rows_of_quantized, one_scale)
            self.controls.convert(self.kind.network_of(patcher.model), conversion, watched_by_comfyui())
            self._set_recipes(patcher, {}, {})
        self._converted_for = wanted

    def _set_recipes(self, patcher: Any, patches: Any, wrappers: Any, has_hooks: bool = False) -> None:
        compute_dtype = self.origin.compute_dtype or patcher.model.get_dtype_inference()
        self._book = RecipeBook(patcher.model, self._device, self.origin, compute_dtype, has_hooks)
        self._recipes = self._book.for_patches(
            self.controls.stored(), _by_plain_name(patches), _by_plain_name(wrappers)
        )
        self.controls.set_recipes(self._recipes)

    def _start_engine(self, patcher: Any) -> None:
        model, device = patcher.model, torch.device(patcher.load_device)
        show_our_vram_to_stock(device)
        self.handle = offload(model, device, name=self.name, entry=self.kind.network_of(model))
        self.controls = Controls(self.handle)
        self.controls.enclose_steps(without_comfy_compiler)
        self._device = device
        self._recipes_are_for = self._patches_id = None
        self._converted_for = _UNCONVERTED
        try:
            self.controls.configure(
                flags.own_ram, flags.may_lock(), flags.may_overlap(), lambda: bool(watchers), _Waking(self)
            )
            self._set_recipes(patcher, {}, {})
            self._follow_conversion(patcher, self.controls.take_up_changes())
        except BaseException:
            if held_model(model) is not self:
                self.handle.release()
            raise
        self._enclosing = self.origin.enclose_forward(model) if self.origin.enclose_forward else None
        self.rest()

    def _stop_engine(self) -> None:
        if self._enclosing is not None:
            self._enclosing.remove()
        self.handle.release()

    def _leave_module(self, model: torch.nn.Module, for_stock: bool) -> None:
        for override in reversed(self._overrides):
            override.remove()
        if for_stock:
            with reloading_if_a_file_changed(self.origin.is_adopted):
                if self._borrowed is not None:  # That pack never writes to its tensors, so they may stay on our maps.
                    self._borrowed.give_back(model)
                self._files.move_off_files(model)

    def give_back_if_stock_has_loaded(self) -> None:
        """Give the module back if a pack has called a stock clone's `patch_model` by hand."""
        model: Any = self._model()
        if model.current_weight_patches_uuid is not self._claim and model.current_weight_patches_uuid is not None:
            self.give_back(stock_has_loaded=True)


def _by_plain_name(by_key: dict[str, Any]) -> dict[str, Any]:
    return {plain_name(key): value for key, value in by_key.items()}


class _Waking:
    """Calls `give_back_if_stock_has_loaded` through a weak reference: the engine must not keep its model alive."""

    def __init__(self, model: OffloadedModel) -> None:
        self._check = weakref.WeakMethod(model.give_back_if_stock_has_loaded)

    def __call__(self) -> None:
        if (check := self._check()) is not None:
            check()
