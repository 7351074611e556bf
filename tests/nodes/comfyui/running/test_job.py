"""What a job's graph and its earlier runs tell the engine."""

import contextlib

import comfy.model_management
import comfy.model_patcher
import pytest
import torch
from comfy_execution.graph import DynamicPrompt
from comfy_execution.progress import reset_progress_state
from comfy_execution.utils import CurrentNodeContext
from comfy_support import DEVICE, encode, load_our_clip, load_ours, load_stock, report, sample, with_priority

from spillway.nodes.comfyui.origin import Kind
from spillway.nodes.comfyui.running import job
from spillway.nodes.comfyui.running import model as offloaded
from spillway.nodes.comfyui.running.stock_requests import bytes_really_lacking
from spillway.offload_core.base.sizes import GIB
from spillway.offload_core.vram.arbiter import LIMIT_VARIABLE
from testbed.jobs import checkpoint_job, flux_job, node


@contextlib.contextmanager
def executing(prompt, job_id, node_id):
    reset_progress_state(job_id, DynamicPrompt(prompt))
    with CurrentNodeContext(job_id, node_id):
        yield


def test_a_graphs_models_come_in_the_order_of_their_last_use():
    prompt = checkpoint_job("a.safetensors", "a weir")
    prompt["lora"] = node("LoraLoader", model=["checkpoint", 0], clip=["checkpoint", 1], lora_name="b.safetensors")
    prompt["sampler"]["inputs"]["model"], prompt["text"]["inputs"]["clip"] = ["lora", 0], ["lora", 1]
    prompt["empty"] = node("VAEEncode", vae=["checkpoint", 2])
    prompt["unused"] = node("UNETLoader", unet_name="c.safetensors")
    assert job.uses_in(prompt) == [
        ("checkpoint", Kind.CLIP, {"text"}),
        ("checkpoint", Kind.MODEL, {"sampler"}),
        ("checkpoint", Kind.VAE, {"empty", "decode"}),
    ]
    prompt["lora"]["inputs"]["model"] = ["lora", 0]
    assert job.uses_in(prompt) == []


def test_an_encoder_displaces_nothing_and_has_no_claim_once_its_result_is_cached(models, monkeypatch):
    prompt = flux_job(models.flux().name, [models.clip().name], "vae.safetensors", "a weir", 64, 4)
    model, clip, told = load_ours(models.flux()), load_our_clip(models.clip()), []
    expected = encode(clip), sample(model)
    monkeypatch.setenv(LIMIT_VARIABLE, f"{report(model).weight_bytes * 9 // 10240} KB")
    monkeypatch.setattr(offloaded, "job_around", lambda *models: told.append(job.job_around(*models)) or told[-1])
    for job_id in ("first", "second"):
        before = report(model).resident_bytes
        with executing(prompt, job_id, "text"):
            assert torch.equal(encode(clip), expected[0])
        kept = report(model).resident_bytes
        with executing(prompt, job_id, "sampler"):
            assert torch.equal(sample(model), expected[1])
    assert kept > 0.8 * before > 0
    if clip.patcher.load_device.type == "cpu":  # On a GPU, so small an encoder takes less than a ring would.
        assert report(clip).streamed_bytes_per_step > 0.8 * report(clip).weight_bytes
    controls = model.offloaded.controls, clip.patcher.offloaded.controls
    assert [dict(told[-1].models)[each] for each in controls] == [3, 1]
    with executing(prompt, "third", "sampler"):
        sample(model, steps=5)
    assert [dict(told[-1].models)[each] for each in controls] == [5, 0]
    prompt["text"]["inputs"]["clip"], prompt["dangling"] = None, node("CLIPTextEncode", clip=["clip", 0])
    prompt["vae"] = {"class_type": "VAELoader"}
    with executing(prompt, "fourth", "sampler"):
        sample(model)
    assert [dict(told[-1].models)[each] for each in controls] == [5, 0]


@pytest.mark.parametrize(
    ("priority", "free_gib", "must_fit", "stays"),
    [("high", 9, False, True), ("normal", 9, False, False), ("high", 0, False, False), ("high", 9, True, False)],
)
def test_high_gives_a_stock_model_only_what_it_cannot_do_without(
    models, monkeypatch, priority, free_gib, must_fit, stays
):
    """The stock model claims to be larger than the card."""
    manager, ours, stock = comfy.model_management, load_ours(models.flux()), load_stock(models.flux())
    sample(ours := with_priority(ours, priority=priority))
    stock.size, whole = 1000 * GIB, report(ours).resident_bytes
    monkeypatch.setattr(
        manager,
        "get_free_memory",
        lambda *_, torch_free_too=False: (free_gib * GIB, 0) if torch_free_too else free_gib * GIB,
    )
    if DEVICE.type == "cpu":  # Where ComfyUI makes no room.
        monkeypatch.setattr(manager, "lowvram_available", True)
        monkeypatch.setattr(stock, "model_patches_models", lambda: manager.free_memory(stock.size, DEVICE)[:0])
    with torch.inference_mode():
        manager.load_models_gpu([stock], force_full_load=must_fit)
    assert report(ours).resident_bytes == whole * stays
    assert any(each.model is ours for each in manager.current_loaded_models) == (priority == "high" and not must_fit)
    manager.unload_all_models()
    assert report(ours).resident_bytes == 0


def test_high_leaves_room_for_layers_that_stock_cannot_stream(monkeypatch):
    manager, asked = comfy.model_management, []
    stock = comfy.model_patcher.ModelPatcher(torch.nn.Linear(2**15, 2**15, device="meta"), DEVICE, torch.device("cpu"))

    def ask():
        asked.append(bytes_really_lacking(DEVICE) + manager.get_free_memory(DEVICE))
        raise InterruptedError

    monkeypatch.setattr(manager, "lowvram_available", True)
    monkeypatch.setattr(stock, "model_patches_models", ask)
    with pytest.raises(InterruptedError):
        manager.load_models_gpu([stock])
    assert asked[0] > 4 * GIB
