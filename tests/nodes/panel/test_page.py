"""The panel, the nodes, their help and the examples, in real Chromium on ComfyUI's own page."""

import json
import os
import re
import shutil

import pytest
from comfy_support import server_with_its_own_cache
from page_support import PACK, ComfyPage, launch
from playwright.sync_api import expect, sync_playwright

from spillway.offload_core.base.sizes import MIB
from testbed.jobs import node
from testbed.paths import CHECKOUT, DEV

# It sorts first, and so is a new loader's choice. Windows allows no angle brackets.
MODEL = "&amp; 日本語.safetensors" if os.name == "nt" else "<img src=x onerror=alert(1)> &amp; 日本語.safetensors"
EXAMPLES = sorted((CHECKOUT / "example_workflows").glob("*.json"))
OUTCOME = re.compile(r"^[\d.]+ MB resident, [\d.]+ MB streamed$")
SAMPLER = {"seed": 0, "steps": 4, "cfg": 1, "sampler_name": "euler", "scheduler": "simple", "denoise": 1}
STOCK_NODES = {
    "1": node("RandomConditioning", seed=0, tokens=8),
    "2": node("EmptySD3LatentImage", width=32, height=32, batch_size=1),
    "3": node("KSampler", positive=["1", 0], negative=["1", 0], latent_image=["2", 0], **SAMPLER),
    "4": node("SaveLatent", samples=["3", 0], filename_prefix="page"),
}
ONE_PICTURE = {"width": 16, "height": 16, "batch_size": 1, "color": 0}
SAVED_LATENT = {"samples": ["8", 0], "filename_prefix": "pixels"}
_LOAD_IN_A_ROW = """async (job) => {
    await app.loadApiJson(job, "built");
    app.graph.nodes.forEach((node, index) => (node.pos = [100 + 320 * index, 520]));
    Object.assign(app.canvas.ds, { scale: 1, offset: [0, 0] });
}"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, models):
    """The examples' files are empty, which is enough for ComfyUI to accept them."""
    base = tmp_path_factory.mktemp("page")
    named = {
        name
        for example in EXAMPLES
        for name in re.findall(r'"([\w.-]+\.(?:safetensors|gguf))"', example.read_text("utf-8"))
    }
    for folder in ("checkpoints", "diffusion_models", "loras", "text_encoders", "vae"):
        (base / "models" / folder).mkdir(parents=True)
        for name in named:
            (base / "models" / folder / name).touch()
    shutil.copy(models.flux(), base / "models" / "diffusion_models" / MODEL)
    with server_with_its_own_cache(base, pack=PACK) as started:
        yield started


@pytest.fixture(scope="module")
def opened(server):
    with sync_playwright() as playwright, launch(playwright) as browser:
        yield ComfyPage(browser, server)


@pytest.fixture
def comfy(opened):
    opened.show_panel(False)
    yield opened
    errors, opened.errors = opened.errors, []
    assert errors == []


def build(comfy, vram):
    """Returns the budget node's id."""
    comfy.page.evaluate(_LOAD_IN_A_ROW, STOCK_NODES)
    titles = "Load With Offload", "Set VRAM Budget", "Prioritize Model"
    loader, budget, priority = (
        comfy.search_and_add(title, 520 + 340 * index, 200) for index, title in enumerate(titles)
    )
    for source, target in ((loader, budget), (budget, priority), (priority, "3"), (loader, "1")):
        comfy.wire(source, target, "model")
    comfy.type_into(budget, "vram", vram)
    return budget


def look_in_both_themes_and_narrow(comfy):
    """The pictures stay in .dev/screenshots, for a person to look at."""
    colours = set()
    for theme, width in (("light", 480), ("light", 1400), ("dark", 480), ("dark", 1400)):
        comfy.set("Comfy.ColorPalette", theme)
        comfy.page.set_viewport_size({"width": width, "height": 900})
        comfy.page.screenshot(path=DEV / "screenshots" / f"{theme}-{width}.png")
        assert comfy.panel.evaluate("panel => panel.scrollWidth <= panel.clientWidth")
        colours.add((theme, comfy.panel.evaluate("panel => getComputedStyle(panel).color")))
    assert len(colours) == len(dict(colours)) == len({colour for _, colour in colours}) == 2


def test_a_first_workflow_from_the_search_box_to_the_panel_and_back_from_its_file(comfy, server, models):
    page, vram = comfy.page, f"{models.flux().stat().st_size * 3 // 4 // MIB} MB"
    server.forget_models()
    budget = build(comfy, "6 gigs")
    comfy.messages.clear()
    comfy.run()
    page.get_by_role("button", name="View details").wait_for()
    assert page.evaluate("app.graph.nodes.filter((node) => node.has_errors).map((node) => node.id)") == [budget]
    assert [each for each in comfy.errors if not re.search("/api/prompt .* 400|PromptExecutionError", each)] == []
    comfy.errors.clear()
    comfy.type_into(budget, "vram", vram)

    assert "spillway.snapshot" not in comfy.messages
    comfy.show_panel()
    expect(comfy.panel.get_by_text("No model runs on Spillway yet")).to_be_visible()
    comfy.run()
    expect(page.locator(".spillway-outcome")).to_have_text([OUTCOME] * 3)
    card = comfy.panel.locator(".spillway-models .spillway-card")
    expect(card.locator(".spillway-verdict")).to_have_text(
        re.compile(r"^Bound by .* with (2 GB more.* int4|compute = 8-bit.*)\.$")
    )
    expect(card).to_contain_text("Last run")
    expect(card.locator("h3")).to_have_text(MODEL)
    expect(card.locator(".spillway-settings dd")).to_have_text([vram, "normal", "as stored", re.compile("MB")])
    expect(card.locator(".spillway-run dd")).to_have_text(
        [re.compile(each) for each in (r"\d m?s", r"\d m?s", "MB", "GB/s")]
    )
    expect(card.locator("circle.spillway-current")).to_be_visible()
    expect(comfy.panel.locator(".spillway-pool").first).to_contain_text(MODEL)
    expect(comfy.panel.locator(".spillway-empty")).to_be_hidden()
    assert comfy.panel.locator("img").count() == 0
    assert all(card.locator(f"rect.spillway-{place}").count() for place in ("vram", "ram"))
    look_in_both_themes_and_narrow(comfy)

    for memory in ("VRAM", "RAM"):
        card.get_by_role("button", name=f"Free {memory}", exact=True).click()
        expect(card.locator(f"rect.spillway-{memory.lower()}")).to_have_count(0)
    assert (server.models()[0]["held_bytes"], server.models()[0]["locked_ram_bytes"]) == (0, 0)

    before = comfy.job()
    comfy.command("Comfy.SaveWorkflowAs")
    page.get_by_role("dialog").get_by_role("textbox").fill("first")
    with page.expect_response(re.compile(r"userdata/workflows%2Ffirst\.json")):
        page.keyboard.press("Enter")
    saved = server.base_directory / "user" / "default" / "workflows" / "first.json"
    assert "resident" not in saved.read_text("utf-8")
    comfy.load()
    comfy.command("Comfy.NewBlankWorkflow")
    page.wait_for_function("app.graph.nodes.length === 0")
    page.locator("#comfy-file-input").set_input_files(saved)
    page.wait_for_function("app.graph.nodes.length === 7")
    assert comfy.job() == before
    assert before[budget]["inputs"] == {
        "model": before[budget]["inputs"]["model"],
        "vram": vram,
        "keep_free": "auto",
        "ram": "auto",
        "weights": "unchanged",
        "compute": "unchanged",
    }


@pytest.mark.thorough
def test_the_switch_and_the_caches_settings_in_the_panel_and_in_comfyuis_dialog(comfy, server):
    def saved():
        return server.request("/spillway/settings/list", {})["values"]

    page, label = comfy.page, "Use Spillway for all models"
    job = with_loader(node("UNETLoader", unet_name=MODEL, weight_dtype="default"))
    job |= {"6": node("VAELoader", vae_name="pixel_space"), "7": node("EmptyImage", **ONE_PICTURE)}
    job |= {"8": node("VAEEncode", pixels=["7", 0], vae=["6", 0]), "9": node("SaveLatent", **SAVED_LATENT)}
    server.forget_models()
    page.evaluate(_LOAD_IN_A_ROW, job)
    comfy.show_panel()
    comfy.panel.get_by_label(label).check()
    server.wait_for(lambda: saved()["all_models"])
    comfy.run()
    expect(comfy.panel.locator(".spillway-models h3")).to_have_text(MODEL)
    expect(comfy.panel.locator(".spillway-left li")).to_contain_text("It has no weights to stream.")
    assert comfy.job().keys() == job.keys()

    limit = comfy.panel.get_by_label("Cache limit")
    for typed, answer in (("<b>lots</b>", "'<b>lots</b>' is not a size"), ("90 GB", "")):
        limit.fill(typed)
        limit.press("Enter")
        expect(comfy.panel.locator(".spillway-note").last).to_have_text(re.compile(answer or "^$"))
    comfy.errors[:] = [each for each in comfy.errors if not re.search("settings/change .* 400", each)]
    expect(comfy.panel.get_by_label("Cache folder")).to_be_disabled()
    page.screenshot(path=DEV / "screenshots" / "settings-panel.png")

    comfy.command("Comfy.ShowSettingsDialog")
    dialog = page.get_by_role("dialog")
    dialog.get_by_text("Spillway", exact=True).click()
    expect(dialog.get_by_role("textbox", name="Cache limit")).to_have_value("90 GB")
    dialog.get_by_role("checkbox", name=label).uncheck()
    expect(comfy.panel.get_by_label(label)).not_to_be_checked()
    page.screenshot(path=DEV / "screenshots" / "settings-dialog.png")
    page.keyboard.press("Escape")
    assert (saved()["all_models"], saved()["cache_limit"]) == (False, "90 GB")
    server.forget_models()


def with_loader(loader):
    readers = {key: node(STOCK_NODES[key]["class_type"], **STOCK_NODES[key]["inputs"], model=["5", 0]) for key in "13"}
    return STOCK_NODES | readers | {"5": loader}


def test_the_cache_is_shown_and_cleared(comfy, server):
    server.run(with_loader(node("SpillwayLoadWithOffload", model_name=MODEL, weights="int8")))
    comfy.show_panel()
    cache = comfy.panel.locator(".spillway-cache")
    cache.get_by_role("button", name="Show cache").click()
    expect(cache.locator("li")).to_have_text(re.compile(rf"^{re.escape(MODEL)}, int8\d+ MB, in use$"))
    server.forget_models()
    expect(comfy.panel.locator(".spillway-empty")).to_be_visible()
    cache.get_by_role("button", name="Clear cache").click()
    expect(cache).to_contain_text("The cache is empty.")
    with comfy.page.expect_request(lambda request: '"watching":false' in (request.post_data or "")):
        comfy.show_panel(False)


def test_every_node_has_a_help_page_that_names_its_inputs(comfy, server):
    ours = {name: info for name, info in server.request("/object_info").items() if info["category"] == "spillway"}
    assert {path.stem for path in (CHECKOUT / "web" / "docs").iterdir()} == set(ours)
    for name, info in ours.items():
        text = (CHECKOUT / "web" / "docs" / f"{name}.md").read_text("utf-8")
        inputs = {each for names in info["input_order"].values() for each in names} - {"model", "clip_name3"}
        assert {each for each in inputs if f"`{each}`" not in text} == set()
    comfy.page.evaluate(_LOAD_IN_A_ROW, STOCK_NODES)
    comfy.search_and_add("Set VRAM Budget", 520, 300)
    comfy.page.get_by_test_id("info-button").click()
    expect(comfy.page.get_by_role("heading", name="Choosing a budget")).to_be_visible()
    comfy.set("Comfy.RightSidePanel.IsOpen", False)
    comfy.errors[:] = [each for each in comfy.errors if "/en.md " not in each]  # It asks for a translation first.


def test_every_example_opens_from_the_templates_and_is_accepted(comfy, server):
    assert len(EXAMPLES) >= 4
    for example in EXAMPLES:
        nodes = [each for each in json.loads(example.read_text("utf-8"))["nodes"] if each["type"] != "MarkdownNote"]
        comfy.command("Comfy.BrowseTemplates")
        comfy.page.get_by_test_id(f"template-workflow-{example.stem}").click()
        comfy.page.wait_for_function(
            "name => app.extensionManager.workflow.activeWorkflow.filename === name", arg=example.stem
        )
        job = comfy.job()
        assert {key: each["class_type"] for key, each in job.items()} == {
            str(each["id"]): each["type"] for each in nodes
        }
        assert server.request("/prompt", {"prompt": job})["node_errors"] == {}
    server.wait_for(lambda: server.request("/prompt")["exec_info"]["queue_remaining"] == 0)
