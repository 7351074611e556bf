"""Budgets and priorities on models from ComfyUI's own loaders, and on other packs'."""

import gc
import shutil
import sys
import types

import comfy.model_patcher
import comfy.ops
import comfy.sd
import comfy.taesd.taesd
import pytest
import torch
from comfy_extras.nodes_model_advanced import ModelSamplingFlux
from comfy_extras.nodes_torch_compile import TorchCompileModel
from comfy_support import (
    at_residency,
    encode,
    load_ours,
    load_stock,
    load_stock_clip,
    load_stock_vae,
    report,
    sample,
    with_budget,
    with_lora,
    with_priority,
)

from spillway.nodes.host.model import offloaded_models
from spillway.nodes.set_vram_budget import SetVRAMBudget
from testbed import checkpoints


def streaming(stock):
    return at_residency(with_budget(stock), 0.3)


def test_a_budget_holds_for_a_stock_model_and_keeps_its_patches(models):
    def patched(model):
        model = ModelSamplingFlux().patch(with_lora(model, models.lora()), 2.0, 0.5, 64, 64)[0]
        model.set_model_attn1_output_patch(lambda attention, _: attention * 0.5)
        return model

    stock = load_stock(models.flux())
    before, _ = sample(stock), sample(patched(stock))
    budgeted = with_priority(streaming(patched(stock)), priority="high")
    assert stock.loaded_size() == 0
    assert torch.equal(sample(budgeted), sample(patched(load_ours(models.flux()))))
    now = report(budgeted)
    assert now.peak_vram_bytes <= now.budget_bytes < now.weight_bytes
    assert (now.priority, now.private_ram_bytes, now.name) == ("high", 0, "bf16.safetensors")
    assert torch.equal(sample(stock), before)


def test_the_stock_loaders_weight_type_is_kept(models):
    stock = load_stock(models.flux(), model_options={"dtype": torch.float8_e4m3fn})
    assert torch.equal(sample(streaming(stock)), sample(stock))
    assert report(with_budget(stock)).weight_bytes < 0.6 * models.flux().stat().st_size


def test_branches_of_a_stock_loader_share_one_model_that_goes_with_it(models):
    stock = load_stock(models.flux())
    sample(with_budget(stock))
    gc.collect()
    again = with_priority(stock.clone(), priority="low")
    sample(again)
    assert (report(again).loaded_bytes, len(offloaded_models())) == (0, 1)
    del stock, again
    gc.collect()
    assert offloaded_models() == []


def test_a_stock_text_encoder(models):
    stock = load_stock_clip(models.clip())
    stock.clip_layer(-2)
    expected, budgeted = encode(stock), streaming(stock)
    assert torch.equal(encode(budgeted), expected)
    assert report(budgeted).peak_vram_bytes <= report(budgeted).budget_bytes < report(budgeted).weight_bytes
    assert torch.equal(encode(stock), expected)


@pytest.mark.parametrize("names_its_file", [True, False])
def test_a_stock_vae(models, names_its_file):
    stock, latent = load_stock_vae(models.vae), checkpoints.random_tensor("latent", (1, 16, 2, 3)).cpu()
    if not names_its_file:
        stock.patcher.cached_patcher_init = None
    with torch.inference_mode():
        picture, budgeted = stock.decode(latent), with_priority(streaming(stock), after_use="free vram")
        assert torch.equal(budgeted.decode(latent), picture)
        assert report(budgeted).peak_vram_bytes <= report(budgeted).budget_bytes < report(budgeted).weight_bytes
        assert torch.equal(budgeted.encode(picture), stock.encode(picture))
        tiles = {"tile_x": 4, "tile_y": 4, "overlap": 0}
        if names_its_file:
            assert torch.equal(budgeted.decode_tiled(latent, **tiles), stock.decode_tiled(latent, **tiles))
            assert report(budgeted).steps > 1
    assert report(budgeted).held_bytes == 0


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not let a mapped file change")
def test_a_stock_loaders_file_is_replaced(models, tmp_path):
    path = shutil.copy(models.flux(), tmp_path / "changing.safetensors")
    stock = load_stock(path)
    sample(with_budget(stock))
    fingerprint = SetVRAMBudget.fingerprint_inputs()
    shutil.copy(models.flux("fp16"), tmp_path / "new").replace(path)
    assert SetVRAMBudget.fingerprint_inputs() != fingerprint
    assert torch.equal(sample(with_budget(stock)), sample(load_stock(path)))


def own_patcher(stock, models):
    return type("GGUFModelPatcher", (comfy.model_patcher.ModelPatcher,), {})(
        stock.model, stock.load_device, stock.offload_device
    )


def own_loader(stock, models):
    stock.cached_patcher_init = None
    return stock


def own_layers(stock, models):
    return load_stock(models.flux(), model_options={"custom_operations": comfy.ops.manual_cast})


def changed_in_place(stock, models):
    stock.model.diffusion_model.forward_orig = types.MethodType(lambda self: None, stock.model.diffusion_model)
    return stock


def added_a_layer(stock, models):
    stock.model.diffusion_model.pulid = torch.nn.Identity()
    return stock


def hooked_after_a_first_budget(stock, models):
    with_budget(stock)
    stock.model.diffusion_model.img_in.register_forward_hook(lambda *_: None)
    return stock


def patched_a_layer(stock, models):
    stock.add_object_patch("diffusion_model.img_in.forward", stock.model.diffusion_model.img_in.forward)
    return stock


def bypass_lora(stock, models):
    return comfy.sd.load_bypass_lora_for_models(stock, None, models.lora(), 1.0, 0)[0]


def compiled(stock, models):
    return TorchCompileModel.execute(stock, "inductor")[0]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (own_patcher, "another pack manages its memory .GGUFModelPatcher"),
        (own_loader, "does not come from one of ComfyUI's own loaders"),
        (own_layers, "another pack's layers"),
        (changed_in_place, "has replaced diffusion_model.forward_orig"),
        (added_a_layer, "has changed its layer diffusion_model.pulid"),
        (hooked_after_a_first_budget, "has changed its layer diffusion_model.img_in"),
        (patched_a_layer, "diffusion_model.img_in.forward .* Put this node before"),
        (bypass_lora, "injection .* Put this node before"),
        (compiled, "torch.compile"),
    ],
)
def test_a_setting_that_cannot_hold_is_refused_with_the_reason(models, change, reason):
    with pytest.raises(TypeError, match=f"Set VRAM Budget cannot hold its settings for this MODEL: .*{reason}"):
        with_budget(change(load_stock(models.flux()), models), vram="1 GB")


def test_a_vae_keeps_its_type_and_is_refused_if_it_would_lose_a_setting():
    shapes = {name: each.shape for name, each in comfy.taesd.taesd.TAESD().state_dict().items()}
    state = {name: each.cpu() for name, each in checkpoints.random_weights(shapes, torch.float32)}
    stock, tiling, unusual = (comfy.sd.VAE(sd=dict(state), dtype=torch.bfloat16) for _ in range(3))
    with torch.inference_mode():
        assert torch.equal(with_budget(stock).decode(torch.ones(1, 4, 2, 2)), stock.decode(torch.ones(1, 4, 2, 2)))
    tiling.first_stage_model.taesd_decoder[1].padding_mode = "circular"
    unusual.first_stage_model.taesd_decoder[1].groups = 2
    for vae, reason in ((tiling, "has changed its layer taesd_decoder.1"), (unusual, "decides taesd_decoder.1.groups")):
        with pytest.raises(TypeError, match=reason):
            with_budget(vae)


def test_what_is_no_model_is_refused():
    with pytest.raises(TypeError, match=r"Prioritize Model takes .* given nothing"):
        with_priority(None)
    with pytest.raises(RuntimeError, match="VAE is invalid"):
        with_budget(comfy.sd.VAE(sd={}))
