"""Whatever Load Diffusion Model opens gives its result, to the bit, at any residency."""

import hashlib

import comfy.ldm.modules.diffusionmodules.mmdit
import comfy.ops
import comfy.utils
import folder_paths
import nodes
import pytest
import torch
from comfy.cli_args import args
from comfy.quant_ops import QuantizedTensor
from comfy_support import DEVICE, EVERY_SHARE, FLUX, HALF, STEPS, at_residency, load_ours, load_stock, report, sample
from core_support import delay_copies

from spillway.nodes.comfyui.choices import WEIGHT_DTYPES
from spillway.nodes.comfyui.loading.loaders import options_for
from spillway.nodes.definitions.load_with_offload import LoadWithOffload
from spillway.offload_core import CheckpointError
from spillway.offload_core.base.layout import plain_parts
from spillway.offload_core.files.file_map import locate
from testbed import checkpoints

QUANTIZED = ["float8_e4m3fn", "float8_e5m2", "int8_tensorwise", "mxfp8", "nvfp4", "convrot_w4a4"]


def assert_equals_stock(path, shares=HALF, **sampling):
    expected, ours = sample(load_stock(path), **sampling), load_ours(path)
    for share in shares:
        assert torch.equal(sample(at_residency(ours, share), **sampling), expected)
        assert (report(ours).streamed_bytes_per_step == 0) == (share == 2)
        assert report(ours).peak_vram_bytes <= report(ours).budget_bytes
    return ours


@pytest.mark.parametrize("stored_as", ["bf16", "fp16", "fp32", "fp8", *QUANTIZED])
def test_every_stored_type(models, stored_as):
    path = models.flux(stored_as)
    digest = hashlib.sha256(path.read_bytes()).digest()
    ours = assert_equals_stock(path, EVERY_SHARE if stored_as in ("bf16", "float8_e4m3fn") else HALF)
    key = "diffusion_model.single_blocks.0.linear1.weight"
    assert isinstance(comfy.utils.get_attr(ours.model, key), QuantizedTensor) == (stored_as in QUANTIZED)
    assert locate(plain_parts(ours.offloaded.controls.stored()[key].tensor)[0]) is not None
    assert hashlib.sha256(path.read_bytes()).digest() == digest


@pytest.mark.parametrize(
    ("stored_as", "flag", "bytes_each"),
    [("fp32", "bf16_unet", 2), ("bf16", "bf16_unet", 2), ("bf16", "fp8_e4m3fn_unet", 1)],
)
def test_weights_are_resident_in_the_models_type(models, monkeypatch, stored_as, flag, bytes_each):
    monkeypatch.setattr(args, flag, True)
    ours = assert_equals_stock(models.flux(stored_as))
    count = sum(shape.numel() for shape in models.flux_shapes.values())
    assert report(ours).weight_bytes == pytest.approx(count * bytes_each, rel=0.01)


def test_fault_2_fp8_weights_that_need_a_cast_with_late_copies(models, monkeypatch):
    monkeypatch.setattr(args, "fp8_e4m3fn_unet", True)
    expected = sample(load_stock(models.flux("fp8")))
    delay_copies(monkeypatch, DEVICE)
    assert torch.equal(sample(at_residency(load_ours(models.flux("fp8")), 0.3)), expected)


def test_the_old_scaled_fp8_layout_inside_a_whole_checkpoint(models):
    def old_layout():
        weights = checkpoints.random_weights(models.flux_shapes, torch.bfloat16)
        for name, tensor in checkpoints.quantized(weights, "float8_e4m3fn"):
            if not name.endswith("comfy_quant"):
                yield "model.diffusion_model." + name.replace("weight_scale", "scale_weight"), tensor
        yield "model.diffusion_model.scaled_fp8", torch.zeros(0, dtype=torch.float8_e4m3fn)

    ours = assert_equals_stock(models.write("scaled", old_layout()))
    assert isinstance(ours.model.diffusion_model.single_blocks[0].linear1.weight, QuantizedTensor)


def test_a_torch_checkpoint(models):
    torch.save(dict(checkpoints.random_weights(models.flux_shapes, torch.bfloat16)), models.folder / "flux.ckpt")
    assert_equals_stock(models.folder / "flux.ckpt")


def test_the_diffusers_layout_whose_conversion_writes_in_place(models):
    config = {"depth": FLUX["double"], "depth_single_blocks": FLUX["single"], "hidden_size": FLUX["hidden"]}
    shapes = {}
    for theirs, target in comfy.utils.flux_to_diffusers(config).items():
        name, window = (target, None) if isinstance(target, str) else target[:2]
        if name in models.flux_shapes:
            whole = torch.empty(models.flux_shapes[name], device="meta")
            shapes[theirs] = (whole if window is None else whole.narrow(*window)).shape
    assert_equals_stock(models.write("diffusers", checkpoints.random_weights(shapes, torch.bfloat16)))


def test_wan_with_bare_parameters_and_a_float32_convolution(models):
    shapes = checkpoints.wan_shapes(dim=FLUX["hidden"], ffn_dim=4 * FLUX["hidden"], blocks=FLUX["single"])
    assert_equals_stock(models.write("wan", checkpoints.random_weights(shapes, torch.float16)), EVERY_SHARE, cfg=4.0)


def test_sd3_with_a_buffer_in_the_file(models):
    text = {"target": "torch.nn.Linear", "params": {"in_features": 4096, "out_features": 384}}
    sizes = {"input_size": None, "in_channels": 16, "depth": 6, "adm_in_channels": 2048, "pos_embed_max_size": 16}
    network = comfy.ldm.modules.diffusionmodules.mmdit.MMDiT
    shapes = checkpoints.shapes_of(network, context_embedder_config=text, num_patches=256, **sizes)
    assert_equals_stock(models.write("sd3", checkpoints.random_weights(shapes, torch.float16)), cfg=4.0)


def test_the_fused_int8_path_that_bypasses_a_layers_forward(models):
    def fused(model):
        for block in model.model.diffusion_model.double_blocks:
            mlp = block.img_mlp
            mlp.forward = lambda x, mlp=mlp: comfy.ops.linear_input_act(mlp[2], mlp[0](x), "gelu_tanh")
        return model

    path = models.flux("int8_tensorwise")
    expected, ours = sample(fused(load_stock(path))), fused(load_ours(path))
    for share in (0, 2):
        assert torch.equal(sample(at_residency(ours, share)), expected)
        assert report(ours).resident_bytes + report(ours).streamed_bytes_per_step == report(ours).weight_bytes


@pytest.mark.parametrize("host_computes_otherwise", [False, True])
def test_int8_layers_go_straight_to_their_kernel_only_where_that_matches_stock(models, host_computes_otherwise):
    path, stock_forwards = models.flux("int8_tensorwise"), []
    stock, ours = load_stock(path), load_ours(path)
    layer, stock_layer = (model.model.diffusion_model.single_blocks[-1].linear1 for model in (ours, stock))
    layer._forward = lambda *inputs: stock_forwards.append(None) or stock_layer._forward(*inputs)
    if host_computes_otherwise:  # As a later version might, for a layer with some new setting.
        layer.new_setting = True
        stock_layer._forward = lambda x, weight, bias: torch.nn.functional.linear(x, weight.dequantize(), bias)
    assert torch.equal(sample(ours), sample(stock))
    assert len(stock_forwards) == (1 + STEPS if host_computes_otherwise else 0)


def test_a_file_that_is_no_diffusion_model_is_refused_by_name(models):
    with pytest.raises(CheckpointError, match=r"a-lora\.safetensors is not a diffusion model"):
        load_ours(models.write("a-lora", models.lora().items()))


@pytest.mark.parametrize("weights", ["as stored", "lossless"])
@pytest.mark.parametrize("weight_dtype", ["fp8_e4m3fn", "fp8_e4m3fn_fast", "fp8_e5m2"])
@pytest.mark.usefixtures("shared_cache")
def test_weight_dtype_is_load_diffusion_models(models, weight_dtype, weights):
    folder_paths.add_model_folder_path("diffusion_models", str(models.folder))
    name = models.flux().name
    with torch.inference_mode():
        (stock,) = nodes.UNETLoader().load_unet(name, weight_dtype)
        ours = LoadWithOffload.execute(name, weights, weight_dtype=weight_dtype)[0]
    assert torch.equal(sample(at_residency(ours, 0.5), steps=1), sample(stock, steps=1))
    assert report(ours).private_ram_bytes == 0


def test_weight_dtype_has_stocks_choices_and_refuses_gguf():
    assert list(WEIGHT_DTYPES) == nodes.UNETLoader.INPUT_TYPES()["required"]["weight_dtype"][0]
    with pytest.raises(ValueError, match=r"weight_dtype must be default for flux\.gguf"):
        options_for("fp8_e5m2", "flux.gguf")
