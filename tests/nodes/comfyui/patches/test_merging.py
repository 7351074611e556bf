"""Stock nodes that read or change a whole model: each works, or says what to do."""

import comfy.hooks
import comfy.memory_management
import comfy.sd
import pytest
import torch
from comfy.cli_args import args
from comfy_extras.nodes_lora_extract import LORAType, calc_lora_model
from comfy_extras.nodes_model_merging import CLIPMergeSimple, ModelMergeSimple, ModelSubtract
from comfy_support import (
    DEVICE,
    LAYER,
    at_residency,
    encode,
    load_our_clip,
    load_ours,
    load_stock,
    load_stock_clip,
    sample,
    served_weight,
    with_budget,
    with_lora,
)

from spillway.offload_core.base.sizes import MIB
from spillway.offload_core.files.file_map import locate


def test_a_merge_reads_our_model_without_its_lora_twice(models):
    def merged(load):
        other = with_lora(load(models.flux("fp16")), models.lora())
        sample(other, steps=3)
        model = load(models.flux()).clone()
        model.add_patches(other.get_key_patches("diffusion_model.single_blocks.0.linear"), 0.5, 0.5)
        return sample(model, steps=3)

    ours, stock = merged(load_ours), merged(load_stock)
    assert (ours - stock).norm() < (1e-5 if DEVICE.type == "cpu" else 0.02) * stock.norm()


def test_merges_of_our_models_and_stock_ones(models):
    def merged(load_first, load_second, budget=lambda model: model):
        other = with_lora(load_second(models.flux("fp8")), models.lora(), strength=4.0)
        sample(other, steps=1)  # Its LoRA, now applied, must not be counted twice.
        with torch.inference_mode():
            return sample(budget(ModelMergeSimple().merge(load_first(models.flux()), other, 0.5)[0]), steps=1)

    stock, unmerged = merged(load_stock, load_stock), sample(load_stock(models.flux()), steps=1)
    ours = merged(load_ours, load_ours)
    assert torch.equal(merged(load_ours, load_ours, lambda model: at_residency(model, 0)), ours)
    for result in (ours, merged(load_stock, load_ours), merged(load_ours, load_stock)):
        assert (result - stock).norm() < 0.2 * (unmerged - stock).norm()


@pytest.mark.parametrize("weights", ["lossless", "int4"])
@pytest.mark.usefixtures("shared_cache")
def test_an_encoded_model_merged_with_itself_and_subtracted(models, weights):
    first, second = load_ours(models.flux(), weights), load_ours(models.flux(), weights)
    alone = sample(first, steps=1)
    with torch.inference_mode():
        merged = ModelMergeSimple().merge(first, second, 0.5)[0]
        nothing = ModelSubtract().merge(first, second, 1.0)[0]
    assert (sample(merged, steps=1) - alone).norm() <= 0.02 * alone.norm()
    saved = nothing.model_state_dict_for_saving(nothing.model.diffusion_model, "diffusion_model.")
    assert max(tensor.abs().max() for tensor in saved.values()) < 0.001  # Each side rounds its decoded weight.


@pytest.mark.parametrize("stored_as", ["bf16", pytest.param("float8_e4m3fn", marks=pytest.mark.thorough)])
def test_a_merge_that_is_saved_stays_within_its_ram_budget(models, tmp_path, stored_as):
    def saved(model):
        with torch.inference_mode():
            comfy.sd.save_checkpoint(tmp_path / "saved.safetensors", model)
        return (tmp_path / "saved.safetensors").read_bytes()

    with torch.inference_mode():
        first = with_lora(load_ours(models.flux(stored_as)), models.lora())
        merged = ModelMergeSimple().merge(first, load_ours(models.flux("fp16")), 0.5)[0]
        budgeted = with_budget(merged, ram="4 MB")
        in_ram = [
            sum(each.nbytes for each in model.state_dict_for_saving().values() if locate(each) is None)
            for model in (budgeted, merged)
        ]
    assert in_ram[0] < 4 * MIB < in_ram[1]
    assert saved(budgeted) == saved(merged)


def test_a_merge_of_text_encoders(models):
    def merged(load):
        with torch.inference_mode():
            return encode(CLIPMergeSimple().merge(load(models.clip()), load(models.clip("fp8")), 0.5)[0])

    stock = merged(load_stock_clip)
    assert (merged(load_our_clip) - stock).norm() < 0.2 * (encode(load_stock_clip(models.clip())) - stock).norm()


@pytest.mark.parametrize("subtracted_is_ours", [False, True])
def test_fault_d1_a_difference_from_an_fp8_file_that_runs_in_bf16_is_stocks(models, monkeypatch, subtracted_is_ours):
    def as_lora(load_first, load_second):
        with torch.inference_mode():
            first, second = load_first(models.flux("fp8")), load_second(models.flux())
            difference = ModelSubtract().merge(first, second, 1.0)[0]
            return calc_lora_model(difference, 0, "diffusion_model.", "diffusion_model.", {}, LORAType.FULL_DIFF, True)

    monkeypatch.setattr(args, "bf16_unet", True)
    ours, stock = as_lora(load_ours, load_ours if subtracted_is_ours else load_stock), as_lora(load_stock, load_stock)
    assert stock[f"{LAYER}.diff"].any()
    # With dynamic VRAM, stock patches the smallest layers twice here.
    compared = [key for key in stock if ".norm." not in key or not comfy.memory_management.aimdo_enabled]
    assert [key for key in compared if not torch.equal(ours[key], stock[key])] == []


@pytest.mark.parametrize("adopted", [False, True])
def test_fault_d2_a_merge_with_a_scaled_fp8_model_second(models, adopted):
    second = (
        with_budget(load_stock(models.flux("float8_e4m3fn"))) if adopted else load_ours(models.flux("float8_e4m3fn"))
    )
    with torch.inference_mode():
        merged = ModelMergeSimple().merge(load_ours(models.flux("fp16")), second, 0.25)[0]
        first, other = (
            load_stock(models.flux(each)).get_model_object(LAYER).weight for each in ("fp16", "float8_e4m3fn")
        )
        expected = 0.25 * first.float() + 0.75 * other.dequantize().float()
        assert (served_weight(merged, LAYER).float().cpu() - expected).norm() < 0.01 * expected.norm()
    assert not torch.equal(sample(merged, steps=1), sample(second, steps=1))
