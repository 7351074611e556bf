"""Small generated models in real ComfyUI, sampled through its own KSampler."""

import functools
import os

import comfy.model_management
import comfy.sd
import comfy.utils
import folder_paths
import nodes
import pytest
import torch
from comfy.cli_args import args
from comfy_extras.nodes_upscale_model import UpscaleModelLoader

from spillway.nodes.comfyui.loading.loaders import load_clip_with_offload, load_with_offload
from spillway.nodes.definitions.prioritize_model import PrioritizeModel
from spillway.nodes.definitions.set_vram_budget import SetVRAMBudget
from testbed import checkpoints, companions
from testbed.server import Server
from testbed.stand_in_nodes import random_conditioning

DEVICE = comfy.model_management.get_torch_device()
# On a GPU the model must span many 2 MiB pages for a budget to mean anything.
FLUX = {"double": 2, "text_width": 256} | (
    {"hidden": 768, "single": 4} if DEVICE.type == "cuda" else {"hidden": 256, "single": 2}
)
DECODER_WIDTH = 128 if DEVICE.type == "cuda" else 32
STEPS = 3 if DEVICE.type == "cuda" else 2  # On the CPU a third would add a minute to CI.
# Shares of the weights that stay resident. The CPU, where a run is slow, takes all three only where the mix matters.
EVERY_SHARE = (0, 0.5, 2)
HALF = EVERY_SHARE if DEVICE.type == "cuda" else (0.5,)
NONE_AND_ALL = EVERY_SHARE if DEVICE.type == "cuda" else (0, 2)
FLOAT_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp8": torch.float8_e4m3fn}
WIDTH = FLUX["hidden"]
LAYER = "diffusion_model.double_blocks.1.img_attn.proj"
UP, DOWN = (WIDTH, 4), (4, WIDTH)
ADAPTERS = {
    "lora": {"lora_up.weight": UP, "lora_down.weight": DOWN},
    "dora": {"lora_up.weight": UP, "lora_down.weight": DOWN, "dora_scale": (WIDTH, 1)},
    "loha": {"hada_w1_a": UP, "hada_w1_b": DOWN, "hada_w2_a": UP, "hada_w2_b": DOWN},
    "lokr": {"lokr_w1": (8, 8), "lokr_w2": (WIDTH // 8, WIDTH // 8)},
    "glora": {"a1.weight": UP, "a2.weight": DOWN, "b1.weight": UP, "b2.weight": DOWN},
    "oft": {"oft_blocks": (WIDTH // 16, 16, 16)},
    "boft": {"oft_blocks": (2, WIDTH // 16, 16, 16)},
    "diff": {"diff": (WIDTH, WIDTH), "diff_b": (WIDTH,)},
    "set": {"set_weight": (WIDTH, WIDTH)},
}
# A CLIP-L that is small but for its token table. Only a program can pass this to the stock loader.
SMALL_CLIP = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4, "num_hidden_layers": 4}
CLIP_LAYER = "text_model.encoder.layers.1.mlp.fc1"
TOKEN_TABLE = "text_model.embeddings.token_embedding"
SERVED_FLUX = "flux (日本語).safetensors"


def tensors(layer, shapes, scale=0.1):
    return {f"{layer}.{name}": checkpoints.random_tensor(name, shape, scale).cpu() for name, shape in shapes.items()}


class ModelFiles:
    def __init__(self, folder):
        self.folder = folder
        self.flux_shapes = checkpoints.flux_shapes(**FLUX)
        self.flux, self.clip = functools.cache(self._flux), functools.cache(self._clip)

    def write(self, name, tensors):
        return checkpoints.write(self.folder / f"{name}.safetensors", tensors)

    def _flux(self, stored_as="bf16"):
        weights = checkpoints.random_weights(self.flux_shapes, FLOAT_TYPES.get(stored_as, torch.bfloat16))
        return self.write(stored_as, weights if stored_as in FLOAT_TYPES else checkpoints.quantized(weights, stored_as))

    def _clip(self, stored_as="fp16"):
        shapes = companions.clip_l_shapes(**SMALL_CLIP)
        return self.write(f"clip-{stored_as}", checkpoints.random_weights(shapes, FLOAT_TYPES[stored_as]))

    @functools.cached_property
    def vae(self):
        return self.write("vae", checkpoints.random_weights(companions.vae_shapes(16, DECODER_WIDTH), torch.bfloat16))

    @functools.cached_property
    def checkpoint(self):
        shapes = companions.checkpoint_shapes(DECODER_WIDTH)
        return self.write("all-in-one", checkpoints.random_weights(shapes, torch.float16))

    @functools.cached_property
    def upscaler(self):
        return self.write("upscaler", checkpoints.random_weights(companions.upscaler_shapes(), torch.float32))

    def lora(self, seed=0):
        return {key: tensor.cpu() for key, tensor in checkpoints.random_lora(self.flux_shapes, rank=4, seed=seed)}


def load_stock(path, **options):
    with torch.inference_mode():
        return comfy.sd.load_diffusion_model(str(path), **options)


def load_ours(path, weights="as stored"):
    with torch.inference_mode():
        return load_with_offload(str(path), weights=weights)


def load_stock_clip(path, config=SMALL_CLIP, **options):
    with torch.inference_mode():
        return comfy.sd.load_clip([str(path)], model_options={"model_config": dict(config)}, **options)


def load_our_clip(path, **settings):
    with torch.inference_mode():
        return load_clip_with_offload([str(path)], options={"model_config": dict(SMALL_CLIP)}, **settings)


def load_stock_vae(path):
    folder_paths.add_model_folder_path("vae", str(path.parent))
    with torch.inference_mode():
        return nodes.VAELoader().load_vae(path.name)[0]


def load_stock_upscaler(path):
    folder_paths.add_model_folder_path("upscale_models", str(path.parent))
    with torch.inference_mode():
        return UpscaleModelLoader.execute(path.name)[0]


def encode(clip, text="a (quiet:1.3) weir at dusk"):
    with torch.inference_mode():
        ((result, extras),) = nodes.CLIPTextEncode().encode(clip, text)[0]
    assert result.isfinite().all()
    pooled = extras["pooled_output"]
    return torch.cat([each.flatten() for each in (result, pooled) if each is not None])


def with_lora(model, lora, strength=1.0):
    with torch.inference_mode():
        return comfy.sd.load_lora_for_models(model, None, dict(lora), strength, 0)[0]


def with_budget(model, **sizes):
    return SetVRAMBudget.execute(model, **sizes)[0]


def with_priority(model, **choices):
    return PrioritizeModel.execute(model, **choices)[0]


def patcher_of(model):
    return getattr(model, "patcher", getattr(model, "control_model_wrapped", model))


def report(model):
    return patcher_of(model).offloaded.handle.report()


def at_residency(model, share):
    """The model under a budget that keeps about this share of its weights resident; 0 is its smallest budget."""
    with torch.inference_mode():
        comfy.model_management.load_models_gpu([patcher_of(model)])
    now = report(model)
    return with_budget(model, vram=now.minimum_bytes + int(share * now.weight_bytes))


def served_weight(model, layer):
    """Between runs the module shows its weights with no patches."""
    with torch.inference_mode():
        comfy.model_management.load_models_gpu([model])
    return model.model.get_submodule(layer).weight


def streaming_everything(stock):
    """A stock model on a card with no room for it, where it rounds no patched weight that it need not."""

    class NoRoom(type(stock)):
        def partially_load(self, device_to, extra_memory=0, **options):
            loaded = super().partially_load(device_to, 0.1, **options)
            if self.is_dynamic():
                self._vbar_get().set_watermark(0)
            return loaded

    comfy.model_management.unload_all_models()
    stock = stock.clone()
    stock.__class__ = NoRoom
    return stock


def sample(model, steps=STEPS, side=8, cfg=1.0, condition=lambda conditioning: conditioning, sampler="euler"):
    positive, negative = (condition(random_conditioning(model, seed, tokens=8)) for seed in (1, 2))
    latent = {"samples": torch.zeros(1, 4, side, side)}
    with torch.inference_mode():
        result = nodes.common_ksampler(model, 0, steps, cfg, sampler, "simple", positive, negative, latent)[0][
            "samples"
        ]
    assert result.isfinite().all()
    return result


def stock_has_one_arithmetic():
    """With dynamic VRAM off, stock on a GPU merges resident float weights in another precision than streamed ones."""
    return DEVICE.type == "cpu" or not args.disable_dynamic_vram


def assert_matches_stock(result, expected):
    if stock_has_one_arithmetic():
        assert torch.equal(result, expected)
    else:
        assert (result - expected).norm() < 0.02 * expected.norm()


def one_result(model, shares=NONE_AND_ALL):
    """The result at these residencies, which must be the same."""
    results = []
    for share in shares:
        results.append(sample(at_residency(model, share)))
        assert report(model).peak_vram_bytes <= report(model).budget_bytes
    assert all(torch.equal(results[0], other) for other in results[1:])
    return results[0]


def in_block(model, action):
    """Call `action` in the middle of the second double block of every step."""

    def patch(attention, options):
        if (options["block_type"], options["block_index"]) == ("double", 1):
            action()
        return attention

    model = model.clone()
    model.set_model_attn1_output_patch(patch)
    return model


def server_with_its_own_cache(base, *flags, **options):
    # ComfyUI collects garbage after each /free, and would search all that it has imported.
    (base / "custom_nodes").mkdir(exist_ok=True)
    (base / "custom_nodes" / "frozen_imports.py").write_text("import gc\ngc.freeze()\nNODE_CLASS_MAPPINGS = {}\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPILLWAY_CACHE_DIR", str(base / "cache"))
        return Server(base, [*flags, *os.environ.get("SPILLWAY_TEST_FLAGS", "").split()], **options)
