"""ControlNets, model patches and upscalers under a budget, against stock."""

import comfy.controlnet
import comfy.ldm.flux.controlnet
import comfy.model_management
import comfy.model_patcher
import comfy.ops
import node_helpers
import nodes
import pytest
import torch
from comfy.model_management import load_models_gpu
from comfy_execution.progress import get_progress_state
from comfy_extras.nodes_upscale_model import ImageUpscaleWithModel
from comfy_support import (
    DEVICE,
    FLUX,
    WIDTH,
    at_residency,
    load_ours,
    load_stock,
    load_stock_upscaler,
    load_stock_vae,
    patcher_of,
    report,
    sample,
    with_budget,
    with_priority,
)

from spillway.nodes.comfyui.running.companions import Claim, share_of
from spillway.offload_core.base.priority import Priority
from testbed import checkpoints

BLOCKS = FLUX["single"]  # Its double blocks are no more.
PICTURE = torch.rand(1, 64, 64, 3, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def control_file(models):
    config = checkpoints.flux_config(**{**FLUX, "single": 0})
    shapes = checkpoints.shapes_of(comfy.ldm.flux.controlnet.ControlNetFlux, **config)
    shapes = {name.replace("_norm.weight", "_norm.scale"): shape for name, shape in shapes.items()}  # As XLabs' are.
    return models.write("controlnet", checkpoints.random_weights(shapes, torch.bfloat16))


@pytest.fixture
def control(control_file):
    with torch.inference_mode():
        return comfy.controlnet.load_controlnet(str(control_file))


@pytest.fixture(scope="module")
def expected(models, control_file):
    with torch.inference_mode():
        return controlled(load_stock(models.flux()), comfy.controlnet.load_controlnet(str(control_file)))


def controlled(model, *controls, **settings):
    def condition(conditioning):
        conditioning = node_helpers.conditioning_set_values(conditioning, {"guidance": 3.5})
        for control in controls:
            conditioning = nodes.ControlNetApply().apply_controlnet(conditioning, control, PICTURE, 1.0)[0]
        return conditioning

    return sample(model, condition=condition, **settings)


@pytest.mark.parametrize("load", [load_ours, load_stock])
def test_a_controlnet_streams_under_its_budget_and_its_stock_twin_is_unchanged(models, control, expected, load):
    model, ours = load(models.flux()), at_residency(with_budget(control), 0.3)
    assert torch.equal(controlled(model, ours), expected)
    assert 0 < report(ours).peak_vram_bytes <= report(ours).budget_bytes
    assert report(ours).streamed_bytes_per_step > 0
    listed = [entry.model.model for entry in comfy.model_management.current_loaded_models]
    assert len(listed) == len(set(listed)) == 2
    assert torch.equal(controlled(model, control), expected)


@pytest.mark.parametrize("priority", ["normal", "high"])
def test_a_controlnet_and_its_model_share_a_small_card_without_reloading(
    models, control, expected, monkeypatch, priority
):
    model, ours = load_ours(models.flux()), with_priority(control, priority=priority)
    sizes = [report(each).weight_bytes for each in (model, ours)]
    monkeypatch.setenv("SPILLWAY_VRAM_LIMIT", f"{sum(sizes) * 3 // 4 // 1024} KB")
    assert torch.equal(controlled(model, ours), expected)
    controlled(model, ours, steps=4)
    assert report(model).held_bytes + report(ours).held_bytes <= sum(sizes) * 3 // 4
    assert report(model).loaded_bytes + report(ours).loaded_bytes < sum(sizes) // 4
    assert report(model).streamed_bytes_per_step > 0
    assert (report(ours).streamed_bytes_per_step == 0) == (priority == "high")


def test_a_controlnet_gives_way_when_its_model_can_give_no_more(models, control, expected):
    def needs_room(*_):
        if report(ours).held_bytes > report(ours).weight_bytes // 2:
            raise torch.OutOfMemoryError

    model, ours = load_ours(models.flux()), with_priority(control, after_use="free vram")
    model.model.diffusion_model.final_layer.register_forward_hook(needs_room)
    assert torch.equal(controlled(model, ours), expected)
    assert report(ours).held_bytes == 0


@pytest.mark.thorough
def test_a_stock_and_a_budgeted_branch_of_one_controlnet_in_one_sampler(models, control):
    model = load_ours(models.flux())
    twice = controlled(model, control, control, steps=1)
    for pair in ((control, with_budget(control)), (with_budget(control), control)):
        assert torch.equal(controlled(model, *pair, steps=1), twice)


class BlockPatch:
    """As ComfyUI's own patches do, it calls its model's layers from inside the diffusion model's blocks."""

    def __init__(self, patcher):
        self.patcher = patcher

    def __call__(self, attention, options):
        for layer in self.patcher.model[options["block_index"]]:
            attention = attention + layer(attention)
        return attention

    def models(self):
        return [self.patcher]


def test_a_model_patch_steps_along_with_its_model(models):
    def patched(model, patcher):
        model = model.clone()
        model.set_model_attn1_output_patch(BlockPatch(patcher))
        return sample(model)

    def layers():
        return torch.nn.ModuleList(comfy.ops.manual_cast.Linear(WIDTH, WIDTH, bias=False) for _ in range(8))

    module = torch.nn.ModuleList(layers() for _ in range(BLOCKS))
    shapes = {f"{block}.{layer}.weight": (WIDTH, WIDTH) for block in range(BLOCKS) for layer in range(8)}
    state = {key: each.cpu() for key, each in checkpoints.random_weights(shapes, torch.bfloat16)}
    module.load_state_dict(state, assign=True)
    stock = comfy.model_patcher.ModelPatcher(module, DEVICE, torch.device("cpu"))
    expected, ours = patched(load_stock(models.flux()), stock), at_residency(with_budget(stock), 0.2)
    assert torch.equal(patched(load_ours(models.flux()), ours), expected)
    assert report(ours).steps > 1 and report(ours).streamed_bytes_per_step > 0
    assert torch.equal(patched(load_stock(models.flux()), ours), expected)


def upscaled(upscaler):
    with torch.inference_mode():
        return ImageUpscaleWithModel.execute(upscaler, PICTURE[:, :16, :16])[0]


def test_an_upscaler_is_retried_with_its_input_and_frees_when_its_node_ends(models):
    def needs_room(_, inputs, result):
        if next(fails, False):
            inputs[0].zero_()
            raise torch.OutOfMemoryError

    stock = load_stock_upscaler(models.upscaler)
    expected, ours, fails = upscaled(stock), with_priority(stock, after_use="free vram"), iter([True])
    stock.model.model[0].register_forward_hook(needs_room)
    with torch.inference_mode():
        comfy.model_management.load_models_gpu([ours.patcher])
        assert torch.equal(
            ours(PICTURE[:, :16, :16].movedim(-1, 1).to(DEVICE, copy=True)).movedim(1, -1).cpu(), expected
        )
    assert report(ours).held_bytes > 0
    get_progress_state().finish_progress("upscale")
    assert report(ours).held_bytes == 0
    assert torch.equal(upscaled(at_residency(ours, 0)), expected)
    assert report(ours).streamed_bytes_per_step > 0


@pytest.mark.thorough
@pytest.mark.parametrize("by", ["load_models_gpu", "prepare_decode"])
def test_a_vae_that_a_node_loads_by_itself_keeps_to_its_offer_and_frees_when_the_node_ends(models, by):
    def decoded(vae):
        with torch.inference_mode():
            vae.prepare_decode(latent.shape) if by == "prepare_decode" else load_models_gpu([vae.patcher])
            return vae.first_stage_model.decoder(latent.to(DEVICE, vae.vae_dtype))

    stock, latent = load_stock_vae(models.vae), checkpoints.random_tensor("latent", (1, 16, 2, 2))
    if by == "prepare_decode" and not hasattr(stock, by):
        pytest.skip("needs ComfyUI 0.33 or later")
    expected, ours = decoded(stock), with_priority(stock, after_use="free vram")
    assert torch.equal(decoded(ours), expected)
    assert report(ours).held_bytes > 0
    get_progress_state().finish_progress("decode")
    assert report(ours).held_bytes == 0
    with torch.inference_mode():
        ours.patcher.partially_load(DEVICE, offer := report(ours).weight_bytes // 2)
        assert report(ours).budget_bytes == max(offer, report(ours).minimum_bytes)
        ours.decode(latent)
    assert report(ours).budget_bytes > report(ours).weight_bytes


def test_a_side_model_keeps_to_what_comfyui_offers_it(control):
    patcher = patcher_of(with_budget(control))
    with torch.inference_mode():
        patcher.partially_load(DEVICE, offer := report(patcher).weight_bytes // 2)
    assert report(patcher).budget_bytes == max(offer, report(patcher).minimum_bytes)


def test_what_cannot_be_done_to_a_side_model_is_refused(control):
    with pytest.raises(ValueError, match="only for a MODEL, CLIP or VAE"):
        with_budget(control, weights="int4")
    with pytest.raises(TypeError, match="whose memory ComfyUI manages, and was given ControlLora"):
        with_budget(comfy.controlnet.ControlLora({}))


@pytest.mark.parametrize(
    ("priority", "room", "share"),
    [("normal", 800, 100), ("normal", 200, 50), ("high", 200, 100), ("low", 200, 0), ("low", 330, 30)],
)
def test_a_companions_share(priority, room, share):
    own = Claim(Priority.named(priority), 100)
    assert share_of(own, [Claim(Priority.normal, 300), own], room) == share
