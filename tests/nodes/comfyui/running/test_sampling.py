"""Our model among ComfyUI's other parts: patches, ControlNet, cancel and its memory manager."""

import functools
import logging
import weakref

import comfy.controlnet
import comfy.hooks
import comfy.ldm.flux.controlnet
import comfy.model_management
import comfy.utils
import comfy_support
import node_helpers
import nodes
import pytest
import torch
from comfy.conds import CONDConstant, CONDCrossAttn, CONDList
from comfy_extras.nodes_model_advanced import ModelSamplingFlux
from comfy_support import (
    DEVICE,
    FLUX,
    at_residency,
    in_block,
    load_ours,
    load_stock,
    report,
    with_budget,
    with_lora,
    with_priority,
)
from core_support import needs_gpu

from spillway.nodes.comfyui.running import conds
from spillway.nodes.comfyui.running.model import offloaded_models
from spillway.offload_core import BudgetTooSmallError
from spillway.offload_core.base.sizes import MIB, format_size
from testbed import checkpoints

META = torch.device("meta")
sample = functools.partial(comfy_support.sample, steps=3)  # The third is the first on a tuned plan.


@pytest.fixture(scope="module")
def expected(models):
    return sample(load_stock(models.flux()))


def test_model_patches_with_cfg(models):
    def patched(model):
        model = ModelSamplingFlux().patch(model, 2.0, 0.5, 64, 64)[0]
        model.set_model_patch_replace(lambda inputs, _: inputs, "dit", "single_block", 1)
        model.set_model_attn1_output_patch(lambda attention, _: attention * 0.5)
        return model

    ours, options = at_residency(load_ours(models.flux()), 0.4), {"cfg": 3.0, "sampler": "dpmpp_2m"}
    base, result = sample(ours, **options), sample(patched(ours), **options)
    assert torch.equal(result, sample(patched(load_stock(models.flux())), **options))
    assert not torch.equal(result, base)
    assert torch.equal(sample(ours, **options), base)


@needs_gpu
@pytest.mark.parametrize(("most_bytes", "device_type"), [(MIB, "cuda"), (0, "cpu")])
def test_conds_are_sent_once_unless_they_are_too_large(models, expected, monkeypatch, most_bytes, device_type):
    def note_device(apply_model, call):
        devices.add(call["c"]["c_crossattn"].device.type)
        return apply_model(call["input"], call["timestep"], **call["c"])

    monkeypatch.setattr(conds, "_MOST_BYTES", most_bytes)
    ours, devices = at_residency(load_ours(models.flux()), 0.4), set()
    ours.set_model_unet_function_wrapper(note_device)
    assert torch.equal(sample(ours), expected)
    assert devices == {device_type}


def test_moving_conds_spares_constants_and_the_originals():
    text = torch.ones(1, 4, 8)
    kinds = {"text": CONDCrossAttn(text), "references": CONDList([text, text]), "constant": CONDConstant(text)}
    (moved,) = conds.conds_on_device({"positive": [{"model_conds": kinds, "strength": 2}]}, META)["positive"]
    after = moved["model_conds"]
    assert (moved["strength"], type(after["text"]), after["text"].cond.device) == (2, CONDCrossAttn, META)
    assert all(each is after["text"].cond for each in after["references"].cond)
    assert after["constant"].cond is kinds["text"].cond is text


def test_controlnet(models, expected):
    config = checkpoints.flux_config(**{**FLUX, "single": 0})
    shapes = checkpoints.shapes_of(comfy.ldm.flux.controlnet.ControlNetFlux, **config)
    shapes = {name.replace("_norm.weight", "_norm.scale"): shape for name, shape in shapes.items()}  # As XLabs' are.
    path = models.write("controlnet", checkpoints.random_weights(shapes, torch.bfloat16))
    with torch.inference_mode():
        control = comfy.controlnet.load_controlnet(str(path))
    hint = torch.rand(1, 64, 64, 3, generator=torch.Generator().manual_seed(0))

    def controlled(conditioning):
        conditioning = node_helpers.conditioning_set_values(conditioning, {"guidance": 3.5})
        return nodes.ControlNetApply().apply_controlnet(conditioning, control, hint, 1.0)[0]

    result = sample(at_residency(load_ours(models.flux()), 0.4), condition=controlled)
    assert torch.equal(result, sample(load_stock(models.flux()), condition=controlled))
    assert not torch.equal(result, expected)


@pytest.mark.parametrize("at_step", [1, 3])
@pytest.mark.parametrize("error", [ZeroDivisionError, comfy.model_management.InterruptProcessingException])
def test_fault_7_an_error_or_cancel_in_a_block(models, expected, error, at_step):
    ours, steps = at_residency(load_ours(models.flux()), 0.5), []

    def stop():
        steps.append(None)
        if len(steps) == at_step:
            1 / 0 if error is ZeroDivisionError else comfy.model_management.interrupt_current_processing()

    with pytest.raises(error):
        sample(in_block(ours, stop))
    assert report(ours).pinned_bytes == 0
    assert torch.equal(sample(ours), expected)


def test_fault_10_the_budget_is_lowered_and_then_the_latent_grows(models, expected):
    ours = load_ours(models.flux())
    assert torch.equal(sample(ours), expected)
    minimum, whole = report(ours).minimum_bytes, report(ours).weight_bytes
    assert report(ours).resident_bytes == whole
    lowered = with_budget(ours, vram=format_size(minimum + whole // 4))
    assert torch.equal(sample(lowered), expected)
    assert report(ours).peak_vram_bytes <= report(ours).budget_bytes < whole
    with pytest.raises(BudgetTooSmallError, match=format_size(minimum, round_up=True)):
        sample(with_budget(ours, vram="100 KB"))
    assert torch.equal(sample(lowered, side=16), sample(load_stock(models.flux()), side=16))
    assert report(ours).peak_vram_bytes <= report(ours).budget_bytes < whole


def test_out_of_memory_sheds_weights_and_runs_the_step_again(models, expected):
    ours, steps = load_ours(models.flux()), []

    def needs_room_in_the_second_step():
        steps.append(None)
        if len(steps) > 1 and report(ours).held_bytes > report(ours).weight_bytes // 2:
            raise torch.OutOfMemoryError

    assert torch.equal(sample(in_block(ours, needs_room_in_the_second_step)), expected)
    assert len(steps) > 3
    sample(ours)
    assert report(ours).resident_bytes == report(ours).weight_bytes


def test_out_of_memory_before_the_model_is_reached_ends_too(models):
    def never_fits(*_):
        raise torch.OutOfMemoryError

    ours = load_ours(models.flux())
    ours.set_model_unet_function_wrapper(never_fits)
    with pytest.raises(torch.OutOfMemoryError, match="smallest budget"):
        sample(ours)


@pytest.mark.parametrize("reloads", [True, False])
def test_a_patch_may_call_the_memory_manager_inside_the_forward(models, expected, reloads):
    def make_room_as_for_a_vae():
        loaded = comfy.model_management.loaded_models(only_currently_used=True)
        comfy.model_management.unload_all_models()
        if reloads:
            comfy.model_management.load_models_gpu(loaded)

    ours = in_block(at_residency(load_ours(models.flux()), 0.5), make_room_as_for_a_vae)
    assert torch.equal(sample(ours), expected)
    assert (ours.loaded_size() > 0) == reloads
    comfy.model_management.unload_all_models()
    assert ours.loaded_size() == 0


def test_a_patch_that_replaces_the_networks_forward_still_streams_ahead(models, expected):
    ours = at_residency(load_ours(models.flux()), 0.5)
    network = ours.model.diffusion_model
    ours.add_object_patch("diffusion_model.forward", type(network).forward.__get__(network))
    assert torch.equal(sample(ours), expected)
    assert (report(ours).steps, bool(ours.offloaded.handle._engine.streamers.scheduled._ahead)) == (3, True)


def test_a_stock_model_may_run_under_our_models_options(models, expected):
    stock = load_stock(models.flux())
    for kind in ("calc_cond_batch", "apply_model"):
        stock.wrappers[kind] = load_ours(models.flux()).wrappers[kind]
    assert torch.equal(sample(stock), expected)


def test_out_of_memory_at_the_smallest_budget_says_so(models, expected):
    def never_fits():
        raise torch.OutOfMemoryError

    ours = load_ours(models.flux())
    with pytest.raises(torch.OutOfMemoryError, match="smallest budget"):
        sample(in_block(ours, never_fits))
    assert torch.equal(sample(ours), expected)


@needs_gpu
@pytest.mark.alone
def test_a_real_out_of_memory_on_the_gpu(models, expected):
    ours, attempts = load_ours(models.flux()), []
    sample(ours)
    torch.cuda.empty_cache()
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - 2048 * MIB, dtype=torch.uint8, device=DEVICE)

    def needs_some_of_the_weights_memory():
        if not attempts:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            attempts.append(torch.cuda.mem_get_info()[0] + 40 * MIB)
        attempts.append(None)
        if len(attempts) < 4:
            torch.empty(attempts[0], dtype=torch.uint8, device=DEVICE)

    try:
        assert torch.equal(sample(in_block(ours, needs_some_of_the_weights_memory)), expected)
    finally:
        del ballast
        torch.cuda.empty_cache()
    assert len(attempts) == 5


def test_comfyui_is_told_the_budget_and_not_the_files_size(models):
    ours = at_residency(load_ours(models.flux()), 0.25)
    comfy.model_management.unload_all_models()
    told = ours.model_size()
    sample(ours)
    assert told == report(ours).budget_bytes < report(ours).weight_bytes


@pytest.mark.parametrize(
    ("after_use", "vram_kept", "ram_kept"), [("keep", 1, 1), ("free vram", 0, 1), ("free vram and ram", 0, 0)]
)
def test_after_use(models, expected, after_use, vram_kept, ram_kept):
    ours = with_priority(at_residency(load_ours(models.flux()), 0.5), after_use=after_use)
    for _ in range(2):
        assert torch.equal(sample(ours), expected)
        assert (report(ours).held_bytes > 0, report(ours).locked_ram_bytes > 0) == (vram_kept, ram_kept)


def test_a_second_run_loads_nothing_and_settings_stay_with_their_clone(models):
    ours = load_ours(models.flux())
    with_priority(with_budget(ours, vram="100 KB"), priority="low")
    sample(ours)
    sample(ours.clone())
    assert (report(ours).loaded_bytes, report(ours).priority) == (0, "normal")


def test_loading_moves_the_progress_bar_and_the_run_logs_one_line(models, monkeypatch, caplog):
    updates = []
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", lambda done, total, *_, **__: updates.append((done, total)))
    ours = at_residency(load_ours(models.flux()), 0.5)
    with caplog.at_level(logging.INFO):
        sample(ours)
    loading = [(done, total) for done, total in updates if total > MIB]
    assert loading[0][0] < loading[-1][0] == loading[-1][1]
    assert sum("bf16.safetensors" in message for message in caplog.messages) == 1


def test_a_dropped_model_is_freed_at_once(models):
    ours = with_lora(load_ours(models.flux()), models.lora())
    sample(ours)
    arbiter, model = ours.offloaded.controls.arbiter, weakref.ref(ours.model)
    del ours
    assert (model(), arbiter.held_bytes(), offloaded_models()) == (None, 0, [])
