"""Diffusion models from GGUF files, against ComfyUI-GGUF."""

import copy
import logging
import os
import shutil

import comfy.sd
import comfy.utils
import gguf
import pytest
import torch
from comfy.cli_args import args
from comfy_extras.nodes_model_merging import ModelMergeSimple
from comfy_support import (
    ADAPTERS,
    EVERY_SHARE,
    HALF,
    LAYER,
    at_residency,
    load_ours,
    load_stock,
    one_result,
    report,
    sample,
    tensors,
    with_budget,
    with_lora,
    with_priority,
)
from gguf_support import flux_gguf, load_by_peer, values_of

from spillway.nodes.comfyui.gguf.diffusion import diffusion_model_in
from spillway.nodes.comfyui.loading.loaders import load_checkpoint_with_offload
from spillway.nodes.comfyui.running.capped import Capped
from spillway.offload_core import CheckpointError
from spillway.offload_core.files.gguf_file import GgufTensor, open_gguf
from spillway.offload_core.ram.host_memory import ROUTE_VARIABLE
from testbed import checkpoints, companions, gguf_files


@pytest.fixture(scope="module")
def expected(models):
    return sample(load_by_peer(flux_gguf(models)))


@pytest.fixture(scope="module")
def expected_with_lora(models):
    return sample(with_lora(load_by_peer(flux_gguf(models)), models.lora(), 0.7))


def stored_in(path):
    return open_gguf(path).tensors


def test_every_type_in_one_file_equals_the_peer_at_any_residency(models, expected):
    model = load_ours(flux_gguf(models))
    assert torch.equal(one_result(model, EVERY_SHARE), expected)
    assert report(model).weight_bytes < 1.05 * flux_gguf(models).stat().st_size
    assert report(model).private_ram_bytes == 0


@pytest.mark.parametrize("route", ["pinned", "staged"])
def test_on_the_other_host_routes(models, expected, monkeypatch, route):
    monkeypatch.setenv(ROUTE_VARIABLE, route)
    assert torch.equal(one_result(load_ours(flux_gguf(models)), (0,)), expected)


def test_with_disable_mmap(models, expected, monkeypatch, tmp_path):
    monkeypatch.setattr(args, "disable_mmap", True)
    model = load_ours(path := shutil.copy(flux_gguf(models), tmp_path / "flux.GGUF"))
    path.write_bytes(b"")
    assert torch.equal(sample(model), expected)


def test_a_lora_equals_the_peers(models, expected, expected_with_lora):
    model = load_ours(flux_gguf(models))
    assert torch.equal(one_result(with_lora(model, models.lora(), 0.7)), expected_with_lora)
    assert not torch.equal(expected, expected_with_lora)
    assert torch.equal(sample(model), expected)


def test_every_kind_of_adapter_equals_the_peers(models):
    path, layers = flux_gguf(models, "Q4_K"), [LAYER, LAYER.replace("img", "txt"), LAYER.replace(".1.", ".0.")]

    def patched(model):
        for index, (name, shapes) in enumerate(sorted(ADAPTERS.items(), key=lambda each: each[0] != "set")):
            before = sum(map(len, model.patches.values()))
            model = with_lora(model, tensors(layers[index % 3], shapes, 0.02), 0.8)
            assert sum(map(len, model.patches.values())) > before, name
        return model

    assert torch.equal(one_result(patched(load_ours(path)), HALF), sample(patched(load_by_peer(path))))


def test_a_layer_is_decoded_and_patched_in_the_type_of_its_input(models):
    def result(load):
        model = with_lora(load(flux_gguf(models, "Q4_K")), models.lora())
        layer, seen = model.model.get_submodule(LAYER), []
        layer.register_forward_pre_hook(lambda _, inputs: inputs[0].double())
        layer.register_forward_hook(
            lambda _, inputs, output: seen.append(output) or output.to(model.model.get_dtype_inference())
        )
        sample(model)
        return torch.stack(seen)

    assert torch.equal(result(load_ours), result(load_by_peer))


def test_saving_and_merging_read_the_decoded_values(models, tmp_path):
    path = flux_gguf(models, "Q4_K")
    ours = load_ours(path)
    dtype = ours.model.get_dtype_inference()
    decoded = {name: values_of(*each) for name, each in stored_in(path).items()}
    with torch.inference_mode():
        comfy.sd.save_checkpoint(tmp_path / "saved.safetensors", ours)
        merged = ModelMergeSimple().merge(load_stock(models.flux()), ours, 0.0)[0]
        into_ours = ModelMergeSimple().merge(ours, load_stock(models.flux()), 0.0)[0]
    saved = comfy.utils.load_torch_file(str(tmp_path / "saved.safetensors"))
    key = LAYER.removeprefix("diffusion_model.") + ".weight"
    assert torch.equal(saved[f"model.diffusion_model.{key}"], decoded[key].to(dtype))
    plain, other = sample(ours), sample(load_stock(models.flux()))
    for model, wanted in ((load_stock(tmp_path / "saved.safetensors"), plain), (merged, plain), (into_ours, other)):
        assert (sample(model) - wanted).norm() < 0.05 * (plain - other).norm()


@pytest.mark.parametrize(
    ("kind", "weights", "shrinks"), [("BF16", "lossless", True), ("Q8_0", "int4", True), ("Q4_K", "int8", False)]
)
def test_other_weights_apply_to_the_layers_that_they_shrink(models, caplog, kind, weights, shrinks):
    plain = load_ours(flux_gguf(models, kind))
    with caplog.at_level(logging.WARNING):
        model = load_ours(flux_gguf(models, kind), weights)
    result, wanted = sample(model), sample(plain)
    assert (report(model).weight_bytes < 0.8 * report(plain).weight_bytes) == shrinks
    assert ("stays as stored" in caplog.text) != shrinks
    assert torch.equal(result, wanted) == (weights != "int4")
    assert (result - wanted).norm() < 0.2 * wanted.norm()


def test_a_type_without_a_kernel_runs_and_the_log_says_so(models, tmp_path, caplog):
    key, stored = LAYER.removeprefix("diffusion_model.") + ".weight", stored_in(flux_gguf(models, "Q4_K"))
    ternary = gguf.quantize(values_of(*stored[key]).numpy(), gguf.GGMLQuantizationType.TQ2_0)
    stored[key] = GgufTensor("TQ2_0", stored[key].shape, torch.from_numpy(ternary).flatten())
    path = gguf_files.write(tmp_path / "flux.gguf", stored.items(), "flux")
    assert torch.equal(sample(load_ours(path)), sample(load_by_peer(path)))
    assert "TQ2_0 has no kernel" in caplog.text


@pytest.mark.parametrize("architecture", [None, "a name that nobody knows"])
def test_any_name_and_a_prefix_among_other_models_tensors(models, expected, tmp_path, architecture):
    stored = {f"model.diffusion_model.{name}": each for name, each in stored_in(flux_gguf(models)).items()}
    stored["first_stage_model.norm.weight"] = GgufTensor("F32", (1,), torch.zeros(4, dtype=torch.uint8))
    assert torch.equal(sample(load_ours(gguf_files.write(tmp_path / "a.gguf", stored.items(), architecture))), expected)


def test_wan_with_five_dimensions_and_as_other_converters_shape_it(tmp_path):
    stored = dict(gguf_files.random_stored(checkpoints.wan_shapes(256, 512, 1), gguf_files.as_published("Q5_K")))
    path = gguf_files.write(tmp_path / "wan.gguf", stored.items(), "wan")
    wanted = sample(load_by_peer(path))
    assert torch.equal(sample(load_ours(path)), wanted)
    for name, each in stored.items():
        merged = (each.shape[0] * each.shape[1], *each.shape[2:]) if len(each.shape) == 5 else each.shape
        stored[name] = each._replace(shape=merged[1:] if name.endswith("modulation") else merged)
    assert torch.equal(sample(load_ours(gguf_files.write(tmp_path / "other.gguf", stored.items(), None))), wanted)


def test_a_unet_with_reshaped_linears_and_convolutions(models, tmp_path):
    def kind_of(name, shape):
        return "F32" if len(shape) < 2 else "Q4_K" if min(shape[:2]) >= 320 else "F16"

    stored = dict(gguf_files.random_stored(companions.small_unet_shapes(), kind_of))
    ours = load_ours(gguf_files.write(tmp_path / "unet.gguf", stored.items(), "sd1"))
    dense = checkpoints.write(
        tmp_path / "unet.safetensors", ((name, values_of(*each)) for name, each in stored.items())
    )
    wanted = sample(load_stock(dense, model_options={"dtype": ours.model.get_dtype_inference()}), steps=1)
    assert (sample(ours, steps=1) - wanted).norm() < 0.01 * wanted.norm()
    assert report(ours).weight_bytes < dense.stat().st_size / 6


@pytest.mark.parametrize(("text_width", "shape"), [(2048, (8, 8)), (768, (8, 8, 1, 1))])
def test_projections_that_were_stored_as_convolutions(tmp_path, text_width, shape):
    shapes = {
        "input_blocks.0.0.weight": (8, 4, 3, 3),
        "a.proj_in.weight": (8, 8, 1, 1),
        "a.attn2.to_k.weight": (8, text_width),
    }
    path = gguf_files.write(tmp_path / "unet.gguf", gguf_files.random_stored(shapes, lambda *_: "F16"), None)
    assert diffusion_model_in(path).tensors["a.proj_in.weight"].shape == shape


@pytest.mark.parametrize(
    ("name", "kind", "load", "cause"),
    [
        ("token_embd.weight", "F16", load_ours, "is a language model.*text_encoders"),
        ("v.blk.0.ln1.weight", "F16", load_ours, "is a language model or a part"),
        ("layer.weight", "F16", load_ours, "is not a diffusion model"),
        ("layer.weight", "Q8_K", load_ours, "type Q8_K, which the gguf package cannot decode"),
        ("layer.weight", "F16", lambda path: load_checkpoint_with_offload(str(path)), "for Load With Offload"),
    ],
)
def test_the_wrong_file_is_refused_by_name_and_cause(tmp_path, name, kind, load, cause):
    values, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    stored = GgufTensor(kind, (2, 256), torch.zeros(512 // values * nbytes, dtype=torch.uint8))
    with pytest.raises(CheckpointError, match=rf"wrong\.gguf .*{cause}"):
        load(gguf_files.write(tmp_path / "wrong.gguf", [(name, stored)], "llama"))


@pytest.mark.skipif(os.name == "nt", reason="Windows lets nobody shorten a mapped file")
def test_a_file_that_is_cut_short_after_loading_fails_the_run(models, tmp_path):
    model = at_residency(load_ours(path := shutil.copy(flux_gguf(models), tmp_path / "flux.gguf")), 0)
    os.truncate(path, 100_000)
    with pytest.raises(CheckpointError, match=r"flux\.gguf"):
        sample(model)


def test_the_peers_model_streams_from_its_file_and_is_given_back(models, expected, expected_with_lora):
    flux_gguf(models, "Q4_K")  # It has some of the same tensors.
    theirs = load_by_peer(flux_gguf(models))
    patched = with_lora(theirs, models.lora(), 0.7)
    assert torch.equal(sample(patched), expected_with_lora)
    ours = with_priority(with_budget(patched, ram="1 GB"), priority="high")
    assert torch.equal(one_result(ours), expected_with_lora)
    assert report(ours).name == flux_gguf(models).name
    assert report(ours).private_ram_bytes < report(ours).weight_bytes / 50
    assert torch.equal(sample(with_budget(theirs)), expected)
    assert torch.equal(sample(theirs), expected)
    assert type(theirs.model.get_submodule(LAYER).weight).__name__ == "GGMLTensor"
    assert torch.equal(sample(patched), expected_with_lora)
    assert torch.equal(sample(ours), expected_with_lora)


def test_the_peers_model_with_other_arithmetic_stays_the_peers(models):
    assert isinstance(with_budget(load_by_peer(flux_gguf(models), dequant_dtype="float32")), Capped)


def test_a_copy_of_the_module_has_the_same_values(models):
    layer = load_ours(flux_gguf(models, "Q4_K")).model.get_submodule(LAYER)
    wanted = values_of(*stored_in(flux_gguf(models, "Q4_K"))[LAYER.removeprefix("diffusion_model.") + ".weight"])
    assert torch.equal(copy.deepcopy(layer).weight.cpu(), wanted.to(layer.weight.dtype))
