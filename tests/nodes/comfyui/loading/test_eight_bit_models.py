"""`compute = 8-bit`, and `weights` on Set VRAM Budget."""

import logging

import pytest
import torch
from comfy_support import (
    ADAPTERS,
    LAYER,
    SMALL_CLIP,
    at_residency,
    encode,
    load_our_clip,
    load_ours,
    load_stock,
    report,
    sample,
    served_weight,
    tensors,
    with_budget,
    with_lora,
)
from gguf_support import flux_gguf, load_by_peer

from spillway.nodes.comfyui.loading.loaders import load_with_offload
from spillway.nodes.comfyui.settings import Compute
from spillway.offload_core.encodings import eight_bit


@pytest.fixture(autouse=True)
def products(monkeypatch, shared_cache):
    """Gets the width of each 8-bit product. The picture's 25 rows count as many, and the prompt's 8 do not."""
    widths, quantized = [], eight_bit.EightBitProduct._weight
    monkeypatch.setattr(eight_bit, "FEWEST_ROWS", 17)
    monkeypatch.setattr(eight_bit, "FEWEST_FP8_WEIGHTS", 0)
    monkeypatch.setenv(eight_bit.PRODUCT_VARIABLE, "int8")  # On any card.
    monkeypatch.setattr(
        eight_bit.EightBitProduct, "_weight", lambda *given: widths.append(given[3]) or quantized(*given)
    )
    return widths


def run(model):
    return sample(model, steps=1, side=10)


def distance(values, exact):
    return (values - exact).norm() / exact.norm()


def in_eight_bits(model, **sizes):
    return with_budget(model, compute="8-bit", **sizes)


@pytest.mark.parametrize(
    ("stored_as", "weights", "product"),
    [
        ("bf16", "lossless", "fp8"),
        ("fp16", "int8", "int8"),
        ("fp8", "as stored", "fp8"),
        ("float8_e4m3fn", "as stored", "fp8"),
        ("float8_e4m3fn", "as stored", "int8"),
        ("Q4_K", "as stored", "int8"),
    ],
)
def test_any_storage_gives_one_result_near_its_own(models, monkeypatch, caplog, products, stored_as, weights, product):
    monkeypatch.setenv(eight_bit.PRODUCT_VARIABLE, product)
    path = flux_gguf(models, stored_as) if stored_as == "Q4_K" else models.flux(stored_as)
    with torch.inference_mode(), caplog.at_level(logging.INFO):
        model = load_with_offload(str(path), weights=weights, compute=Compute.EIGHT_BIT)
    assert f"multiply in {eight_bit.EightBit(product).name}" in caplog.text
    assert ("quantizing" in caplog.text) == (
        stored_as in ("bf16", "fp16") or (stored_as, product) == ("float8_e4m3fn", "int8")
    )
    result = run(model)
    assert len(products) == 4 * len(model.model.diffusion_model.double_blocks) + 2 * len(
        model.model.diffusion_model.single_blocks
    )
    assert torch.equal(run(at_residency(model, 0)), result)
    assert 0 < report(model).peak_vram_bytes <= report(model).budget_bytes
    assert 0 < distance(result, run(with_budget(model, compute="as stock"))) < {"int8": 0.02, "fp8": 0.05}[product]


@pytest.mark.parametrize("product", ["fp8", "int8"])
def test_only_fp8_leaves_small_layers_in_16_bits(models, monkeypatch, products, product):
    model = load_ours(models.flux())
    smallest = model.model.diffusion_model.double_blocks[0].img_attn.proj.weight.numel()
    monkeypatch.setenv(eight_bit.PRODUCT_VARIABLE, product)
    monkeypatch.setattr(eight_bit, "FEWEST_FP8_WEIGHTS", smallest + 1)
    run(in_eight_bits(model))
    assert (min(outputs * inputs for outputs, inputs in products) > smallest) == (product == "fp8")


def test_a_stock_models_other_branches_and_its_saved_weights_stay_exact(models):
    expected = run(stock := load_stock(models.flux()))
    result = run(eight := in_eight_bits(stock))
    eight_bit_bytes = report(eight).weight_bytes
    assert torch.equal(result, run(in_eight_bits(load_ours(models.flux()))))
    assert torch.equal(run(exact := with_budget(stock)), expected)
    assert eight_bit_bytes < 0.6 * report(exact).weight_bytes
    assert torch.equal(run(with_budget(eight)), result)
    key = f"{LAYER}.weight"
    with torch.inference_mode():
        assert torch.equal(eight.model_state_dict_for_saving()[key], load_stock(models.flux()).model_state_dict()[key])
    assert torch.equal(run(stock), expected)
    assert not torch.equal(result, expected)


@pytest.mark.parametrize("load", ["scaled fp8", "peer"])
def test_a_quantized_model_from_another_loader_is_given_back(models, products, load):
    theirs = load_by_peer(flux_gguf(models, "Q4_K")) if load == "peer" else load_stock(models.flux("float8_e4m3fn"))
    expected = run(theirs)
    assert 0 < distance(run(in_eight_bits(theirs)), expected) < 0.05
    assert products
    assert torch.equal(run(theirs), expected)


@pytest.mark.parametrize(("adapter", "stored_as"), [("lora", "bf16"), ("lokr", "bf16"), ("loha", "float8_e4m3fn")])
def test_an_adapter_keeps_its_effect_and_the_8_bit_product(models, products, adapter, stored_as):
    scale = 0.5 if adapter == "loha" else 0.3  # It has four factors, and its effect must stand out from bf16's noise.
    model, lora = in_eight_bits(load_stock(models.flux(stored_as))), tensors(LAYER, ADAPTERS[adapter], scale)
    plain, count = run(model), len(products)
    result = run(patched := with_lora(model, lora))
    assert len(products) == 2 * count
    assert torch.equal(run(at_residency(patched, 0)), result)
    exact = load_ours(models.flux())
    assert distance(result - plain, run(with_lora(exact, lora)) - run(exact)) < 0.3


def test_a_write_acts_whether_it_comes_before_or_after_converting(models):
    """The engine has the module either way: with dynamic VRAM, a write to stock's own weights ends the process."""

    def written(first):
        model = in_eight_bits(stock := load_stock(models.flux()))
        first(model)
        with torch.inference_mode():
            stock.model.get_submodule(LAYER).weight.mul_(-8)
        return run(model), served_weight(model, LAYER).clone()

    assert all(map(torch.equal, written(run), written(lambda model: model.offloaded)))


@pytest.mark.parametrize("weights", ["lossless", "int4"])
def test_weights_on_the_budget_node_act_as_on_the_loader(models, weights):
    stock, by_loader = load_stock(models.flux()), load_ours(models.flux(), weights)
    by_node = with_budget(stock, weights=weights)
    assert torch.equal(run(with_lora(by_node, models.lora())), run(with_lora(by_loader, models.lora())))
    assert report(by_node).weight_bytes == report(by_loader).weight_bytes


def test_choices_that_cannot_be_met_are_refused_by_the_node(models):
    with pytest.raises(ValueError, match="since the loader has made them int4"):
        with_budget(load_ours(models.flux(), "int4"), weights="as stored")
    with pytest.raises(ValueError, match="`weights` and `compute` unchanged"):
        in_eight_bits(load_by_peer(flux_gguf(models), dequant_dtype="float32"))
    with pytest.raises(ValueError, match="compute: 'fast' is not one of: as stock, 8-bit"):
        with_budget(load_stock(models.flux()), compute="fast")


def test_a_text_encoder(models, products):
    exact = load_our_clip(models.clip())
    assert 0 < distance(encode(in_eight_bits(exact)), encode(exact)) < 0.05
    assert len(products) == 6 * SMALL_CLIP["num_hidden_layers"]
