"""What other packs do to a model has the effect that it has without our nodes, in either order, whatever ran before.

Each change here restates what a real pack does.
"""

import copy
import gc
import types
import weakref
from unittest import mock

import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.sd
import comfy.utils
import pytest
import torch
from comfy_extras.nodes_model_advanced import ModelSamplingFlux
from comfy_support import (
    DEVICE,
    LAYER,
    assert_matches_stock,
    at_residency,
    encode,
    load_our_clip,
    load_ours,
    load_stock,
    load_stock_clip,
    load_stock_vae,
    report,
    sample,
    with_budget,
    with_lora,
)

from testbed import checkpoints
from testbed.step_cache import with_step_cache

VAE_SHARE = 0.3 if DEVICE.type == "cuda" else 0  # The CPU's decoder is a small part of its VAE.
LAST_BIAS = "diffusion_model.final_layer.linear.bias"


def hook_in_a_wrapper(model):
    block = model.get_model_object("diffusion_model.double_blocks.1.img_mlp")

    def wrapper(apply_model, call):
        with block.register_forward_hook(lambda _, __, output: output * 3):
            return apply_model(call["input"], call["timestep"], **call["c"])

    model.set_model_unet_function_wrapper(wrapper)


def parameter_as_object_patch(model):
    model.add_object_patch(LAST_BIAS, torch.nn.Parameter(model.get_model_object(LAST_BIAS) + 1, requires_grad=False))


def weight_as_object_patch(model):
    weight = model.get_model_object(f"{LAYER}.weight")
    model.add_object_patch(f"{LAYER}.weight", torch.nn.Parameter(weight * 3, requires_grad=False))


def weightless_module_as_object_patch(model):
    """As a LoRA's attention settings are put on, in ComfyUI 0.45."""
    model.add_object_patch("diffusion_model.double_blocks.1.img_mlp.1", torch.nn.Tanh())


def bound_forward_of_a_block(model):
    def in_halves(self, x):
        return torch.cat([type(self).forward(self, half) for half in x.chunk(2, dim=1)], dim=1) * 2

    path = "diffusion_model.double_blocks.0.img_mlp"
    model.add_object_patch(f"{path}.forward", types.MethodType(in_halves, model.get_model_object(path)))


def wrapped_forward_of_a_layer(model):
    forward = model.get_model_object(f"{LAYER}.forward")
    model.add_object_patch(f"{LAYER}.forward", lambda x: forward(x) * 3)


def weight_swapped_for_each_call(model):
    layer = model.get_model_object("diffusion_model.final_layer.linear")

    def wrapper(apply_model, call):
        before = layer.bias.data
        layer.bias.data = before + 1
        try:
            return apply_model(call["input"], call["timestep"], **call["c"])
        finally:
            layer.bias.data = before

    model.set_model_unet_function_wrapper(wrapper)


def blocks_swapped_for_each_call(model):
    network = model.get_model_object("diffusion_model")
    fewer = torch.nn.ModuleList(network.single_blocks[::-2])

    def wrapper(apply_model, call):
        with mock.patch.object(network, "single_blocks", fewer):  # It deletes the child, and then registers it anew.
            return apply_model(call["input"], call["timestep"], **call["c"])

    model.set_model_unet_function_wrapper(wrapper)


def weights_in_place(model):
    for path in (f"{LAYER}.weight", LAST_BIAS):
        parameter = model.get_model_object(path)
        if parameter.device.type == "cpu" and hasattr(parameter.untyped_storage(), "_comfy_tensor_file_slice"):
            parameter.data = parameter.data.clone()  # With dynamic VRAM, stock's own is on a read-only map.
        parameter.data.mul_(3)


def attribute_in_place(model):
    model.model.model_sampling.set_parameters(shift=3.0)


def hook_and_new_layer_in_place(model):
    network = model.model.diffusion_model
    width = network.hidden_size
    network.extra = comfy.ops.manual_cast.Linear(width, width, bias=False)
    network.extra.weight = torch.nn.Parameter(checkpoints.random_tensor("extra", (width, width), 0.1).cpu(), False)
    extra = network.extra
    network.img_in.register_forward_hook(lambda _, __, output: output + extra(output))


def step_cache(model):
    model.model_options.update(with_step_cache(model).model_options)


ON_A_CLONE = {
    "a1_step_cache": step_cache,
    "a1_hook_in_a_wrapper": hook_in_a_wrapper,
    "a1_weight_swapped_for_each_call": weight_swapped_for_each_call,
    "a1_blocks_swapped_for_each_call": blocks_swapped_for_each_call,
    "a2_bias": parameter_as_object_patch,
    "a2_weight": weight_as_object_patch,
    "a2_module": weightless_module_as_object_patch,
    "a4_block": bound_forward_of_a_block,
    "a4_layer": wrapped_forward_of_a_layer,
}
IN_PLACE = {"a3_weights": weights_in_place, "a3_attribute": attribute_in_place, "a3_layer": hook_and_new_layer_in_place}


def changed(model, change):
    model = model.clone()
    with torch.inference_mode():
        change(model)
    return model


def run(model):
    return sample(model, steps=4 if DEVICE.type == "cuda" else 3, side=4)


@pytest.fixture(scope="module")
def budget(models):
    ours = at_residency(with_lora(load_ours(models.flux()), models.lora()), 0.4)
    return lambda model, size=ours.settings.budget.vram.nbytes: with_budget(model, vram=size)


@pytest.fixture(scope="module")
def plain(models):
    return run(load_stock(models.flux()))


@pytest.mark.parametrize("name", ON_A_CLONE)
def test_fault_a_change_to_a_clone_acts_there_alone(models, budget, plain, name):
    change, stock = ON_A_CLONE[name], load_stock(models.flux())
    expected = run(changed(stock, change))
    assert not torch.equal(expected, plain)
    assert torch.equal(run(before := budget(changed(stock, change))), expected)
    assert report(before).streamed_bytes_per_step > 0
    sample(budget(with_lora(stock, models.lora())), steps=1, side=4)
    assert torch.equal(run(changed(budget(stock), change)), expected)
    assert torch.equal(run(budget(stock)), plain)
    assert torch.equal(run(made_while_ours := changed(stock, change)), expected)
    assert torch.equal(run(budget(made_while_ours)), expected)
    assert torch.equal(run(stock), plain)


@pytest.mark.parametrize("name", IN_PLACE)
def test_fault_a_change_in_place_acts_on_every_branch(models, budget, plain, name):
    change = IN_PLACE[name]
    expected = run(changed(load_stock(models.flux()), change))
    assert not torch.equal(expected, plain)
    assert torch.equal(run(budget(changed(load_stock(models.flux()), change))), expected)
    for model in (load_stock(models.flux()), load_ours(models.flux())):
        sample(budget(with_lora(model, models.lora())), steps=1, side=4)
        assert torch.equal(run(ours := changed(budget(model), change)), expected)
        assert report(ours).private_ram_bytes < report(ours).weight_bytes / 8
        assert torch.equal(run(model), expected)


def test_a_node_moves_one_layer_to_the_device_and_calls_it_between_runs(models, budget, plain):
    def embedded(model):
        layer = model.clone().get_model_object("diffusion_model.txt_in")
        with torch.inference_mode():
            return layer.to(DEVICE)(checkpoints.random_tensor("text", (1, 8, 256)).to(model.model.get_dtype()))

    expected = embedded(load_stock(models.flux()))
    for ours in (budget(load_stock(models.flux())), budget(load_ours(models.flux()))):
        for _ in ("before its first run", "after it"):
            assert torch.equal(embedded(ours), expected)
            assert torch.equal(run(ours), plain)
        assert report(ours).streamed_bytes_per_step > 0


@pytest.mark.parametrize("operations", [None, comfy.ops.manual_cast])
def test_fault_a5_a_pack_loads_the_model_itself(models, budget, plain, operations):
    class Patcher(comfy.model_patcher.ModelPatcher):
        def pre_run(self):
            runs.append(self.note)
            super().pre_run()

    with torch.inference_mode():
        state, options = comfy.utils.load_torch_file(str(models.flux())), {"custom_operations": operations}
        stock, runs = comfy.sd.load_diffusion_model_state_dict(state, options), []
    assert torch.equal(run(ours := budget(stock)), plain)
    assert report(ours).streamed_bytes_per_step > 0
    if not stock.is_dynamic():
        stock.__class__, stock.note = Patcher, "its own"
        assert (torch.equal(run(budget(stock)), plain), runs) == (True, ["its own"])


def tiling(vae):
    vae = copy.deepcopy(vae)
    for layer in vae.first_stage_model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.padding_mode = "circular"
    return vae


def test_fault_a6_a_vae_is_copied_to_give_it_circular_padding(models):
    latent = checkpoints.random_tensor("latent", (1, 16, 2, 2)).cpu()
    with torch.inference_mode():
        stock, reference = load_stock_vae(models.vae), load_stock_vae(models.vae)
        for layer in reference.first_stage_model.modules():
            layer.padding_mode = "circular"
        ours = at_residency(with_budget(stock), VAE_SHARE)
        expected, untiled = reference.decode(latent), ours.decode(latent)
        assert not torch.equal(expected, untiled)
        assert torch.equal((copied := tiling(ours)).decode(latent), expected)
        assert report(copied).streamed_bytes_per_step > 0
        assert torch.equal(ours.decode(latent), untiled)


def test_a_pack_replaces_a_method_that_a_convolution_hands_its_weight_to(models):
    def wrapping_round(self, x, weight, bias):
        x = torch.nn.functional.pad(x, self._reversed_padding_repeated_twice, mode="circular")
        return torch.nn.functional.conv2d(x, weight, bias, self.stride)

    latent = checkpoints.random_tensor("latent", (1, 16, 2, 2)).cpu()
    with torch.inference_mode():
        stock = load_stock_vae(models.vae)
        ours = at_residency(with_budget(stock), VAE_SHARE)
        untiled = ours.decode(latent)
        for layer in ours.first_stage_model.modules():
            if isinstance(layer, torch.nn.Conv2d):
                layer._conv_forward = types.MethodType(wrapping_round, layer)
        assert not torch.equal(tiled := ours.decode(latent), untiled)
        assert report(ours).streamed_bytes_per_step > 0
        assert torch.equal(stock.decode(latent), tiled)


def test_a_copy_of_the_network_has_no_lora_and_nothing_of_ours(models):
    ours = load_ours(models.flux())
    sample(with_lora(ours, models.lora()), steps=1)
    copied, expected = copy.deepcopy(ours.model.diffusion_model), load_stock(models.flux()).model.diffusion_model
    assert not any(vars(each).keys() & {"forward", "__getstate__"} for each in copied.modules())
    for (name, parameter), other in zip(copied.named_parameters(), expected.parameters(), strict=True):
        assert (type(parameter), torch.equal(parameter, other)) == (torch.nn.Parameter, True), name


@pytest.mark.parametrize("stored_as", ["bf16", "float8_e4m3fn"])
def test_a_pack_moves_the_module_by_itself(models, stored_as):
    ours = load_ours(models.flux(stored_as))
    expected = sample(ours, steps=1)
    for device in (DEVICE, "cpu"):
        with torch.inference_mode():
            ours.model.to(device)
        assert ours.model.diffusion_model.img_in.weight.device == torch.device(device)
        assert torch.equal(sample(ours, steps=1), expected)
    assert stored_as != "bf16" or report(ours).private_ram_bytes < report(ours).weight_bytes


def test_a_pack_patches_a_stock_clone_by_hand_while_the_engine_has_the_module(models, budget):
    def by_hand(model):
        x, text = (checkpoints.random_tensor("in", shape).bfloat16() for shape in ((1, 16, 4, 4), (1, 8, 256)))
        with torch.inference_mode():
            model.patch_model(DEVICE)
            ones = torch.ones(1, device=DEVICE)
            result = model.model.apply_model(x, ones / 2, c_crossattn=text, guidance=ones)
            model.unpatch_model(model.offload_device)
        return result

    stock = load_stock(models.flux(), disable_dynamic=True)
    expected = by_hand(with_lora(stock, models.lora(seed=1)))
    ours = run(budget(with_lora(stock, models.lora())))
    assert torch.equal(by_hand(with_lora(stock, models.lora(seed=1))), expected)
    assert torch.equal(run(budget(with_lora(stock, models.lora()))), ours)


def test_a_text_encoder_is_changed_in_place(models):
    def changed_clip(clip):
        with torch.inference_mode():
            for parameter in clip.cond_stage_model.parameters():
                parameter.data = parameter.data * 1.5
        return clip

    expected, ours = encode(changed_clip(load_stock_clip(models.clip()))), load_our_clip(models.clip())
    assert not torch.equal(encode(ours), expected)
    assert torch.equal(encode(changed_clip(ours)), expected)


def test_an_object_patch_of_the_sampling_reloads_no_lora(models):
    ours = ModelSamplingFlux().patch(with_lora(load_ours(models.flux()), models.lora()), 2.0, 0.5, 64, 64)[0]
    first = run(ours)
    assert (torch.equal(run(ours), first), report(ours).loaded_bytes) == (True, 0)


def test_a_lora_goes_by_where_an_object_patch_has_put_a_block(models, budget):
    def reordered(model):
        model = with_lora(model, models.lora())
        blocks = model.get_model_object("diffusion_model.single_blocks")
        model.add_object_patch("diffusion_model.single_blocks", torch.nn.ModuleList([*blocks][:0:-1]))
        return model

    ours = load_ours(models.flux())
    plain = run(ours)
    assert_matches_stock(run(budget(reordered(ours))), run(reordered(load_stock(models.flux()))))
    assert torch.equal(run(ours), plain)


def test_a_block_is_wrapped_in_another_module_after_a_run(models, budget):
    def wrapped(model):
        path = "diffusion_model.double_blocks.1.img_mlp"
        model.add_object_patch(path, torch.nn.Sequential(model.get_model_object(path), torch.nn.Tanh()))

    ours = budget(load_stock(models.flux()))
    assert not torch.equal(run(ours), result := run(changed(ours, wrapped)))
    assert torch.equal(result, run(changed(load_stock(models.flux()), wrapped)))


def test_a_stock_clone_that_a_pack_has_left_patched_does_not_reach_ours(models, budget, plain):
    stock = load_stock(models.flux(), disable_dynamic=True)
    run(ours := budget(stock))
    with torch.inference_mode():
        with_lora(stock, models.lora()).patch_model(DEVICE)
    assert torch.equal(run(ours), plain)


def test_a_model_that_a_pack_has_tied_to_its_patcher_is_collected(models, budget):
    stock = load_stock(models.flux())
    stock.model.diffusion_model.its_patcher = lambda stock=stock: stock
    run(budget(stock))
    model = weakref.ref(stock.model)
    comfy.model_management.unload_all_models()
    del stock
    gc.collect()
    assert model() is None
