"""`weights = int4` and `int8` in real ComfyUI."""

import shutil
from types import SimpleNamespace

import comfy.ldm.flux.model
import comfy.ldm.wan.model
import comfy.model_management
import comfy.sd
import folder_paths
import pytest
import torch
from comfy_support import (
    ADAPTERS,
    DEVICE,
    EVERY_SHARE,
    LAYER,
    WIDTH,
    at_residency,
    load_ours,
    load_stock,
    one_result,
    report,
    sample,
    served_weight,
    tensors,
    with_budget,
    with_lora,
)

from spillway.nodes.definitions.load_with_offload import LoadWithOffload
from spillway.offload_core.encodings.selection import trunk_linears
from spillway.offload_core.encodings.tensor import EncodedWeight
from testbed import checkpoints

# int4 moves these models' latents by about 0.0024. A GPU computes in bf16, and the CPU in fp32.
ROUNDING = 0.0012 if DEVICE.type == "cuda" else 0.0001


def distance(result, expected):
    return float((result - expected).norm() / expected.norm())


def saved_twin(model, path):
    """A stock model with our decoded weights."""
    with torch.inference_mode():
        comfy.sd.save_checkpoint(str(path), model)
    return load_stock(path)


@pytest.fixture(scope="module")
def decoded(models):
    """The int4 model's own result, and a file of its decoded weights."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPILLWAY_CACHE_DIR", str(models.folder / "cache"))
        ours, path = load_ours(models.flux(), "int4"), models.folder / "decoded.safetensors"
        saved_twin(ours, path)
        return SimpleNamespace(path=path, unpatched=sample(ours))


@pytest.mark.parametrize(
    ("model_class", "config"),
    [
        (comfy.ldm.flux.model.Flux, checkpoints.flux_config()),
        (comfy.ldm.flux.model.Flux, checkpoints.flux_config(double=1, single=1)),
        (comfy.ldm.wan.model.WanModel, {"dim": 5120, "ffn_dim": 13824, "num_heads": 40, "num_layers": 40}),
        (comfy.ldm.wan.model.WanModel, {"dim": 256, "ffn_dim": 512, "num_heads": 2, "num_layers": 4, "text_dim": 256}),
    ],
)
def test_the_blocks_linears_are_chosen_and_no_input_time_or_final_layer(model_class, config):
    model = model_class(**config, device="meta", operations=torch.nn)
    in_blocks = {name for name, each in model.named_parameters() if checkpoints.is_block_linear(name, each.shape)}
    assert {f"{name}.weight" for name in trunk_linears(model)} == in_blocks


@pytest.mark.parametrize(
    ("stored_as", "weights", "tolerance"),
    [
        ("bf16", "int8", ROUNDING + 0.0003),
        *((stored_as, "int4", 0.006) for stored_as in ("bf16", "fp16", "fp32", "fp8", "float8_e4m3fn", "mxfp8")),
        ("int8_tensorwise", "int4", 0.006),
    ],
)
@pytest.mark.usefixtures("shared_cache")
def test_any_source_gives_one_result_near_stocks(models, stored_as, weights, tolerance):
    path = models.flux(stored_as)
    ours, stock = load_ours(path, weights), load_stock(path)
    # Once quantized, sources differ only in their ops: ComfyUI's plain ones, or its mixed-precision ones.
    result = one_result(ours, EVERY_SHARE if stored_as in ("bf16", "float8_e4m3fn") else (0.5,))
    assert 0 < distance(result, sample(stock)) < tolerance
    weight, source = (each.get_model_object(f"{LAYER}.weight") for each in (ours, stock))
    assert isinstance(weight, EncodedWeight)
    source = source.dequantize() if hasattr(source, "params") else source
    assert distance(weight.float().cpu(), source.float().cpu()) < (0.095 if weights == "int4" else 0.007)
    assert report(ours).weight_bytes < 0.9 * report(load_ours(path)).weight_bytes


def test_fused_paths_are_told_to_call_a_quantized_layers_forward(models):
    def forced():
        return {name for name, op in stock.model.named_modules() if getattr(op, "comfy_force_forward", False)}

    stock = load_stock(models.flux())
    sample(ours := with_budget(stock, weights="int4"), steps=1, side=2)
    stored = ours.offloaded.controls.stored().items()
    assert LAYER in forced()
    assert forced() == {key.removesuffix(".weight") for key, each in stored if isinstance(each.tensor, EncodedWeight)}
    sample(with_budget(stock), steps=1, side=2)
    assert not forced()


def test_a_file_that_is_as_small_already_stays_as_stored(models, caplog):
    path = models.flux("int8_tensorwise")
    assert torch.equal(sample(load_ours(path, "int8")), sample(load_stock(path)))
    assert "stays as stored" in caplog.text


@pytest.mark.parametrize("stored_as", ["bf16", "float8_e4m3fn"])
@pytest.mark.usefixtures("shared_cache")
def test_a_saved_model_has_the_decoded_and_patched_weights(models, tmp_path, stored_as):
    ours = at_residency(with_lora(load_ours(models.flux(stored_as), "int4"), models.lora()), 0.5)
    assert distance(sample(saved_twin(ours, tmp_path / "saved.safetensors")), sample(ours)) < ROUNDING


@pytest.mark.parametrize("kind", ADAPTERS)
@pytest.mark.usefixtures("shared_cache")
def test_every_adapter_kind_acts_as_on_the_decoded_weights(models, decoded, kind):
    lora = {**tensors(LAYER, ADAPTERS[kind]), f"{LAYER}.alpha": torch.tensor(2.0)}
    ours = load_ours(models.flux(), "int4")
    twin = load_ours(decoded.path)  # Stock drops the orthogonal adapters in bf16.
    patched = with_lora(ours, lora, 0.8)
    result = one_result(patched)
    weight = served_weight(patched, LAYER)
    assert (weight.spec.patch.branch is not None) == (kind == "lora")
    values = weight.clone()
    assert not torch.equal(result, decoded.unpatched)
    twin = with_lora(twin, lora, 0.8)
    assert distance(result, sample(twin)) < ROUNDING
    assert torch.equal(values, served_weight(twin, LAYER).clone())


@pytest.mark.usefixtures("shared_cache")
def test_stacked_loras_and_one_on_a_slice_of_qkv(models, decoded):
    on_slice = tensors("transformer.transformer_blocks.0.attn.to_v", ADAPTERS["lora"], scale=0.3)
    ours, twin = load_ours(models.flux(), "int4"), load_stock(decoded.path)
    plain = sample(twin)
    for patched in (
        lambda model: with_lora(with_lora(model, on_slice, -0.7), models.lora(), 3),
        lambda model: with_lora(model, on_slice, 2),
    ):
        effect, expected = one_result(patched(ours)) - decoded.unpatched, sample(patched(twin)) - plain
        assert expected.norm() > 0
        assert distance(effect, expected) < 0.25
    assert torch.equal(sample(ours), decoded.unpatched)


@pytest.mark.usefixtures("shared_cache")
def test_a_lora_below_one_quantization_step_tracks_the_float_model_and_survives_eviction(models):
    # In bf16 so small an effect is half rounding noise, in stock too. The reference must have none.
    stock = load_stock(models.flux(), model_options={"dtype": torch.float32})
    ours, lora = load_ours(models.flux(), "int4"), models.lora()
    patched, plain = with_lora(ours, lora, 0.4), sample(ours)
    weight = ours.get_model_object(f"{LAYER}.weight").float()
    change = 0.4 * lora[f"{LAYER}.lora_up.weight"].float() @ lora[f"{LAYER}.lora_down.weight"].float()
    assert change.std() < (weight.abs().view(WIDTH, -1, 64).amax(2) / 8).mean().cpu() / 3
    result = one_result(patched)
    effect, expected = (result - plain).flatten(), (sample(with_lora(stock, lora, 0.4)) - sample(stock)).flatten()
    assert 0.7 < effect @ expected / (expected @ expected) < 1.3
    comfy.model_management.unload_all_models()
    assert torch.equal(sample(patched), result)


def test_changing_loras_never_requantizes(models, spill_folder):
    ours = load_ours(models.flux(), "int4")
    plain = sample(ours)
    shutil.rmtree(spill_folder.parent / "weights", ignore_errors=True)
    first, second = (sample(with_lora(ours, models.lora(seed))) for seed in (1, 2))
    assert not torch.equal(first, second)
    assert torch.equal(sample(with_lora(ours, models.lora(1))), first)
    assert torch.equal(sample(ours), plain)
    assert not [*spill_folder.parent.glob("weights/*.partial"), *spill_folder.parent.glob("weights/*.label")]


@pytest.mark.usefixtures("shared_cache")
def test_merges_weight_wrappers_and_another_compute_type(models, decoded):
    ours, twin = load_ours(models.flux(), "int4"), load_stock(decoded.path)

    def merged_into_stock(model):
        merged = load_stock(models.flux())
        merged.add_patches(model.get_key_patches("diffusion_model."), 1.0, 0.0)
        return merged

    def wrapped(model):
        clone = model.clone()
        # With dynamic VRAM, stock hands a wrapper the resident weight itself, and a change in place would pile up.
        triple = torch.Tensor.mul_ if model is ours else torch.Tensor.mul
        clone.add_weight_wrapper(f"{LAYER}.weight", lambda weight: triple(weight, 3))
        return clone

    def in_fp16(model):
        clone = model.clone()
        clone.set_model_compute_dtype(torch.float16)
        return clone

    for change in (merged_into_stock, wrapped, in_fp16):
        assert distance(sample(change(ours)), sample(change(twin))) < ROUNDING


def test_a_cached_file_damaged_while_loaded_makes_comfyui_load_again(models, spill_folder):
    folder_paths.add_model_folder_path("diffusion_models", str(models.folder))
    name = models.flux().name
    with torch.inference_mode():
        ours = LoadWithOffload.execute(name, "int4")[0]
    expected, before = sample(ours), LoadWithOffload.fingerprint_inputs(name)
    with next(spill_folder.parent.glob("weights/*.safetensors")).open("r+b") as file:
        file.write(b"damage")
    after = LoadWithOffload.fingerprint_inputs(name)
    assert after != before
    del ours
    comfy.model_management.unload_all_models()
    assert torch.equal(sample(load_ours(models.flux(), "int4")), expected)
    assert LoadWithOffload.fingerprint_inputs(name) == after
