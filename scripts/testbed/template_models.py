"""Small files of the architectures that official templates load, by name. ComfyUI must be started first."""

import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import sentencepiece
import torch
from comfy import clip_model
from comfy.background_removal.birefnet import BiRefNet
from comfy.cldm.dit_embedder import ControlNetEmbedder
from comfy.ldm.audio.autoencoder import AudioOobleckVAE
from comfy.ldm.audio.dit import AudioDiffusionTransformer
from comfy.ldm.audio.embedders import NumberConditioner
from comfy.ldm.flux.redux import ReduxImageEncoder
from comfy.ldm.lightricks.av_model import LTXAVModel
from comfy.ldm.lightricks.latent_upsampler import LatentUpsampler
from comfy.ldm.lightricks.vae.audio_vae import AudioVAE
from comfy.ldm.lightricks.vae.causal_audio_autoencoder import CausalAudioAutoencoder
from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE
from comfy.ldm.modules.diffusionmodules.mmdit import MMDiT
from comfy.ldm.qwen_image.model import QwenImageTransformer2DModel
from comfy.ldm.wan.model import WanModel
from comfy.ldm.wan.vae import WanVAE
from comfy.text_encoders import llama
from comfy.text_encoders.t5 import T5
from comfy_extras.frame_interpolation_models.film_net import FILMNet
from comfy_extras.nodes_model_patch import QwenImageBlockWiseControlNet

from . import checkpoints, companions
from .checkpoints import Shapes, shapes_of
from .companions import EagerOps
from .paths import comfyui_path
from .template_nodes import PATCH_LAYERS, shallow


class Contents(NamedTuple):
    shapes: Shapes  # Of the tensors that get random values.
    exact: dict[str, torch.Tensor] | None = None
    config: Any = None


def write_model(name: str, path: Path) -> None:
    shapes, exact, config = _MODELS[name]()
    tensors = (*(exact or {}).items(),)
    random = checkpoints.random_weights(shapes, torch.bfloat16, seed=sum(path.name.encode()))
    checkpoints.write(
        path, (each for part in (tensors, random) for each in part), config and {"config": json.dumps(config)}
    )


def _shapes(build: Callable[[], torch.nn.Module]) -> Shapes:
    with torch.device("meta"):
        return {name: each.shape for name, each in build().state_dict().items()}


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _marks(**shapes_by_name: tuple[int, ...]) -> Shapes:
    """Tensors by which ComfyUI knows a model, in layers that the shallow one lacks."""
    return {name: torch.Size(shape) for name, shape in shapes_by_name.items()}


def _config(file: str | None) -> dict[str, Any]:
    return dict(json.loads((comfyui_path() / "comfy" / file).read_bytes())) if file else {}


def _encoder(model_class: Any, config_file: str | None = None) -> Shapes:
    shapes = _shapes(lambda: shallow(model_class)(_config(config_file), torch.bfloat16, "meta", EagerOps))
    is_vision_tower = ("visual.", "vision_model.") if model_class.__module__ == llama.__name__ else ()
    return {name: shape for name, shape in shapes.items() if not name.startswith(is_vision_tower)}


def _clip_l() -> Shapes:
    return _encoder(clip_model.CLIPTextModel, "sd1_clip_config.json")


def _t5_xxl(config_file: str) -> Shapes:
    mark = _marks(**{"encoder.block.23.layer.1.DenseReluDense.wi_1.weight": (10240, 1)})
    return _encoder(T5, f"text_encoders/{config_file}.json") | mark


def _vision(config_file: str, last_layer: int) -> Contents:
    mark = _marks(**{f"vision_model.encoder.layers.{last_layer}.layer_norm1.weight": (1,)})
    return Contents(_encoder(clip_model.CLIPVisionModelProjection, config_file) | mark)


def _tokenizer() -> dict[str, torch.Tensor]:
    lines, model = (comfyui_path() / "README.md").read_text(encoding="utf-8").splitlines(), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, vocab_size=800, minloglevel=2
    )
    return {"spiece_model": torch.frombuffer(bytearray(model.getvalue()), dtype=torch.uint8)}


def _stable_diffusion() -> Contents:
    unet, vae = companions.small_unet_shapes(), companions.vae_shapes(4, 32)
    parts = {"model.diffusion_model": unet, "cond_stage_model.transformer": _clip_l(), "first_stage_model": vae}
    return Contents(_joined(parts))


def _lotus() -> Contents:
    sizes = {"context_dim": 1024, "adm_in_channels": 4, "num_classes": "sequential", "use_linear_in_transformer": True}
    return Contents(companions.small_unet_shapes(**sizes))


def _joined(parts: dict[str, Shapes]) -> Shapes:
    return {name: shape for prefix, shapes in parts.items() for name, shape in _under(prefix, shapes).items()}


def _sd3() -> Contents:
    text = {"target": "torch.nn.Linear", "params": {"in_features": 4096, "out_features": 256}}
    sizes = {"input_size": None, "in_channels": 16, "depth": 4, "adm_in_channels": 2048, "pos_embed_max_size": 16}
    network = shapes_of(MMDiT, context_embedder_config=text, num_patches=256, **sizes)
    parts = {"model.diffusion_model": network, "first_stage_model": companions.vae_shapes(16, 32)}
    return Contents(_joined(parts | {"text_encoders.clip_l.transformer": _clip_l()}))


def _sd3_controlnet() -> Contents:
    sizes = {"img_size": None, "patch_size": 2, "in_chans": 16, "attention_head_dim": 64, "num_attention_heads": 4}
    sizes |= {"adm_in_channels": 2048, "num_layers": 2, "main_model_double": 4, "double_y_emb": True}
    return Contents(shapes_of(ControlNetEmbedder, dtype=None, **sizes))


def _flux(in_channels: int = 16) -> Contents:
    shapes = checkpoints.flux_shapes(hidden=256, double=2, single=2)
    return Contents(shapes | _marks(**{"img_in.weight": (256, 4 * in_channels)}))


def _wan(**settings: Any) -> Shapes:
    return shapes_of(WanModel, dim=256, ffn_dim=1024, num_heads=2, num_layers=2, **settings)


def _wan_lora() -> Contents:
    return Contents({}, {name: each.cpu() for name, each in checkpoints.random_lora(_wan(), rank=4)})


def _wan_vae() -> Contents:
    sizes = {"dim_mult": [1, 2, 4, 4], "num_res_blocks": 2, "temperal_downsample": [False, True, True]}
    return Contents(_shapes(lambda: WanVAE(dim=32, z_dim=16, attn_scales=[], **sizes)))


def _stable_audio() -> Contents:
    seconds = _shapes(lambda: NumberConditioner(768, min_val=0, max_val=512))
    parts = {f"conditioner.conditioners.seconds_{each}": seconds for each in ("start", "total")}
    parts["model.model"] = shapes_of(AudioDiffusionTransformer, depth=1)
    return Contents(_joined(parts | {"pretransform.model": _shapes(AudioOobleckVAE)}))


def _ltx2() -> Contents:
    network = {"num_layers": 1, "attention_head_dim": 32, "num_attention_heads": 8, "cross_attention_dim": 256}
    network |= {"audio_attention_head_dim": 32, "audio_num_attention_heads": 4, "audio_cross_attention_dim": 128}
    network |= {"connector_num_layers": 0}
    blocks = [["res_x", 1], *[["compress_all", 1]] * 3, ["res_x", 1]]
    vae = {"dims": 3, "latent_channels": 128, "blocks": blocks, "patch_size": 4, "norm_layer": "pixel_norm"}
    audio = CausalAudioAutoencoder.get_default_config(None)
    config = {"transformer": network, "vae": vae, "audio_vae": audio, "vocoder": {"upsample_initial_channel": 128}}
    sound = {name: each.shape for name, each in AudioVAE({"config": config}).state_dict().items()}
    parts = {"model.diffusion_model": shapes_of(LTXAVModel, EagerOps, **network)}
    shapes = _joined(parts | {"vae": _shapes(lambda: VideoVAE(config=vae))})
    shapes |= {name.replace("autoencoder.", "audio_vae."): shape for name, shape in sound.items()}
    projection = _marks(**{"text_embedding_projection.aggregate_embed.weight": (3840, 3840 * 49)})
    return Contents(shapes | projection, config=config)


def _ltx2_upscaler() -> Contents:
    config = {"in_channels": 128, "mid_channels": 128, "num_blocks_per_stage": 1, "dims": 3}
    return Contents(_shapes(lambda: LatentUpsampler.from_config(config, EagerOps)), config=config)


def _birefnet() -> Contents:
    state = BiRefNet(_config("background_removal/birefnet.json"), torch.bfloat16, "cpu", EagerOps).state_dict()
    exact = {name: each for name, each in state.items() if not each.is_floating_point()}
    return Contents({name: each.shape for name, each in state.items() if name not in exact}, exact)


_MODELS: dict[str, Callable[[], Contents]] = {
    "birefnet": _birefnet,
    "clip_l": lambda: Contents(_clip_l()),
    "clip_vision_h": lambda: _vision("clip_vision_config_h.json", 30),
    "esrgan": lambda: Contents(companions.upscaler_shapes()),
    "film": lambda: Contents(_shapes(FILMNet)),
    "flux": _flux,
    "flux_fill": lambda: _flux(in_channels=96),
    "flux_redux": lambda: Contents(_shapes(ReduxImageEncoder)),
    "flux_vae": lambda: Contents(companions.vae_shapes(16, 32)),
    "gemma": lambda: Contents(_encoder(llama.Gemma3_12B), _tokenizer()),
    "lotus": _lotus,
    "ltx2": _ltx2,
    "ltx2_upscaler": _ltx2_upscaler,
    "qwen2": lambda: Contents(_encoder(llama.Qwen25_7BVLI)),
    "qwen3": lambda: Contents(_encoder(llama.Qwen3_4B)),
    "qwen_image": lambda: Contents(shapes_of(QwenImageTransformer2DModel, EagerOps, num_layers=PATCH_LAYERS)),
    "qwen_patch": lambda: Contents(_shapes(lambda: QwenImageBlockWiseControlNet(PATCH_LAYERS, operations=EagerOps))),
    "sd": _stable_diffusion,
    "sd3": _sd3,
    "sd3_controlnet": _sd3_controlnet,
    "sd_vae": lambda: Contents(companions.vae_shapes(4, 32)),
    "siglip": lambda: _vision("clip_vision_siglip_384.json", 22),
    "stable_audio": _stable_audio,
    "t5": lambda: Contents(_t5_xxl("t5_config_xxl")),
    "t5_base": lambda: Contents(_encoder(T5, "text_encoders/t5_config_base.json")),
    "umt5": lambda: Contents(_t5_xxl("umt5_config_xxl"), _tokenizer()),
    "wan": lambda: Contents(_wan()),
    "wan_i2v": lambda: Contents(_wan(model_type="i2v", in_dim=36)),
    "wan_lora": _wan_lora,
    "wan_vae": _wan_vae,
    "z_image": lambda: Contents(checkpoints.z_image_shapes(layers=1)),
}
