"""The other models on ComfyUI's list of loaded ones."""

from typing import Any

import comfy.model_management


class SetAside:
    """Keeps models off that list while ComfyUI makes room for one of ours.

    Its request is a generous estimate that knows no priority, and a dynamic model that it empties also loses its
    copy in RAM. The arbiter takes just what is needed from our models, and `free_vram` from the dynamic ones.
    """

    def __init__(self, patcher: Any, is_companion: bool = False) -> None:
        """A companion is loaded along with a model that has set the others aside already."""
        listed = [] if is_companion else comfy.model_management.current_loaded_models
        self.are_back = False
        self._device = patcher.load_device
        # An entry holds its patcher weakly, and off the list nothing would notice that go.
        self._aside = [(entry, entry.model) for entry in list(listed) if _can_wait(entry, patcher)]
        for entry, _ in self._aside:
            entry.currently_used = False
            listed.remove(entry)

    def put_back_clones_of(self, companion: Any) -> None:
        """ComfyUI is about to load it too, in any order, and replaces the entry that it finds."""
        listed = comfy.model_management.current_loaded_models
        listed.extend(entry for entry, _ in self._aside if _is_clone(entry, companion))
        self._aside = [(entry, patcher) for entry, patcher in self._aside if not _is_clone(entry, companion)]

    def put_back(self) -> None:
        listed = comfy.model_management.current_loaded_models
        for entry, patcher in self._aside:
            if any(_is_clone(other, patcher) for other in listed):  # It has been loaded meanwhile, as a ControlNet.
                entry.model_finalizer.detach()
            else:
                listed.append(entry)
        self._aside, self.are_back = [], True

    def free_vram(self, nbytes: int) -> None:
        """Take from idle dynamic models, the least recently loaded first."""
        for entry in reversed(comfy.model_management.current_loaded_models):
            is_idle = entry.device == self._device and not entry.currently_used and entry.model is not None
            if nbytes > 0 and is_idle and entry.model.is_dynamic():
                nbytes -= entry.model.partially_unload(entry.model.offload_device, nbytes)


def control_models(conds: Any) -> list[Any]:
    controls = [cond["control"] for group in conds.values() for cond in group if cond.get("control") is not None]
    return list(dict.fromkeys(model for control in controls for model in control.get_models()))


def make_room_for_controls(patcher: Any, conds: Any, activation_bytes: int) -> None:
    """ComfyUI loads stock ControlNets along with our model, and sizes their loaded part by what is free just then."""
    models = [model for model in control_models(conds) if not _gives_way(model)]
    if unloaded := sum(model.model_size() - model.loaded_size() for model in models):
        manager = comfy.model_management
        needed = unloaded + max(manager.minimum_inference_memory(), activation_bytes + manager.extra_reserved_memory())
        patcher.offloaded.controls.arbiter.shed(int(needed - manager.get_free_memory(patcher.load_device)))


def listed_clones(patcher: Any) -> list[Any]:
    return [entry for entry in comfy.model_management.current_loaded_models if _is_clone(entry, patcher)]


def unload_clones(patcher: Any) -> None:
    listed = comfy.model_management.current_loaded_models
    others = [entry for entry in listed if not _is_clone(entry, patcher)]
    for device in {entry.device for entry in listed_clones(patcher)}:
        comfy.model_management.free_memory(1e30, device, keep_loaded=others)


def _is_clone(entry: Any, patcher: Any) -> bool:
    return entry.model is not None and entry.model.model is patcher.model


def _can_wait(entry: Any, patcher: Any) -> bool:
    other = entry.model
    if other is None or entry.device != patcher.load_device or _is_clone(entry, patcher):
        return False
    return _gives_way(other)


def _gives_way(patcher: Any) -> bool:
    return hasattr(type(patcher), "offloaded") or bool(patcher.is_dynamic())
