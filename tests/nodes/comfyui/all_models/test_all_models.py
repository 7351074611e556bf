"""Use Spillway for all models: which links it diverts, which models it takes, and whole jobs through the server."""

import copy
import json
import os
import pickle
from types import SimpleNamespace

import comfy.controlnet
import comfy.model_management
import comfy.model_patcher
import nodes
import PIL.Image
import pytest
import torch
from comfy_extras.nodes_logic import SwitchNode
from comfy_extras.nodes_photomaker import PhotoMakerLoader
from comfy_extras.nodes_train import TrainLoraNode
from comfy_support import DEVICE, SERVED_FLUX, load_stock, sample, stock_has_one_arithmetic, with_budget

from spillway.nodes.comfyui.all_models.taking import left_alone, take
from spillway.nodes.comfyui.all_models.wiring import with_all_models
from spillway.nodes.comfyui.running.model import held_model
from spillway.nodes.comfyui.running.stock_files import StockFiles
from spillway.nodes.definitions.load_with_offload import LoadWithOffload
from spillway.nodes.definitions.set_vram_budget import SetVRAMBudget
from spillway.offload_core.base.sizes import MIB
from testbed.jobs import checkpoint_job, flux_job, lora_job, node, with_our_loaders, with_settings
from testbed.server import JobError, Server


@pytest.fixture
def registered(monkeypatch):
    for each in (LoadWithOffload, PhotoMakerLoader, SetVRAMBudget, SwitchNode, TrainLoraNode):
        monkeypatch.setitem(nodes.NODE_CLASS_MAPPINGS, each.GET_SCHEMA().node_id, each)


def taken(job):
    """The outputs that get a node after them, and whether each is trained."""
    overlaid = with_all_models(job)
    added = [overlaid[node_id]["inputs"] for node_id in overlaid.keys() - job.keys()]
    return {tuple(each["model"]): each["trained"] for each in added}


@pytest.mark.usefixtures("registered")
def test_only_what_is_newly_loaded_and_used_is_taken():
    assert taken(checkpoint_job("sd.safetensors", "a weir")).keys() == {("checkpoint", slot) for slot in range(3)}
    faces = {"load": node("PhotoMakerLoader"), "use": node("PhotoMakerEncode", photomaker=["load", 0])}
    assert taken(faces) == {("load", 0): False}
    job = lora_job("flux.safetensors", "lora.safetensors", 0, 16, 1)
    job["switch"] = node("ComfySwitchNode", switch=True, on_true=["model", 0], on_false=["model", 0])
    job["lora"]["inputs"]["model"], job["unused"] = ["switch", 0], node("VAELoader", vae_name="vae.safetensors")
    assert taken(job) == {("model", 0): False}
    assert taken(with_our_loaders(job)) == taken(with_settings(job, ["model", 0], vram="1 GB")) == {}
    assert taken(job | {"train": node("TrainLoraNode", model=["lora", 0])}) == {("model", 0): True}


def test_a_faulty_job_is_left_for_comfyui_to_refuse():
    job = {
        "vae": node("VAELoader", vae_name="vae.safetensors"),
        "wrong type": node("CLIPTextEncode", clip=["vae", 0], text="a weir"),
        "no such output": node("VAEDecode", vae=["vae", 7], samples=["absent", 0]),
        "not installed": node("Absent"),
        "after that": node("VAEDecode", vae=["not installed", 0]),
        "no class": {},
    }
    assert taken(job) == {}


def test_the_job_reads_as_the_users_wherever_it_is_saved_and_takes_later_changes():
    job = flux_job("flux.safetensors", ["clip.safetensors"], "vae.safetensors", "a weir", 16, 1)
    text, overlaid = json.dumps(job), with_all_models(job)
    assert json.dumps(job) == json.dumps(overlaid) == text
    for copied in (copy.deepcopy(overlaid), pickle.loads(pickle.dumps(overlaid))):
        assert (type(copied), copied["text"]["inputs"]["clip"], json.dumps(copied)) == (dict, ["clip", 0], text)
    for each in (overlaid, overlaid.copy(), copy.copy(overlaid)):
        assert each.get(each["text"]["inputs"]["clip"][0])["inputs"]["model"] == ["clip", 0]
    for each in overlaid.values():  # As another pack's handler may.
        each["inputs"].update({"clip": ["another", 0]} if "clip" in each["inputs"] else {})
    assert (
        overlaid["text"]["inputs"]["clip"]
        == json.loads(json.dumps(overlaid))["text"]["inputs"]["clip"]
        == ["another", 0]
    )


class OwnPatcher(comfy.model_patcher.ModelPatcher):
    def load(self, *args, **kwargs):
        return super().load(*args, **kwargs)


def patcher(module=None, device=DEVICE, kind=comfy.model_patcher.ModelPatcher):
    return kind(module or torch.nn.Linear(8, 8), device, torch.device("cpu"))


@pytest.mark.parametrize(
    ("make", "is_trained", "reason"),
    [
        (patcher, True, "This job trains it."),
        (lambda: patcher(kind=OwnPatcher), False, "Its own pack moves its weights."),
        (lambda: patcher(torch.nn.LayerNorm(8)), False, "It has no weights to stream."),
        (lambda: comfy.controlnet.ControlLora({}), False, "ComfyUI does not manage its memory."),
        (lambda: {"a pack's own": "model"}, False, "ComfyUI does not manage its memory."),
    ],
    ids=["trained", "own patcher", "no weights", "no patcher", "no object"],
)
def test_a_model_that_stays_is_listed_with_its_reason_while_it_is_cached(make, is_trained, reason):
    result, note = take(model := make(), is_trained)
    assert result is model
    assert [listed for _, listed in left_alone()] == [reason]
    del note
    assert left_alone() == []


def test_a_model_on_the_cpu_or_one_that_stock_keeps_on_the_card_stays(monkeypatch):
    card = torch.device("cuda", 0)
    monkeypatch.setattr(comfy.model_management, "get_torch_device", lambda: card)
    assert "runs on the CPU" in take(patcher(device=torch.device("cpu")), False)[1].reason
    assert "--highvram" in take(comfy.model_patcher.ModelPatcher(torch.nn.Linear(8, 8), card, card), False)[1].reason


def test_a_missing_part_and_our_own_models_pass_with_no_note():
    assert take(None, False) == (None, None)
    assert take(ours := with_budget(patcher(), vram="1 GB"), False) == (ours, None)


@pytest.mark.parametrize("cause", ["allows 1.0 KB", "an odd module"])
def test_a_model_that_cannot_be_taken_runs_as_stock(models, monkeypatch, cause):
    def fail(*_):
        raise RuntimeError(cause)

    stock = load_stock(models.flux())
    expected = sample(stock, steps=1)
    monkeypatch.setenv("SPILLWAY_VRAM_LIMIT", "1 KB")
    if cause == "an odd module":
        monkeypatch.setattr(StockFiles, "move_onto_files", fail)
    with torch.inference_mode():
        result, note = take(stock, False)
    assert (result, note.name, held_model(stock.model)) == (stock, "bf16.safetensors", None)
    assert cause in note.reason
    assert torch.equal(sample(stock, steps=1), expected)


@pytest.fixture
def served(running_server, models):
    files = {"vae": models.vae, "upscale_models": models.upscaler}
    for folder, path in files.items():
        (running_server.base_directory / "models" / folder).mkdir(exist_ok=True)
        if not (link := running_server.base_directory / "models" / folder / f"all {path.name}").exists():
            os.link(path, link)
    job = lora_job(SERVED_FLUX, "lora.safetensors", seed=0, pixels=16, steps=1) | {
        "12:3": node("VAELoader", vae_name="all vae.safetensors"),  # As in a subgraph.
        "decode": node("VAEDecode", samples=["sampler", 0], vae=["12:3", 0]),
        "upscaler": node("UpscaleModelLoader", model_name="all upscaler.safetensors"),
        "upscale": node("ImageUpscaleWithModel", upscale_model=["upscaler", 0], image=["decode", 0]),
        "save": node("SaveImage", images=["upscale", 0], filename_prefix="all"),
    }
    running_server.forget_models()
    yield SimpleNamespace(server=running_server, job=job)
    running_server.use_for_all_models(False)
    running_server.forget_models()


def run(server, job):
    """The picture, its metadata, the job as the history has it, and the nodes that were cached."""
    body = {"prompt": job, "extra_data": {"extra_pnginfo": {"workflow": {"nodes": ["as made"]}}}}
    body["client_id"] = "tests"  # Without one, older versions leave cached outputs out of the history.
    picture = server.result(job_id := server.request("/prompt", body)["prompt_id"])
    record = server.request(f"/history/{job_id}")[job_id]
    with PIL.Image.open(server.base_directory / "output" / record["outputs"]["save"]["images"][0]["filename"]) as file:
        metadata = dict(file.info)
    cached = dict(record["status"]["messages"])["execution_cached"]["nodes"]
    return SimpleNamespace(picture=picture, metadata=metadata, history=record["prompt"][2], cached=set(cached))


def test_the_switch_changes_neither_the_picture_nor_what_is_saved_and_the_cache_works(served):
    server, job = served.server, served.job
    if not stock_has_one_arithmetic():
        job["lora"]["inputs"]["strength_model"] = 0.0
    if DEVICE.type == "cuda":
        server.run(job | {"text": node("RandomConditioning", model=["model", 0], seed=1, tokens=512)})  # For Hopper.
    stock = run(server, job)
    assert server.models() == []
    server.use_for_all_models(True)
    ours = run(server, job)
    assert torch.equal(ours.picture, stock.picture)
    assert (ours.metadata, ours.history) == (stock.metadata, stock.history)
    assert ours.metadata.keys() == {"prompt", "workflow"}
    assert ours.cached >= {"model", "12:3", "upscaler"} and "sampler" not in ours.cached
    status = server.request("/spillway/status")
    ran = {each["name"]: each["private_ram_bytes"] for each in status["models"] if each["steps"]}
    names = {SERVED_FLUX, "all vae.safetensors", "all upscaler.safetensors"}
    assert ran == dict.fromkeys(names - {each["name"] for each in status["left_to_comfyui"]}, 0)
    assert len(ran) == 3
    assert run(server, job).cached >= job.keys()

    budgeted = run(server, with_settings(job, ["lora", 0], vram="10 MB" if DEVICE.type == "cpu" else "100 MB"))
    (model,) = (each for each in server.models() if each["kind"] == "model")
    assert model["budget_bytes"] in (10 * MIB, 100 * MIB) and model["id"] in {each["id"] for each in status["models"]}
    assert "lora" in budgeted.cached and torch.equal(budgeted.picture, ours.picture)

    server.use_for_all_models(False)
    job["sampler"]["inputs"]["seed"] = 1
    server.run(job)
    assert server.models() == []


@pytest.mark.parametrize(
    "change", [{"vae_name": "absent.safetensors"}, {"vae_name": ["model", 0]}], ids=["file", "link"]
)
def test_a_faulty_job_gets_stocks_answer(served, change):
    served.job["12:3"]["inputs"].update(change)
    answers = []
    for is_on in (False, True):
        served.server.use_for_all_models(is_on)
        with pytest.raises(JobError) as refusal:
            served.server.queue(served.job)
        answers.append(json.loads(str(refusal.value)))
    assert answers[0] == answers[1]
    assert answers[1]["node_errors"].keys() == {"12:3"}


COPYING_PACK = """
from server import PromptServer
PromptServer.instance.add_on_prompt_handler(lambda request: request | {"prompt": dict(request["prompt"].items())})
NODE_CLASS_MAPPINGS = {}
"""


@pytest.mark.thorough
def test_a_pack_that_loads_later_may_copy_the_job(tmp_path):
    (tmp_path / "later").mkdir()
    (tmp_path / "later" / "copying.py").write_text(COPYING_PACK)
    (paths := tmp_path / "paths.yaml").write_text(json.dumps({"later": {"custom_nodes": str(tmp_path / "later")}}))
    job = {
        "vae": node("VAELoader", vae_name="pixel_space"),
        "picture": node("EmptyImage", width=16, height=16, batch_size=1, color=0),
        "encode": node("VAEEncode", pixels=["picture", 0], vae=["vae", 0]),
        "save": node("SaveLatent", samples=["encode", 0], filename_prefix="copied"),
    }
    with Server(tmp_path / "base", ["--extra-model-paths-config", str(paths)]) as server:
        server.use_for_all_models(True)
        server.finished(server.queue(job))
        assert "copying.py" in server.log()
        assert len(server.request("/spillway/status")["left_to_comfyui"]) == 1
