"""The shapes of text encoders, VAEs, UNets and an all-in-one checkpoint. ComfyUI must be started first."""

import json
from typing import Any

import comfy.clip_model
import comfy.ldm.lightricks.av_model
import comfy.ldm.models.autoencoder
import comfy.ldm.modules.diffusionmodules.openaimodel
import comfy.ops
import comfy.text_encoders.llama
import comfy.text_encoders.t5
import torch
from spandrel.architectures.ESRGAN import ESRGAN

from .checkpoints import Shapes, shapes_of
from .paths import comfyui_path


def clip_l_shapes(**changes: Any) -> Shapes:
    return _text_encoder(comfy.clip_model.CLIPTextModel, "sd1_clip_config.json", changes)


def t5_shapes(size: str = "xxl", **changes: Any) -> Shapes:
    return _text_encoder(comfy.text_encoders.t5.T5, f"text_encoders/t5_config_{size}.json", changes)


def qwen3_shapes(small: bool) -> Shapes:
    """Of the 4B model or, if `small`, the 0.6B."""
    model_class = comfy.text_encoders.llama.Qwen3_06B if small else comfy.text_encoders.llama.Qwen3_4B
    return shapes_of(model_class, config_dict={}, dtype=None)


def vae_shapes(channels: int, decoder_width: int = 128) -> Shapes:
    """Stable Diffusion's with 4 channels, and Flux's with 16. ComfyUI detects the width of the decoder alone."""
    config = {"double_z": True, "z_channels": channels, "resolution": 256, "in_channels": 3, "out_ch": 3, "ch": 128}
    config |= {"ch_mult": [1, 2, 4, 4], "num_res_blocks": 2, "attn_resolutions": [], "dropout": 0.0}  # type: ignore[dict-item]
    with torch.device("meta"):
        halves = {"ddconfig": config, "decoder_ddconfig": config | {"ch": decoder_width}}
        state = comfy.ldm.models.autoencoder.AutoencoderKL(**halves, embed_dim=channels).state_dict()
    return {name: tensor.shape for name, tensor in state.items() if channels == 4 or "quant_conv" not in name}


def ltx2_shapes(blocks: int) -> Shapes:
    """Its transformer alone, which has 48."""
    return shapes_of(comfy.ldm.lightricks.av_model.LTXAVModel, EagerOps, num_layers=blocks)


def sdxl_shapes() -> Shapes:
    """Its UNet alone."""
    return shapes_of(
        comfy.ldm.modules.diffusionmodules.openaimodel.UNetModel,
        **{"image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 320, "context_dim": 2048},
        **{"num_res_blocks": [2, 2, 2], "channel_mult": [1, 2, 4], "num_head_channels": 64, "legacy": False},
        **{"use_spatial_transformer": True, "use_linear_in_transformer": True},
        **{"num_classes": "sequential", "adm_in_channels": 2816, "transformer_depth_middle": 10},
        **{"transformer_depth": [0, 0, 2, 2, 10, 10], "transformer_depth_output": [0, 0, 0, 2, 2, 2, 10, 10, 10]},
        operations=EagerOps,
    )


def small_unet_shapes(**changes: Any) -> Shapes:
    """Stable Diffusion 1.5's, with one level."""
    return shapes_of(
        comfy.ldm.modules.diffusionmodules.openaimodel.UNetModel,
        **{"image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 320},
        **{"context_dim": 768, "num_heads": 8} | changes,
        **{"num_res_blocks": [1], "channel_mult": [1], "use_spatial_transformer": True},
        **{"transformer_depth": [1], "transformer_depth_output": [1, 1], "transformer_depth_middle": 1},
        operations=EagerOps,
    )


def checkpoint_shapes(decoder_width: int = 128) -> Shapes:
    """Stable Diffusion 1.5, with a UNet of one level."""
    parts = {"model.diffusion_model": small_unet_shapes(), "cond_stage_model.transformer": clip_l_shapes()}
    parts["first_stage_model"] = vae_shapes(4, decoder_width)
    return {f"{prefix}.{name}": shape for prefix, shapes in parts.items() for name, shape in shapes.items()}


def upscaler_shapes() -> Shapes:
    """ESRGAN's, with one block."""
    with torch.device("meta"):
        return {name: each.shape for name, each in ESRGAN(num_filters=64, num_blocks=1, scale=2).state_dict().items()}


class EagerOps(comfy.ops.disable_weight_init):
    """With dynamic VRAM, ComfyUI's own linears have no weight until they are loaded."""

    Linear = torch.nn.Linear


def _text_encoder(model_class: Any, config_file: str, changes: dict[str, Any]) -> Shapes:
    config = json.loads((comfyui_path() / "comfy" / config_file).read_bytes()) | changes
    model = model_class(config, torch.float16, "meta", EagerOps)
    return {name: tensor.shape for name, tensor in model.state_dict().items()}
