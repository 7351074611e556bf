"""Whole workflows, from prompt to picture, through ComfyUI's real server."""

import os
import sys
from pathlib import Path

import comfy.memory_management
import psutil
import pytest
import torch
from comfy_support import DEVICE, SERVED_FLUX

from spillway.offload_core.base.sizes import MIB
from spillway.offload_core.files.checkpoint import open_checkpoint
from testbed import checkpoints, companions
from testbed.jobs import checkpoint_job, flux_job, node, with_node_after, with_our_loaders, with_settings
from testbed.mixed_jobs import MixedJobs
from testbed.server import JobError

CHECKPOINT = "sd (日本語).safetensors"
INDEX = str(Path("sharded", "flux.safetensors.index.json"))
PARTS = {"model": ["checkpoint", 0], "clip": ["checkpoint", 1], "vae": ["checkpoint", 2]}


@pytest.fixture(scope="module")
def server(running_server, models):
    folder = running_server.base_directory / "models"
    if not (folder / "checkpoints" / CHECKPOINT).exists():
        for name in ("checkpoints", "vae"):
            (folder / name).mkdir(exist_ok=True)
        os.link(models.checkpoint, folder / "checkpoints" / CHECKPOINT)
        os.link(models.vae, folder / "vae" / "vae.safetensors")
        state, prefix = open_checkpoint(models.checkpoint).tensors, "cond_stage_model.transformer."
        encoder = ((key.removeprefix(prefix), each) for key, each in state.items() if key.startswith(prefix))
        checkpoints.write(folder / "text_encoders" / "clip_l.safetensors", encoder)
        flux = checkpoints.random_weights(
            checkpoints.flux_shapes(hidden=256, double=1, single=2, text_width=768), torch.bfloat16
        )
        flux = open_checkpoint(checkpoints.write(folder / "diffusion_models" / "whole.safetensors", flux)).tensors
        checkpoints.write_shards(folder / "diffusion_models" / "sharded", "flux", flux, 3)
    running_server.forget_models()
    yield running_server
    running_server.forget_models()


def budgeted(workflow, **settings):
    for output in PARTS.values():
        workflow = with_settings(workflow, output, vram="80 MB", **settings)
    return workflow


def last_used(server):
    return {model["kind"]: model for model in server.models()[:3]}


@pytest.mark.parametrize("loader", ["ours", "stock"])
def test_fault_22_each_part_of_a_checkpoint_keeps_its_budget_and_stock_is_unchanged(server, loader):
    stock = checkpoint_job(CHECKPOINT, f"a weir, for {loader}")
    if DEVICE.type == "cuda":
        server.run(checkpoint_job(CHECKPOINT, "On Hopper the first run differs"))
    picture = server.run(budgeted(with_our_loaders(stock) if loader == "ours" else stock, priority="high"))
    parts = last_used(server)
    assert list(parts) == ["vae", "model", "clip"]
    for part in parts.values():
        assert part["priority"] == "high"
        assert 0 < part["peak_vram_bytes"] <= part["budget_bytes"] == 80 * MIB
    assert (parts["model"]["name"], parts["model"]["private_ram_bytes"]) == (CHECKPOINT, 0)
    assert parts["clip"]["name"] == CHECKPOINT
    # Stock fills in the projection, which the file lacks: with dynamic VRAM, in fp32.
    assert parts["clip"]["private_ram_bytes"] == 768 * 768 * (4 if comfy.memory_management.aimdo_enabled else 2)
    assert parts["clip"]["streamed_bytes_per_step"] > 0 < parts["clip"]["table_bytes"]
    assert picture.min() < picture.max()
    assert torch.equal(server.run(stock), picture)


@pytest.mark.skipif(sys.platform != "linux", reason="counts the server's reads and writes as Linux does")
def test_fault_17_prompt_edits_read_no_model_again_and_write_nothing(server):
    def job(model, prompt):
        return flux_job(model, ["clip_l.safetensors"], "vae.safetensors", prompt, pixels=16, steps=1)

    def ours(prompt):
        workflow = with_settings(with_our_loaders(job(INDEX, prompt)), ["clip", 0], vram="100 MB", priority="low")
        return with_settings(workflow, ["vae", 0], priority="high")

    process = psutil.Process(server.process.pid)
    for prompt in ("one", "two", "three"):  # By now all that streams is locked.
        server.run(ours(prompt))
    before = process.io_counters()
    for edit in range(10 if DEVICE.type == "cuda" else 2):
        picture = server.run(ours(f"edit {edit}"))
        assert [model["loaded_bytes"] for model in last_used(server).values()] == [0, 0, 0]
    after = process.io_counters()
    assert max(after.read_chars - before.read_chars, after.write_chars - before.write_chars) < 2 * MIB
    assert torch.equal(picture, server.run(job("whole.safetensors", f"edit {edit}")))


def test_a_saved_checkpoint_has_its_lora_and_loads_in_stock(server, models):
    shapes = companions.checkpoint_shapes()
    layer = next(key for key in shapes if key.endswith("attn2.to_v.weight")).removeprefix("model.")
    changes = {
        layer: shapes[f"model.{layer}"],
        "text_encoders.clip_l.transformer.text_model.final_layer_norm.weight": (768,),
    }
    lora = {
        key.replace(".weight", ".diff"): checkpoints.random_tensor(key, shape, 0.1) for key, shape in changes.items()
    }
    checkpoints.write(server.base_directory / "models" / "loras" / "both.safetensors", lora.items())
    workflow = budgeted(with_our_loaders(checkpoint_job(CHECKPOINT, "a weir")))
    plain, links = (
        server.run(workflow),
        {"model": workflow["sampler"], "clip": workflow["text"], "vae": workflow["decode"]},
    )
    sources = {name: reader["inputs"][name] for name, reader in links.items()}
    strengths = {"strength_model": 1, "strength_clip": 1}
    workflow["lora"] = node(
        "LoraLoader", model=sources["model"], clip=sources["clip"], lora_name="both.safetensors", **strengths
    )
    links["model"]["inputs"]["model"], links["clip"]["inputs"]["clip"] = ["lora", 0], ["lora", 1]
    workflow["keep"] = node(
        "CheckpointSave", model=["lora", 0], clip=["lora", 1], vae=sources["vae"], filename_prefix="kept"
    )
    styled = server.run(workflow)
    (saved,) = (server.base_directory / "output").glob("kept*.safetensors")
    checkpoints.aligned_copy(saved, server.base_directory / "models" / "checkpoints" / "kept.safetensors")
    assert torch.equal(server.run(checkpoint_job("kept.safetensors", "a weir")), styled)
    assert not torch.equal(styled, plain)


def test_the_device_is_chosen_on_the_loader_or_by_comfyuis_node(server):
    workflow = with_our_loaders(flux_job(INDEX, ["clip_l.safetensors"], "vae.safetensors", "a dam", pixels=16, steps=1))
    workflow["clip"]["inputs"]["device"] = "cpu"
    if server.request("/object_info/SelectModelDevice"):
        workflow = with_node_after(workflow, ["model", 0], "SelectModelDevice", device="cpu")
    else:
        workflow["model"]["inputs"]["device"] = "cpu"
    server.run(workflow)
    assert [(model["kind"], model["device"]) for model in server.models()[:2]] == [("model", "cpu"), ("clip", "cpu")]


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent.gguf", "is not a model in"), ("../vae/vae.safetensors", "is not a model in")],
)
def test_a_name_that_is_not_offered_is_refused_when_queued(server, name, message):
    workflow = with_our_loaders(flux_job(INDEX, ["clip_l.safetensors", name], "vae.safetensors", "a dam", 16, 1))
    with pytest.raises(JobError, match=message):
        server.queue(workflow)


def test_mixed_jobs_with_random_cancels(server):
    jobs = MixedJobs(server, SERVED_FLUX, "lora.safetensors", CHECKPOINT, seed=2)
    for _ in range(8):
        jobs.run_one()
    assert jobs.outcomes["right"] + jobs.outcomes["cancelled"] == 8 > jobs.outcomes["cancelled"]
    assert not any(model["pinned_bytes"] for model in server.models())
