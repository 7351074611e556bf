"""The switch on ComfyUI's official templates, which COMFYUI_TEMPLATES_PATH names the folder of."""

import asyncio
import copy
import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import execution
import nodes
import numpy as np
import PIL.Image
import pytest
from comfy_support import DEVICE, server_with_its_own_cache
from page_support import PACK, ComfyPage, launch
from playwright.sync_api import sync_playwright

from spillway.nodes.comfyui.all_models.wiring import with_all_models
from spillway.nodes.comfyui.choices import ALL_MODELS_NODE, MODEL_TYPES
from spillway.nodes.comfyui.running.graph import links_of, output_types, type_of
from spillway.nodes.definitions.all_models import AllModels
from spillway.offload_core.base.sizes import GIB
from testbed.jobs import node, with_settings
from testbed.paths import CHECKOUT

FOLDER = os.environ.get("COMFYUI_TEMPLATES_PATH")
pytestmark = [pytest.mark.thorough, pytest.mark.skipif(not FOLDER, reason="needs COMFYUI_TEMPLATES_PATH")]

FLUX_PARTS = {"clip_l": "clip_l", "t5xxl": "t5", r"^ae\.": "flux_vae"}
WAN_PARTS = {"umt5": "umt5", "vae": "wan_vae"}
LTX = {"gemma": "gemma", "upscaler": "ltx2_upscaler", "ltx-2-19b": "ltx2"}
# For each template, a pattern of each file that it names, and the small model that stands in for that.
RUNS = {
    "sdxl_revision_text_prompts": {"clip_vision": "clip_vision_h", "sd_xl": "sd"},
    "flux_redux_model_example": FLUX_PARTS | {"redux": "flux_redux", "sigclip": "siglip", "flux1-dev": "flux"},
    "flux_fill_inpaint_example": FLUX_PARTS | {"fill": "flux_fill"},
    "sd3.5_large_depth": {"controlnet": "sd3_controlnet", "sd3": "sd3", "lotus": "lotus", "vae": "sd_vae"},
    "image_z_image_turbo": {"qwen": "qwen3", r"^ae\.": "flux_vae", "z_image": "z_image"},
    "image_qwen_image_controlnet_patch": {"vae": "wan_vae", "canny": "qwen_patch", "vl": "qwen2", "fp8": "qwen_image"},
    "image_to_video_wan": WAN_PARTS | {"clip_vision": "clip_vision_h", "i2v": "wan_i2v"},
    "video_wan2_2_14B_t2v": WAN_PARTS | {"lora": "wan_lora", "t2v": "wan"},
    "video_ltx2_t2v_distilled": LTX,
    "audio_stable_audio_example": {"t5": "t5_base", "stable-audio": "stable_audio"},
    "llm_qwen3_text_gen": {"qwen": "qwen3"},
    "utility-gan_upscaler": {"ESRGAN": "esrgan"},
    "utility_video_frame_interpolation": {"film": "film"},
    "utility_birefnet_remove_background": {"birefnet": "birefnet"},
}
SMALL_INPUTS = {"width": 64, "height": 64, "length": 9, "frames_number": 9, "steps": 2, "seconds": 1.0}
SMALL_INPUTS |= {"megapixels": 0.01, "max_length": 4}
SMALL_NODES = {"LoadImage": {"image": "picture.png"}, "LoadVideo": {"file": "video.mp4"}}
SMALL_NODES |= {"ManualSigmas": {"sigmas": "1., 0.5, 0."}, "PrimitiveBoolean": {"value": True}}  # True turns LoRAs on.
FOLDERS = {
    **{"CheckpointLoaderSimple": "checkpoints", "LTXVAudioVAELoader": "checkpoints", "UNETLoader": "diffusion_models"},
    **{"VAELoader": "vae", "CLIPVisionLoader": "clip_vision", "StyleModelLoader": "style_models"},
    **{"ControlNetLoader": "controlnet", "ModelPatchLoader": "model_patches", "LoraLoaderModelOnly": "loras"},
    **{"UpscaleModelLoader": "upscale_models", "LatentUpscaleModelLoader": "latent_upscale_models"},
    **{"FrameInterpolationModelLoader": "frame_interpolation", "LoadBackgroundRemovalModel": "background_removal"},
}
DIGESTED = {"IMAGE", "MASK", "LATENT", "AUDIO", "CONDITIONING", "STRING"}
_AS_QUEUED = """async (workflow) => {
    app.canvas.stopRendering();
    app.graph.clear();
    app.graph.configure(workflow);
    return (await app.graphToPrompt()).output;
}"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    base = tmp_path_factory.mktemp("templates")
    (base / "input").mkdir()
    pixels = np.random.default_rng(0).integers(256, size=(3, 64, 64, 4), dtype=np.uint8)
    PIL.Image.fromarray(pixels[0]).save(base / "input" / "picture.png")
    with av.open(base / "input" / "video.mp4", "w") as video:
        stream = video.add_stream("h264", rate=8, width=64, height=64)
        for frame in (*(av.VideoFrame.from_ndarray(each, "rgba") for each in pixels), None):
            video.mux(stream.encode(frame))
    shutil.copytree(CHECKOUT / "scripts" / "testbed" / "template_nodes", base / "custom_nodes" / "template_nodes")
    with server_with_its_own_cache(base, pack=PACK) as started:
        yield started
    shutil.rmtree(base / "models", ignore_errors=True)


@pytest.fixture(scope="module")
def as_queued(server):
    """Gives a template's job, as ComfyUI's page makes it."""
    with sync_playwright() as playwright, launch(playwright) as browser:
        page = ComfyPage(browser, server).page
        yield lambda name: page.evaluate(_AS_QUEUED, json.loads((Path(FOLDER) / f"{name}.json").read_bytes()))


@pytest.fixture(scope="module")
def all_nodes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nodes, "NODE_CLASS_MAPPINGS", {**nodes.NODE_CLASS_MAPPINGS, ALL_MODELS_NODE: AllModels})
        in_thread(nodes.init_builtin_extra_nodes())
        yield


def in_thread(coroutine):
    """Playwright has this thread's loop."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()


def local_templates():
    for path in sorted(Path(FOLDER).glob("*.json")):
        workflow = json.loads(path.read_bytes())
        if isinstance(workflow, dict) and "nodes" in workflow and not path.name.startswith("api_"):
            yield path.stem


@pytest.mark.timeout(3600)
@pytest.mark.usefixtures("all_nodes")
def test_in_every_template_each_loaded_model_is_taken_and_nothing_else_changes(as_queued):
    with_models = 0
    for name in local_templates():
        job = as_queued(name)
        plain, overlaid = copy.deepcopy(job), with_all_models(job)
        verdicts = [in_thread(execution.validate_prompt("", each, None)) for each in (plain, overlaid)]
        assert verdicts[0][::3] == verdicts[1][::3], name
        assert json.dumps(overlaid) == json.dumps(plain), name
        links = [(node_id, key, link) for node_id in job for key, link in links_of(job, node_id).items()]
        loaded = [each for each in links if is_from_a_loader(job, each[2])]
        for node_id, key, link in loaded:
            assert overlaid[overlaid[node_id]["inputs"][key][0]]["inputs"].get("model") == list(link), name
        if all(each.get("class_type") in nodes.NODE_CLASS_MAPPINGS for each in job.values()):
            assert len(overlaid.keys()) - len(job) == len({link for *_, link in loaded}), name
        with_models += bool(loaded)
    assert with_models > 200


def is_from_a_loader(job, link):
    """By the node's name, which the switch never looks at."""
    source, carried = job[link[0]].get("class_type", ""), type_of(job, link)
    return (carried in MODEL_TYPES or carried.endswith("MODEL")) and "Load" in source and "lora" not in source.lower()


def on_small_files(job, files, base):
    """The same graph with small models, inputs and sizes, and a digest of all that it computes."""
    from testbed.template_models import write_model  # It needs a newer ComfyUI than the other tests.

    for node_id, each in [*job.items()]:
        kind, inputs = each["class_type"], each["inputs"]
        for key, value in inputs.items():
            if isinstance(value, str) and value.endswith(".safetensors"):
                folder = "checkpoints" if key == "ckpt_name" else FOLDERS.get(kind, "text_encoders")
                if not (path := base / "models" / folder / value).exists():
                    write_model(next(model for pattern, model in files.items() if re.search(pattern, value)), path)
        inputs.update({key: SMALL_INPUTS[key] for key in inputs.keys() & SMALL_INPUTS}, **SMALL_NODES.get(kind, {}))
        if kind == "KSamplerAdvanced":  # One step for each expert.
            first = int(inputs["add_noise"] == "disable")
            inputs.update(start_at_step=first, end_at_step=first + 1)
        for slot, carried in enumerate(output_types(each)):
            if carried in DIGESTED and links_of(job, node_id):
                job[f"{node_id} digest {slot}"] = node("Digest", value=[node_id, slot])
    return job


def digests(server, job, all_models, vram_limit=""):
    server.forget_models()
    server.use_for_all_models(all_models)
    server.finished(server.queue({"limit": node("LimitVram", size=vram_limit)}))
    found = {node_id: each for node_id, each in server.finished(server.queue(job)).items() if "digest" in each}
    assert [node_id for node_id, each in found.items() if each["is_finite"] != [True]] == []
    assert len(found) == sum(each["class_type"] == "Digest" for each in job.values())
    return found


@pytest.mark.timeout(1800)
@pytest.mark.usefixtures("all_nodes")
@pytest.mark.parametrize("name", RUNS)
def test_a_template_gives_stocks_bits_at_every_node(server, as_queued, name):
    job = on_small_files(as_queued(name), RUNS[name], server.base_directory)
    if DEVICE.type == "cuda":
        digests(server, job, all_models=False)  # On Hopper the first run differs.
    stock = digests(server, job, all_models=False)
    constant = [job[key]["inputs"]["value"][0] for key, each in stock.items() if each["varies"] != [True]]
    assert [
        key for key in constant if re.search("Decode|Sampler|Model|Interpolate|Remove", job[key]["class_type"])
    ] == []
    assert digests(server, job, all_models=True) == stock
    status = server.request("/spillway/status")
    assert all("redux" in each["name"] for each in status["left_to_comfyui"])
    assert all(each["name"].endswith(".safetensors") for each in status["models"])
    ran = [each for each in status["models"] if each["steps"] or each["loaded_bytes"]]
    limit = max(each["minimum_bytes"] + min(each["weight_bytes"] // 4, GIB // 8) for each in ran)
    assert digests(server, job, all_models=True, vram_limit=f"{limit // 1024} KB") == stock


@pytest.mark.timeout(1800)
@pytest.mark.usefixtures("all_nodes")
def test_ltx_2s_encoder_loads_by_our_node_and_runs_in_1_gb(server, as_queued):
    whole = on_small_files(as_queued("video_ltx2_t2v_distilled"), LTX, server.base_directory)
    (stock,) = (each for each in whole.values() if each["class_type"] == "LTXAVTextEncoderLoader")
    job = {"clip": stock, "text": node("CLIPTextEncode", clip=["clip", 0], text="a weir at dusk")}
    job["digest"] = node("Digest", value=["text", 0])
    expected = digests(server, job, all_models=False)
    files = {"clip_name": stock["inputs"]["text_encoder"], "ckpt_name": stock["inputs"]["ckpt_name"]}
    job["clip"] = node("SpillwayLoadCLIPWithOffload", **files, type="ltxv", weights="as stored")
    assert digests(server, with_settings(job, ["clip", 0], vram="1 GB"), all_models=False) == expected
    (status,) = server.models()
    assert 0 < status["peak_vram_bytes"] <= status["budget_bytes"] == GIB
