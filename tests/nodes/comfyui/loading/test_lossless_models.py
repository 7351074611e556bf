"""`weights = lossless` in real ComfyUI gives what `as stored` gives, to the bit."""

import comfy.sd
import pytest
import safetensors.torch
import torch
from comfy.cli_args import args
from comfy_support import (
    ADAPTERS,
    FLUX,
    LAYER,
    WIDTH,
    at_residency,
    load_ours,
    load_stock,
    report,
    sample,
    served_weight,
    tensors,
    with_lora,
)

from testbed import checkpoints

pytestmark = pytest.mark.usefixtures("shared_cache")


def assert_same(ours, expected_of, shares=(0.5,)):
    expected = sample(expected_of, steps=2)
    for share in shares:
        assert torch.equal(sample(at_residency(ours, share), steps=2), expected)
        assert report(ours).peak_vram_bytes <= report(ours).budget_bytes


@pytest.mark.parametrize(
    ("stored_as", "flag", "largest_share"),
    [
        ("bf16", None, 0.72),
        ("fp16", None, 0.9),
        ("fp32", None, 0.86),
        ("fp32", "bf16_unet", 0.72),
        ("bf16", "fp16_unet", 0.72),
        ("fp8", "fp8_e4m3fn_unet", 0.8),
        ("float8_e4m3fn", None, 0.93),
        ("mxfp8", None, 0.95),
        ("int8_tensorwise", None, 0.999),
    ],
)
def test_any_source_gives_stocks_result_from_fewer_bytes(models, monkeypatch, stored_as, flag, largest_share):
    if flag:
        monkeypatch.setattr(args, flag, True)
    path = models.flux(stored_as)
    ours = load_ours(path, "lossless")
    assert_same(ours, load_stock(path), shares=(0, 0.5, 2) if (stored_as, flag) == ("bf16", None) else (0.5,))
    assert report(ours).weight_bytes < largest_share * report(load_ours(path)).weight_bytes


@pytest.mark.parametrize("stored_as", ["bf16", "float8_e4m3fn"])
def test_loras_patch_the_decoded_weight_and_can_be_taken_off(models, stored_as):
    pair = load_ours(models.flux(stored_as), "lossless"), load_ours(models.flux(stored_as))
    assert_same(*(with_lora(model, models.lora()) for model in pair), shares=(0, 2))
    assert_same(*pair)


def test_every_adapter_kind_at_once(models):
    """They stay resident, so one that changed its own tensors would show."""
    places = [(block, side) for block in range(FLUX["double"]) for side in ("img", "txt")]
    pair = load_ours(models.flux(), "lossless"), load_ours(models.flux())
    for index, shapes in enumerate(ADAPTERS.values()):
        block, side = places[index % len(places)]
        lora = tensors(f"diffusion_model.double_blocks.{block}.{side}_attn.proj", shapes)
        pair = [with_lora(model, lora, 0.8) for model in pair]
    assert_same(*pair, shares=(2,))


def test_a_lora_that_widens_a_layer_whose_cast_was_packed(models, monkeypatch):
    monkeypatch.setattr(args, "bf16_unet", True)
    lora = tensors("diffusion_model.img_in", {"lora_up.weight": (WIDTH, 4), "lora_down.weight": (4, 128)})
    lora["diffusion_model.img_in.reshape_weight"] = torch.tensor([WIDTH, 128])
    pair = [with_lora(load_ours(models.flux("fp32"), weights), lora) for weights in ("lossless", "as stored")]
    ours, expected = (served_weight(model, "diffusion_model.img_in").clone() for model in pair)
    assert ours.shape == (WIDTH, 128)
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def test_wan_with_bare_parameters_and_a_float32_convolution(models):
    shapes = checkpoints.wan_shapes(dim=WIDTH, ffn_dim=2 * WIDTH, blocks=2)
    path = models.write("small-wan", checkpoints.random_weights(shapes, torch.float16))
    assert_same(load_ours(path, "lossless"), load_stock(path))


def test_merging_wrappers_and_saving(models, tmp_path):
    def changed(weights):
        merged = load_stock(models.flux("fp16"))
        model = load_ours(models.flux(), weights)
        merged.add_patches(model.get_key_patches(LAYER), 0.5, 0.5)
        wrapped = model.clone()
        wrapped.add_weight_wrapper(f"{LAYER}.weight", lambda weight: weight.mul_(3))
        with torch.inference_mode():
            comfy.sd.save_checkpoint(str(tmp_path / f"{weights}.safetensors"), with_lora(model, models.lora()))
        return sample(merged, 1), sample(wrapped, 2), safetensors.torch.load_file(tmp_path / f"{weights}.safetensors")

    torch.testing.assert_close(changed("lossless"), changed("as stored"), rtol=0, atol=0)
