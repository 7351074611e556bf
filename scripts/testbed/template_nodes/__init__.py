"""Lets official templates run on small files: it makes ComfyUI's encoders shallow, and digests what nodes give."""

import functools
import hashlib
import os
import sys
from collections.abc import Callable
from typing import Any

import comfy.clip_model
import comfy.clip_vision
import comfy.sd1_clip
import nodes
import torch
from comfy_api.latest import ComfyExtension, io

_LANGUAGE_MODEL = {"num_hidden_layers": 3, "intermediate_size": 256}
# By the model's class. ComfyUI fixes these sizes, where it reads a diffusion model's from the file.
SHALLOW: dict[str, dict[str, int]] = {
    "T5": {"num_layers": 2, "d_ff": 256, "num_heads": 4, "vocab_size": 32128},
    "CLIPTextModel": _LANGUAGE_MODEL,
    "CLIPVisionModelProjection": _LANGUAGE_MODEL,
    "Qwen3_4B": _LANGUAGE_MODEL,
    "Qwen25_7BVLI": _LANGUAGE_MODEL,
    # LTX-2's projection takes the output of all 48 layers.
    "Gemma3_12B": {"intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": 16384},
}
PATCH_LAYERS = 1


def shallow(model_class: Any) -> Callable[..., Any]:
    return lambda config, *args: model_class(config | SHALLOW.get(model_class.__name__, {}), *args)


class Digest(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(node_id="Digest", inputs=[io.AnyType.Input("value")], is_output_node=True)

    @classmethod
    def execute(cls, value: Any) -> io.NodeOutput:
        digest, tensors = hashlib.sha256(value.encode() if isinstance(value, str) else b""), _tensors_in(value)
        for each in tensors:
            digest.update(each.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        is_finite = all(each.isfinite().all() for each in tensors)
        varies = isinstance(value, str) or any(each.min() < each.max() for each in tensors)
        return io.NodeOutput(ui={"digest": [digest.hexdigest()], "is_finite": [is_finite], "varies": [varies]})


class LimitVram(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(node_id="LimitVram", inputs=[io.String.Input("size")], is_output_node=True)

    @classmethod
    def execute(cls, size: str) -> io.NodeOutput:
        os.environ["SPILLWAY_VRAM_LIMIT"] = size
        return io.NodeOutput()


class _Extension(ComfyExtension):
    async def on_load(self) -> None:
        build = comfy.sd1_clip.SDClipModel.__init__

        def build_shallow(*args: Any, model_class: Any = comfy.clip_model.CLIPTextModel, **kwargs: Any) -> None:
            build(*args, model_class=shallow(model_class), **kwargs)

        comfy.sd1_clip.SDClipModel.__init__ = build_shallow
        encoders = comfy.clip_vision.IMAGE_ENCODERS
        encoders.update({name: shallow(each) for name, each in encoders.items()})
        # ComfyUI imports its extra nodes under names of its own.
        patch = sys.modules[nodes.NODE_CLASS_MAPPINGS["ModelPatchLoader"].__module__].QwenImageBlockWiseControlNet
        patch.__init__ = functools.partialmethod(patch.__init__, num_layers=PATCH_LAYERS)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [Digest, LimitVram]


def comfy_entrypoint() -> ComfyExtension:
    return _Extension()


def _tensors_in(value: Any) -> list[torch.Tensor]:
    if getattr(value, "is_nested", False):
        value = value.unbind()
    if isinstance(value, dict | list | tuple):
        return [found for each in (value.values() if isinstance(value, dict) else value) for found in _tensors_in(each)]
    return [value] if isinstance(value, torch.Tensor) else []
