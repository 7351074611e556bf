import copy

import comfy.lora
import comfy.model_management
import comfy.sd
import comfy.weight_adapter
import pytest
import safetensors.torch
import torch
from comfy.cli_args import args
from comfy.quant_ops import QuantizedTensor
from comfy.weight_adapter import LoRAAdapter
from comfy_support import (
    ADAPTERS,
    DEVICE,
    DOWN,
    EVERY_SHARE,
    LAYER,
    UP,
    WIDTH,
    assert_matches_stock,
    at_residency,
    load_ours,
    load_stock,
    one_result,
    report,
    sample,
    served_weight,
    streaming_everything,
    tensors,
    with_budget,
    with_lora,
    with_priority,
)
from core_support import needs_gpu

from spillway.nodes.comfyui.patches import recipes
from spillway.nodes.comfyui.patches.fused_lora import dense, fused_sum
from spillway.nodes.comfyui.patches.low_rank import low_rank_terms
from spillway.offload_core.base.layout import raw_bytes
from testbed import checkpoints


def test_the_adapters_here_are_all_that_comfyui_has():
    assert {adapter.name for adapter in comfy.weight_adapter.adapters} <= ADAPTERS.keys()


@pytest.mark.parametrize("kind", [kind for kind in ADAPTERS if "oft" not in kind])
def test_every_adapter_kind(models, kind):
    lora = {**tensors(LAYER, ADAPTERS[kind]), f"{LAYER}.alpha": torch.tensor(2.0)}
    stock = load_stock(models.flux())
    base, expected = sample(stock), sample(with_lora(stock, lora, 0.8))
    result = one_result(with_lora(load_ours(models.flux()), lora, 0.8))
    assert not torch.equal(expected, base)
    assert_matches_stock(result, expected)


@pytest.mark.parametrize("kind", ["oft", "boft"])
def test_orthogonal_adapters_work_on_a_bf16_model_as_when_stock_merges_in_float32(models, monkeypatch, kind):
    monkeypatch.setattr(args, "bf16_unet", True)
    monkeypatch.setitem(comfy.model_management.LORA_COMPUTE_DTYPES, DEVICE, torch.float32)
    lora = {**tensors(LAYER, ADAPTERS[kind]), f"{LAYER}.alpha": torch.tensor(2.0)}
    stock = load_stock(models.flux(), disable_dynamic=True)
    base, expected = sample(stock), sample(with_lora(stock, lora, 0.8))
    assert not torch.equal(expected, base)
    assert torch.equal(one_result(with_lora(load_ours(models.flux()), lora, 0.8)), expected)


@pytest.mark.parametrize("has_worked_before", [False, True])
def test_out_of_memory_inside_an_adapter_is_retried_and_not_swallowed(models, monkeypatch, has_worked_before):
    monkeypatch.setattr("spillway.nodes.comfyui.patches.lora.fused_sum", lambda *_: None)  # Which calls no adapter.
    ours = with_lora(load_ours(models.flux()), models.lora())
    expected, products = sample(ours), []
    ours.offloaded.handle.free_vram()
    ours = ours if has_worked_before else with_lora(load_ours(models.flux()), models.lora())

    class FailsOnce(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.mm:
                products.append(None)
                if len(products) == 3:
                    raise torch.OutOfMemoryError
            return func(*args, **(kwargs or {}))

    with FailsOnce():
        assert torch.equal(sample(ours), expected)
    assert len(products) > 3


def test_a_host_whose_lora_skips_the_patchs_function_is_not_taken_to_be_out_of_memory(models, monkeypatch):
    """As a later version might, to add the product in place."""
    ours = at_residency(with_lora(load_ours(models.flux()), models.lora()), 0)
    expected, calculate = sample(with_lora(load_ours(models.flux()), models.lora())), LoRAAdapter.calculate_weight
    monkeypatch.setattr(LoRAAdapter, "calculate_weight", lambda *job: calculate(*job[:6], lambda x: x, *job[7:]))
    assert torch.equal(sample(ours), expected)


@pytest.mark.parametrize("stored_as", ["bf16", "int8_tensorwise"])
def test_a_model_is_saved_with_its_lora_as_stock_saves_it(models, tmp_path, stored_as):
    def saved(model):
        with torch.inference_mode():
            comfy.sd.save_checkpoint(str(tmp_path / "saved.safetensors"), model)
        state = safetensors.torch.load((tmp_path / "saved.safetensors").read_bytes())
        return {key: raw_bytes(value) for key, value in state.items()}

    stock, ours = (
        load_stock(models.flux(stored_as), disable_dynamic=stored_as != "bf16"),  # With it, stock cannot save int8.
        at_residency(with_lora(load_ours(models.flux(stored_as)), models.lora()), 0.5),
    )
    sample(ours, steps=1)
    key, result = f"model.{LAYER}.weight", saved(ours)
    unpatched = safetensors.torch.load_file(models.flux(stored_as))[key.removeprefix("model.diffusion_model.")]
    assert not torch.equal(raw_bytes(unpatched), result[key])
    torch.testing.assert_close(result, saved(with_lora(stock, models.lora())), rtol=0, atol=0)


def test_a_lora_on_a_layer_that_another_node_replaced(models):
    def replaced(model):
        model = with_lora(model, models.lora())
        layer = copy.deepcopy(model.get_model_object(LAYER))
        layer.weight.data = layer.weight.flip(0)
        model.add_object_patch(LAYER, layer)
        return model

    ours = load_ours(models.flux())
    base, expected = sample(ours), sample(replaced(load_stock(models.flux())))
    assert_matches_stock(one_result(replaced(ours)), expected)
    assert torch.equal(sample(ours), base)


def test_stacked_loras_on_slices_small_layers_and_either_side_of_our_nodes(models):
    first = models.lora()
    second = {
        **tensors("transformer.transformer_blocks.0.attn.to_k", {"lora_B.weight": UP, "lora_A.weight": DOWN}),
        **tensors("diffusion_model.single_blocks.0.norm.key_norm", {"diff": (128,)}),
    }
    stock = with_lora(with_lora(load_stock(models.flux()), first), second)
    assert any(patch[3] is not None for patches in stock.patches.values() for patch in patches)
    ours = with_lora(
        with_priority(at_residency(with_lora(load_ours(models.flux()), first), 0.5), priority="high"), second
    )
    assert_matches_stock(sample(ours), sample(stock))
    assert (report(ours).priority, report(ours).streamed_bytes_per_step > 0) == ("high", True)


@pytest.mark.parametrize("share", [0.5, 2])
def test_fault_4_base_lora_lora_base_where_the_lora_widens_the_input(models, share):
    widening = tensors("diffusion_model.img_in", {"lora_B.weight": UP, "lora_A.weight": (4, 128)})
    lora = {**models.lora(), **widening, "diffusion_model.img_in.reshape_weight": torch.tensor([WIDTH, 128])}
    base = load_ours(models.flux())
    patched = at_residency(with_lora(base, lora), share)
    base = at_residency(base, share)
    runs, widths = [], []
    for model in (base, patched, patched, base):
        runs.append(sample(model))
        widths.append(served_weight(model, "diffusion_model.img_in").shape[1])
    assert widths == [64, 128, 128, 64]
    assert torch.equal(runs[0], runs[3])
    assert torch.equal(runs[1], runs[2])
    assert torch.equal(runs[0], sample(load_stock(models.flux())))
    assert_matches_stock(runs[1], sample(with_lora(load_stock(models.flux()), lora)))


@pytest.mark.parametrize("quant_format", ["int8_tensorwise", "float8_e4m3fn"])
def test_fault_5_a_quantized_model_with_a_lora_has_one_result(models, quant_format):
    path, lora = models.flux(quant_format), models.lora()
    result = one_result(with_lora(load_ours(path), lora), EVERY_SHARE)
    assert torch.equal(result, sample(with_lora(load_stock(path), lora)))


@pytest.mark.parametrize("stored_as", ["fp8", "float8_e4m3fn"])
def test_fault_6_a_change_below_one_quantization_step_counts_and_survives_eviction(models, monkeypatch, stored_as):
    monkeypatch.setattr(args, "fp8_e4m3fn_unet", stored_as == "fp8")
    base, layer = load_ours(models.flux(stored_as)), "diffusion_model.single_blocks.0.linear1"
    lora = {key: value for key, value in models.lora().items() if key.startswith(layer)}
    patched = with_lora(base, lora, 0.1)
    change = 0.1 * lora[f"{layer}.lora_up.weight"].float() @ lora[f"{layer}.lora_down.weight"].float()

    def weight_after_sampling(model):
        result, weight = sample(model), served_weight(model, layer)
        return result, (weight.dequantize() if isinstance(weight, QuantizedTensor) else weight).float().cpu()

    (_, before), (result, after) = weight_after_sampling(base), weight_after_sampling(patched)
    assert change.abs().median() < before.abs().median() / 32  # Under half of a step of three mantissa bits.
    assert (((after - before) * change).sum() / change.square().sum()).item() == pytest.approx(1, abs=0.15)
    patched.offloaded.handle.free_vram()
    assert torch.equal(one_result(patched), result)


def test_changing_a_lora_reloads_only_what_it_patches(models):
    base = load_ours(models.flux())
    sample(base)
    sample(with_lora(base, tensors(LAYER, ADAPTERS["lora"])))
    assert report(base).loaded_bytes == base.model.get_submodule(LAYER).weight.nbytes
    assert report(base).ring_bytes == 0


def test_bypass_lora_which_replaces_a_layers_forward(models):
    def bypassed(model):
        return comfy.sd.load_bypass_lora_for_models(model, None, models.lora(), 1.0, 0)[0]

    ours = load_ours(models.flux())
    base = sample(ours)
    assert torch.equal(one_result(bypassed(ours)), sample(bypassed(load_stock(models.flux()))))
    assert torch.equal(sample(with_budget(ours)), base)


def test_weight_wrappers_never_touch_the_resident_weight(models):
    def wrapped(model, multiply):
        model = model.clone()
        model.add_weight_wrapper(f"{LAYER}.weight", lambda weight: multiply(weight, 3))
        return model

    stock, ours = wrapped(load_stock(models.flux()), torch.mul), load_ours(models.flux())
    stock.model.get_submodule(LAYER).weight_function = []  # Stock would extend the list that all ops share.
    base, expected = sample(ours), sample(stock)
    assert not torch.equal(expected, base)
    assert torch.equal(one_result(wrapped(ours, torch.Tensor.mul_)), expected)
    assert torch.equal(sample(ours), base)


@pytest.mark.parametrize(
    ("stored_as", "weight_dtype"), [("fp8", None), ("bf16", torch.float8_e4m3fn), ("float8_e5m2", None)]
)
def test_fault_d4_a_patched_weight_that_its_layer_widens_is_not_rounded(models, monkeypatch, stored_as, weight_dtype):
    monkeypatch.setattr(args, "fp8_e4m3fn_unet", stored_as == "fp8")
    monkeypatch.setattr(recipes, "streams_nothing_on", lambda device: False)  # So that the CPU patches as a GPU does.
    path, options = models.flux(stored_as), {"dtype": weight_dtype}
    stock = with_lora(load_stock(path, model_options=options), models.lora())
    ours = with_budget(with_lora(load_stock(path, model_options=options), models.lora()))
    assert torch.equal(one_result(ours), sample(streaming_everything(stock)))
    assert report(ours).weight_bytes < 0.7 * models.flux().stat().st_size


def test_a_patch_is_computed_in_the_type_of_its_layers_input(models, monkeypatch):
    def in_float32(model):
        model = with_lora(model, models.lora())
        layer = model.get_model_object(LAYER)
        model.set_model_compute_dtype(torch.bfloat16)
        layer.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
        layer.register_forward_hook(lambda _, __, output: output.bfloat16())
        return model

    monkeypatch.setattr(args, "bf16_unet", True)
    monkeypatch.setattr(recipes, "streams_nothing_on", lambda device: False)
    ours, expected = (
        in_float32(load_ours(models.flux())),
        sample(streaming_everything(in_float32(load_stock(models.flux())))),
    )
    assert torch.equal(sample(ours), expected)
    assert torch.equal(one_result(ours), expected)


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("source", ["same", "scaled", torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("rank", [1, 7, 16, 64, 100, 128])
def test_the_fused_sum_is_stocks_or_is_not_used(dtype, source, rank):
    def patch(name, rows, offset):
        up, down = (checkpoints.random_tensor(name, shape, 0.1).to(dtype) for shape in ((rows, rank), (rank, 3136)))
        return 0.8, LoRAAdapter(set(), (up, down, 3.0, None, None, None)), 1.0, offset, None

    values = checkpoints.random_tensor("weight", (1552, 3136), 0.05).to(dtype)
    if source == "scaled":
        weight = QuantizedTensor.from_float(values, "TensorCoreFP8E4M3Layout", scale="recalculate")
    else:
        weight = values if source == "same" else values.to(source)
    for patches in ([patch("a", 1552, None)], [patch("b", 512, (0, 256, 512)), patch("c", 1552, None)]):
        expected = comfy.lora.calculate_weight(patches, dense(weight, dtype).clone(), "", intermediate_dtype=dtype)
        operands = [tensor for each in patches for tensor in each[1].weights[:2]]
        result = fused_sum(weight.clone(), low_rank_terms(patches, weight.shape), operands, dtype)
        assert (
            torch.equal(result, expected) if rank in (16, 64, 128) else result is None or torch.equal(result, expected)
        )
