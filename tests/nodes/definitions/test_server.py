"""Headless workflows through ComfyUI's real server."""

import json
import os
import shutil
import sys

import psutil
import pytest
import torch
from comfy_support import SERVED_FLUX as MODEL
from gguf_support import flux_gguf

from spillway.offload_core.base.sizes import MIB, format_size
from testbed.server import JobError
from testbed.workflows import EXAMPLE, headless_example, inputs_of, with_stock_loader


@pytest.fixture(scope="module")
def server(running_server):
    running_server.forget_models()
    return running_server


@pytest.fixture
def workflow(models):
    return headless_example(MODEL, vram=format_size(models.flux().stat().st_size * 3 // 4), pixels=64, steps=3)


def test_the_public_names(server):
    inputs = {
        "SpillwayLoadWithOffload": ("Load With Offload", ["model_name", "weights"]),
        "SpillwayLoadCheckpointWithOffload": ("Load Checkpoint With Offload", ["ckpt_name", "weights", "clip_weights"]),
        "SpillwayLoadCLIPWithOffload": ("Load CLIP With Offload", ["clip_name", "type", "weights"]),
        "SpillwaySetVRAMBudget": ("Set VRAM Budget", ["model", "vram", "keep_free", "ram"]),
        "SpillwayPrioritizeModel": ("Prioritize Model", ["model", "priority", "after_use"]),
    }
    for node_id, (shown, names) in inputs.items():
        info = server.request(f"/object_info/{node_id}")[node_id]
        assert (info["display_name"], info["category"], info["input_order"]["required"]) == (shown, "spillway", names)
        for name, (_, options) in (info["input"]["required"] | info["input"].get("optional", {})).items():
            assert options["tooltip"]
            assert name == "model" or options["default"] or options["options"] == []  # An empty folder.


def test_the_example_names_real_nodes_and_all_their_inputs(server):
    for node in json.loads(EXAMPLE.read_text(encoding="utf-8")).values():
        info = server.request(f"/object_info/{node['class_type']}")[node["class_type"]]
        assert set(node["inputs"]) == set(info["input"]["required"])


def test_the_example_equals_stock_and_reports_its_memory(server, workflow):
    server.forget_models()
    ours = server.run(workflow)
    (status,) = server.models()
    assert status["name"] == MODEL
    assert 0 < status["resident_bytes"] < status["peak_vram_bytes"] <= status["budget_bytes"] < status["weight_bytes"]
    assert status["streamed_bytes_per_step"] > 0
    assert "waiting for weights" in server.log()
    assert torch.equal(ours, server.run(with_stock_loader(workflow)))


def test_a_lora_between_our_nodes_and_a_changed_budget(server, workflow):
    base, budget = server.run(workflow), inputs_of(workflow, "SpillwaySetVRAMBudget")
    lora = {"model": budget["model"], "lora_name": "lora.safetensors", "strength_model": 1.0}
    workflow["lora"], budget["model"] = {"class_type": "LoraLoaderModelOnly", "inputs": lora}, ["lora", 0]
    streamed = server.run(workflow)
    budget["vram"] = "auto"
    assert torch.equal(server.run(workflow), streamed)
    assert not torch.equal(streamed, base)
    assert server.models()[0]["resident_bytes"] == server.models()[0]["weight_bytes"]


def test_lossless_is_chosen_on_the_loader_and_gives_the_same_latent(server, workflow):
    exact, stored_bytes = server.run(workflow), server.models()[0]["weight_bytes"]
    inputs_of(workflow, "SpillwayLoadWithOffload")["weights"] = "lossless"
    assert torch.equal(server.run(workflow), exact)
    assert server.models()[0]["weight_bytes"] < 0.72 * stored_bytes
    assert "lossless packing saves" in server.log()


def test_int4_is_chosen_on_the_loader_and_cached_once(server, workflow):
    exact, stored_bytes = server.run(workflow), server.models()[0]["weight_bytes"]
    loader, results = inputs_of(workflow, "SpillwayLoadWithOffload"), []
    logged_by_others = server.log()
    for weights in ("int4", "as stored", "int4"):
        loader["weights"] = weights
        results.append(server.run(workflow))
    assert 0 < (results[0] - exact).norm() < 0.02 * exact.norm()
    assert torch.equal(results[1], exact)
    assert torch.equal(results[2], results[0])
    assert server.models()[0]["weight_bytes"] < 0.9 * stored_bytes
    assert server.log().removeprefix(logged_by_others).count("Spillway: quantizing") == 1


@pytest.mark.parametrize(
    ("node", "change", "message"),
    [
        ("SpillwayLoadWithOffload", {"model_name": "short.safetensors"}, r"short\.safetensors is cut short"),
        ("SpillwaySetVRAMBudget", {"vram": "6,144 MB"}, "vram: '6,144 MB' is ambiguous"),
        ("SpillwaySetVRAMBudget", {"vram": "0.1 MB"}, "smallest budget that runs it is"),
    ],
)
def test_bad_input_names_its_cause(server, workflow, node, change, message):
    inputs_of(workflow, node).update(change)
    with pytest.raises(JobError, match=message):
        server.run(workflow)


def test_cancel_and_unload_leave_the_next_job_right(server, workflow):
    expected = server.run(with_stock_loader(workflow))
    inputs_of(workflow, "KSampler")["steps"] = 10000
    job = server.queue(workflow)
    server.wait_for(lambda: any(model["steps"] > 3 for model in server.models()))
    server.request("/interrupt", {})
    with pytest.raises(JobError, match="interrupted"):
        server.result(job)
    assert server.models()[0]["pinned_bytes"] == 0

    def unloads():  # Asks each time, as ComfyUI may sleep through a request that closely follows a job.
        server.request("/free", {"unload_models": True})
        return server.models()[0]["held_bytes"] == 0

    server.wait_for(unloads)
    inputs_of(workflow, "KSampler")["steps"] = 3
    assert torch.equal(server.run(workflow), expected)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not let a mapped file change")
def test_a_file_replaced_between_jobs_is_loaded_again(server, workflow, models):
    path = server.base_directory / "models" / "diffusion_models" / "changing.safetensors"
    shutil.copy(models.flux(), path)
    inputs_of(workflow, "SpillwayLoadWithOffload")["model_name"] = path.name
    before = server.run(workflow)
    os.truncate(path, 1_000_000)
    with pytest.raises(JobError, match="is cut short"):
        server.run(workflow)
    shutil.copy(models.flux("fp8"), path)
    after = server.run(workflow)
    assert not torch.equal(after, before)
    assert torch.equal(after, server.run(with_stock_loader(workflow)))


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on another process's addresses")
def test_fault_15_a_file_that_cannot_be_mapped_is_an_error_and_the_server_lives(server, workflow, models):
    path = server.base_directory / "models" / "diffusion_models" / "huge.safetensors"
    shutil.copy(models.flux(), path)
    os.truncate(path, 1 << 40)  # A hole, which takes no room on the disk.
    process = psutil.Process(server.process.pid)
    limits = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + (1 << 39), limits[1]))
    inputs_of(workflow, "SpillwayLoadWithOffload")["model_name"] = path.name
    try:
        with pytest.raises(JobError, match=r"huge\.safetensors could not be mapped into memory"):
            server.run(workflow)
    finally:
        process.rlimit(psutil.RLIMIT_AS, limits)
        path.unlink()
    inputs_of(workflow, "SpillwayLoadWithOffload")["model_name"] = MODEL
    assert torch.equal(server.run(workflow), server.run(with_stock_loader(workflow)))


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not let a mapped file change")
def test_a_stock_loader_whose_file_was_overwritten_runs_again_after_one_failed_job(server, workflow, models):
    path = shutil.copy(models.flux(), server.base_directory / "models" / "diffusion_models" / "overwritten.safetensors")
    (loader,) = (node for node in workflow.values() if node["class_type"] == "SpillwayLoadWithOffload")
    loader.update(class_type="UNETLoader", inputs={"unet_name": path.name, "weight_dtype": "default"})
    server.run(workflow)
    path.write_bytes(models.flux("fp16").read_bytes())
    inputs_of(workflow, "KSampler")["seed"] += 1
    with pytest.raises(JobError, match=r"overwritten\.safetensors has been changed"):
        server.run(workflow)
    assert torch.equal(server.run(workflow), server.run(with_stock_loader(workflow)))


def test_a_gguf_file_is_listed_and_streams_under_its_budget(server, models):
    path, name = flux_gguf(models), f"small{os.sep}Flux Q4_K.GGUF"
    (folder := server.base_directory / "models" / "diffusion_models" / "small").mkdir()
    shutil.copy(path, folder.parent / name)
    inputs = server.request("/object_info/SpillwayLoadWithOffload")["SpillwayLoadWithOffload"]["input"]["required"]
    assert name in inputs["model_name"][1]["options"]
    resident = server.run(headless_example(name, pixels=64, steps=3))
    vram = format_size(server.models()[0]["minimum_bytes"] + 2 * MIB)
    assert torch.equal(server.run(headless_example(name, vram=vram, pixels=64, steps=3)), resident)
    status = server.models()[0]
    assert (status["name"], status["private_ram_bytes"]) == (name, 0)
    assert status["streamed_bytes_per_step"] > 0
