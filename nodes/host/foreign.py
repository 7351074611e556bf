"""Tells whether a model is still what ComfyUI's loader made of its file."""

from typing import Any

import comfy.model_patcher
import comfy.sd
import torch

from .patcher import COMPILE_KEY

_STOCK_PATCHERS = (comfy.model_patcher.ModelPatcher, comfy.model_patcher.CoreModelPatcher)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
# What ComfyUI notes on a model as it loads it.
_LOADING_STATE = ("comfy_", "model_", "lowvram_")


class ForeignModelError(TypeError):
    """Its text is the reason, as a clause."""


def require_stock(owner: Any, stock: Any) -> None:
    if type(stock) not in _STOCK_PATCHERS or (owner is not stock and type(owner) not in (comfy.sd.CLIP, comfy.sd.VAE)):
        raise ForeignModelError(f"another pack manages its memory ({type(stock).__name__}, {type(owner).__name__})")
    # These hold on to the stock model's own layers, and would do nothing to ours.
    tied = [
        *(f"the injection {key!r}" for key in stock.injections),
        *(f"the patch of {key}" for key, value in stock.object_patches.items() if "." in key and callable(value)),
        *("torch.compile" for keyed in stock.wrappers.values() if COMPILE_KEY in keyed),
        *("the patch of diffusion_model" for key in stock.object_patches if key == "diffusion_model"),
    ]
    if tied:
        raise ForeignModelError(f"an earlier node has tied {tied[0]} to its layers. Put this node before that one")


def require_alike(stock: Any, twin: Any) -> None:
    """Some packs change a model in place, which the file does not have."""
    fresh = dict(twin.model.named_modules())
    patched = {*stock.object_patches_backup, *twin.object_patches_backup}  # By whichever clones ran last.
    for path, module in stock.model.named_modules():
        if not any(f"{path}.".startswith(f"{key}.") for key in patched):
            _require_same_layer(path, module, fresh.get(path), patched)


def require_same_settings(stock: Any, twin: Any) -> None:
    """For a model that was built again from its weights alone, without what else its file said."""
    for (path, module), other in zip(stock.model.named_modules(), twin.model.modules(), strict=False):
        for name in vars(module).keys() & vars(other).keys():
            values = vars(module)[name], vars(other)[name]
            is_setting = any(isinstance(value, bool | int | float | str | type) for value in values)
            if is_setting and not name.startswith(_LOADING_STATE) and values[0] != values[1]:
                raise ForeignModelError(f"its loader does not name its file, which decides {path}.{name}")


def _require_same_layer(path: str, module: torch.nn.Module, other: Any, patched: set[str]) -> None:
    is_alike = (
        type(module).__qualname__ == type(other).__qualname__
        and all(len(getattr(module, hooks)) == len(getattr(other, hooks)) for hooks in _HOOKS)
        and vars(module).get("padding_mode") == vars(other).get("padding_mode")  # As seamless tiling does.
    )
    if not is_alike:
        raise ForeignModelError(f"another pack has changed its layer {path}")
    for name, value in vars(module).items():
        if callable(value) and callable(getattr(type(module), name, None)) and f"{path}.{name}" not in patched:
            home = getattr(value, "__module__", None) or ""
            if not home.startswith(("comfy.", "torch.")):
                raise ForeignModelError(f"another pack has replaced {path}.{name}")
