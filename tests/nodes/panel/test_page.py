"""The panel, the nodes, their help and the examples, in real Chromium on ComfyUI's own page."""

import json
import os
import re
import shutil
import time
import uuid

import psutil
import pytest
from comfy_support import server_with_its_own_cache
from page_support import PACK, ComfyPage, launch
from playwright.sync_api import expect, sync_playwright

from spillway.offload_core.base.sizes import MIB
from testbed.jobs import node
from testbed.paths import CHECKOUT, DEV

# It sorts first, and so is a new loader's choice. Windows allows no angle brackets.
MODEL = "&amp; 日本語.safetensors" if os.name == "nt" else "<img src=x onerror=alert(1)> &amp; 日本語.safetensors"
SECOND_MODEL = "second.safetensors"
EXAMPLES = sorted((CHECKOUT / "example_workflows").glob("*.json"))
OUTCOME = re.compile(r"^[\d.]+ MB resident, [\d.]+ MB streamed$")
SAMPLER = {"seed": 0, "steps": 4, "cfg": 1, "sampler_name": "euler", "scheduler": "simple", "denoise": 1}
STOCK_NODES = {
    "1": node("RandomConditioning", seed=0, tokens=8),
    "2": node("EmptySD3LatentImage", width=32, height=32, batch_size=1),
    "3": node("KSampler", positive=["1", 0], negative=["1", 0], latent_image=["2", 0], **SAMPLER),
    "4": node("SaveLatent", samples=["3", 0], filename_prefix="page"),
}
UNCHANGED = {"weights": "unchanged", "compute": "unchanged"}
ONE_PICTURE = {"width": 16, "height": 16, "batch_size": 1, "color": 0}
SAVED_LATENT = {"samples": ["8", 0], "filename_prefix": "pixels"}
_LOAD_IN_A_ROW = """async (job) => {
    await app.loadApiJson(job, "built");
    app.graph.nodes.forEach((node, index) => (node.pos = [100 + 320 * index, 520]));
    Object.assign(app.canvas.ds, { scale: 1, offset: [0, 0] });
}"""
_OPEN_AS_A_WORKFLOW = """async ([job, id]) => {
    const before = app.extensionManager.workflow.activeWorkflow;
    await app.loadApiJson(job, `job ${id}`);
    while (app.extensionManager.workflow.activeWorkflow === before) await new Promise(requestAnimationFrame);
    app.graph.nodes.toSorted((a, b) => b.type.startsWith("Spillway") - a.type.startsWith("Spillway"))
        .forEach((node, index) => (node.pos = [410 + 330 * (index % 3), 160 + 270 * Math.floor(index / 3)]));
    const extra = { ds: { scale: 1, offset: [0, 0] } };
    await app.loadGraphData({ ...app.graph.serialize(), id, extra }, true, true, id);
}"""
_THOSE_COVERED = """(nodes) => {
    const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
    const covers = (a, b) => a !== b && meet(a.getBoundingClientRect(), b.getBoundingClientRect());
    return nodes.filter((node) => nodes.some((other) => covers(other, node))).map((node) => node.dataset.nodeId);
}"""
_RENAME = """([path, newPath]) => {
    const store = app.extensionManager.workflow;
    return store.renameWorkflow(store.getWorkflowByPath(path), newPath);
}"""
_HAS_LINES = """(patterns) => Object.entries(patterns).every(([id, pattern]) => {
    const box = app.graph.getNodeById(id)?.widgets.find((widget) => widget.name === "outcome").element;
    return box?.isConnected && new RegExp(pattern).test(box.textContent);
})"""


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
    (base / "custom_nodes").mkdir()
    shutil.copy(CHECKOUT / "tests" / "support" / "slow_machine_nodes.py", base / "custom_nodes")
    shutil.copy(models.flux(), base / "models" / "diffusion_models" / SECOND_MODEL)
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
    errors = page.evaluate("id => app.lastNodeErrors[id].errors", budget)
    assert [error["extra_info"]["input_name"] for error in errors] == ["vram"]
    assert [each for each in comfy.errors if not re.search("/api/prompt .* 400|PromptExecutionError", each)] == []
    comfy.errors.clear()
    comfy.type_into(budget, "vram", vram)

    assert "spillway.snapshot" not in comfy.messages
    assert page.evaluate("app.graph.id").strip("0-"), "A reload would give it another id, and lose its lines."
    comfy.show_panel()
    expect(comfy.panel.get_by_text("No model runs on Spillway yet")).to_be_visible()
    comfy.run()
    expect(page.locator(".spillway-outcome")).to_have_text([OUTCOME] * 3)
    card = comfy.panel.locator(".spillway-models .spillway-card")
    expect(card.locator(".spillway-verdict")).to_have_text(re.compile(r"^Its step is bound by "))
    job = comfy.panel.locator(".spillway-job")
    expect(job.locator("ol li")).to_have_text(re.compile(rf"{re.escape(MODEL)}.*reading, .*computing, .*from\sdisk$"))
    expect(job.locator(".spillway-verdict")).to_have_text(re.compile(r"^Bound by (?!.*(lossless|int\d))"))
    expect(card).to_contain_text("Last run")
    expect(card.locator("h3")).to_have_text(MODEL)
    expect(card.locator(".spillway-settings dd")).to_have_text(
        [vram, "auto", "auto", "normal", "as stored", *[re.compile("MB")] * 3]
    )
    expect(card.locator(".spillway-run dd")).to_have_text(
        [re.compile(each) for each in (r"\d m?s", r"\d m?s", "MB", "B/s")]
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
    expect(page.locator(".spillway-outcome")).to_have_text([re.compile("^Freed. Ran with ")] * 3)

    before, freed = comfy.job(), {budget: "^Freed. Ran with "}
    comfy.give_name("Comfy.SaveWorkflow", "draft")
    comfy.give_name("Comfy.RenameWorkflow", "first")
    comfy.give_name("Comfy.SaveWorkflowAs", "second")
    expect_lines(comfy, freed)
    comfy.command("Comfy.DuplicateWorkflow")
    comfy.wait_for_tab("second (Copy)")
    expect_no_lines(comfy, [budget])
    saved = server.base_directory / "user" / "default" / "workflows" / "first.json"
    assert "resident" not in saved.read_text("utf-8")
    comfy.load()
    for name in ("first", "second"):
        comfy.switch_to(name)
        expect_lines(comfy, freed)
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
    expect(comfy.panel.locator(".spillway-empty li:visible")).to_have_text(["Run a workflow with this tab open."])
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
    dialog.get_by_role("switch", name=label).uncheck()
    expect(comfy.panel.get_by_label(label)).not_to_be_checked()
    page.screenshot(path=DEV / "screenshots" / "settings-dialog.png")
    page.keyboard.press("Escape")
    assert (saved()["all_models"], saved()["cache_limit"]) == (False, "90 GB")
    server.forget_models()


def with_loader(loader):
    readers = {key: node(STOCK_NODES[key]["class_type"], **STOCK_NODES[key]["inputs"], model=["5", 0]) for key in "13"}
    return STOCK_NODES | readers | {"5": loader}


def test_the_cache_is_shown_and_cleared(comfy, server):
    comfy.show_panel()
    cache = comfy.panel.locator(".spillway-cache")
    cache.get_by_role("button", name="Show cache").click()
    expect(cache).to_contain_text("The cache is empty.")
    server.forget_models()
    job = server.queue(with_loader(node("SpillwayLoadWithOffload", model_name=MODEL, weights="int8")))
    while not server.request(f"/history/{job}"):
        assert len(server.models()) <= 1 >= comfy.panel.locator(".spillway-models .spillway-card").count()
        time.sleep(0.1)
    expect(cache.locator("li")).to_have_text(re.compile(rf"^{re.escape(MODEL)}, int8\d+ MB, in use$"))
    cache.get_by_role("button", name="Clear cache").click()
    cache.get_by_role("button", name="Unload all models").click()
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
        assert "|" not in text, "The side panel clips a table."
        inputs = {each for names in info["input_order"].values() for each in names} - {"model", "clip_name3"}
        assert {each for each in inputs if f"`{each}`" not in text} == set()
    comfy.page.evaluate(_LOAD_IN_A_ROW, STOCK_NODES)
    comfy.search_and_add("Set VRAM Budget", 520, 300)
    comfy.page.get_by_test_id("info-button").click()
    expect(comfy.page.get_by_role("heading", name="Choosing a budget")).to_be_visible()
    assert comfy.page.locator(".markdown-content").evaluate("help => help.scrollWidth <= help.clientWidth")
    comfy.set("Comfy.RightSidePanel.IsOpen", False)
    comfy.errors[:] = [each for each in comfy.errors if "/en.md " not in each]  # It asks for a translation first.


@pytest.fixture
def vue_nodes(comfy):
    """The newer renderer, whose nodes are taller."""
    comfy.set("Comfy.VueNodes.Enabled", True)
    yield
    comfy.set("Comfy.VueNodes.Enabled", False)


@pytest.mark.usefixtures("vue_nodes")
def test_every_example_opens_from_the_templates_and_is_accepted(comfy, server):
    assert len(EXAMPLES) >= 6
    for example in EXAMPLES:
        nodes = [each for each in json.loads(example.read_text("utf-8"))["nodes"] if each["type"] != "MarkdownNote"]
        (note,) = (each for each in json.loads(example.read_text("utf-8"))["nodes"] if each not in nodes)
        for name in re.findall(r'"([\w.-]+\.(?:safetensors|gguf))"', json.dumps(nodes)):
            source = r"your own" if name.startswith("your_") else r"from \[[\w-]+\]\(https://"
            assert re.search(rf"`{re.escape(name)}` in `models/\w+`, {source}", note["widgets_values"][0])
        comfy.command("Comfy.BrowseTemplates")
        comfy.page.get_by_test_id(f"template-workflow-{example.stem}").click()
        comfy.wait_for_tab(example.stem)
        expect(comfy.page.locator(".lg-node")).to_have_count(len(nodes) + 1)
        assert comfy.page.locator(".lg-node").evaluate_all(_THOSE_COVERED) == [], example.stem
        job = comfy.job()
        assert {key: each["class_type"] for key, each in job.items()} == {
            str(each["id"]): each["type"] for each in nodes
        }
        assert server.request("/prompt", {"prompt": job})["node_errors"] == {}
    server.wait_for(lambda: server.request("/prompt")["exec_info"]["queue_remaining"] == 0)


def budgeted(vram="auto", keep_free="auto", ram="auto", steps=4, **slowness):
    """Node 6 is the budget. `slowness` is in MB/s, but for the pause."""
    # The page gives an input that such a job lacks the value of an earlier workflow's node of that id.
    job = with_loader(node("SpillwayLoadWithOffload", model_name=MODEL, weights="as stored", compute="as stock"))
    job["6"] = node("SpillwaySetVRAMBudget", model=["5", 0], vram=vram, keep_free=keep_free, ram=ram, **UNCHANGED)
    job["7"] = node("SlowMachine", latent=["2", 0], **{"link": 0, "staging": 0, "pause": 0} | slowness)
    job["3"]["inputs"] |= {"model": ["6", 0], "latent_image": ["7", 0], "steps": steps}
    return job


def opening(comfy, job):
    """As a workflow in a new tab, with our nodes in view."""
    comfy.page.mouse.move(700, 850)  # A tab under the pointer would open its preview.
    comfy.page.evaluate(_OPEN_AS_A_WORKFLOW, [job, str(uuid.uuid4())])


def run_to_its_end(comfy):
    with comfy.page.expect_response(re.compile("/api/prompt$")) as queued:
        comfy.run()
    job = queued.value.json()["prompt_id"]
    comfy.server.wait_for(lambda: comfy.server.request(f"/history/{job}"))


def expect_lines(comfy, patterns):
    """By node id."""
    comfy.page.wait_for_function(_HAS_LINES, arg=patterns)


def expect_no_lines(comfy, node_ids):
    """Nodes start without any, so this first has the page ask the server."""
    comfy.page.evaluate(f"async () => (await import('/extensions/{PACK}/outcomes.js')).refreshOutcomes()")
    expect_lines(comfy, dict.fromkeys(node_ids, "^$"))


def advice_of(comfy):
    return comfy.panel.locator(".spillway-job .spillway-verdict")


def press_apply(comfy):
    button = comfy.panel.get_by_role("button", name="Apply")
    expect(button).to_be_enabled()
    button.press("Enter")


def test_a_budget_that_is_too_small_is_blamed_and_apply_mends_it_in_one_undo_step(comfy, server):
    opening(comfy, budgeted(vram="0.1 MB", steps=1))
    comfy.show_panel()
    run_to_its_end(comfy)
    error = comfy.page.locator(".spillway-error")
    expect(error).to_contain_text("vram must be at least ")
    assert comfy.page.evaluate("app.lastExecutionError.node_id") == "6"
    least = error.inner_text().removeprefix("vram must be at least ")
    expect(advice_of(comfy)).to_contain_text(f"Set vram to {least}.")
    press_apply(comfy)
    expect_lines(comfy, {"6": "^Changed since its last run$"})
    comfy.command("Comfy.Undo")
    expect(error).to_be_visible()
    assert comfy.job()["6"]["inputs"]["vram"] == "0.1 MB"
    with comfy.page.expect_response("**/spillway/watch"):  # The panel then learns the job's new name.
        comfy.give_name("Comfy.SaveWorkflow", "too small")
    expect_lines(comfy, {"6": "^vram must be at least "})
    press_apply(comfy)
    assert comfy.job()["6"]["inputs"]["vram"] == least
    run_to_its_end(comfy)
    expect_lines(comfy, dict.fromkeys("56", "resident, .* streamed$"))


@pytest.mark.thorough
def test_keep_free_is_named_when_it_leaves_too_little(comfy):
    opening(comfy, budgeted(keep_free="100%"))
    comfy.show_panel()
    run_to_its_end(comfy)
    expect(comfy.page.locator(".spillway-error")).to_contain_text("keep_free must leave it")
    expect(advice_of(comfy)).to_have_text(re.compile("cannot run: keep_free of .*Set keep_free to auto"))


@pytest.mark.thorough
def test_lines_stay_with_their_own_workflow_and_say_when_they_no_longer_hold(comfy, server):
    page, ran = comfy.page, r"^[\d.]+ MB resident"
    own = {"5": ran, "6": "^Overridden by a later node$", "8": ran}
    job = budgeted(vram="1 GB", steps=1, pause=3)
    job["8"] = node("SpillwaySetVRAMBudget", **job["6"]["inputs"] | {"model": ["6", 0], "vram": "auto"})
    job["3"]["inputs"]["model"] = ["8", 0]
    opening(comfy, job)
    with page.expect_response(re.compile("outcomes/claim")):
        comfy.run()
    comfy.give_name("Comfy.SaveWorkflow", "saved while it ran")
    page.evaluate("app.loadGraphData(app.graph.serialize(), true, true, 'copy')")
    server.wait_for(lambda: server.request("/prompt")["exec_info"]["queue_remaining"] == 0)
    expect_no_lines(comfy, own)
    page.evaluate(_RENAME, ["workflows/saved while it ran.json", "workflows/renamed behind.json"])
    comfy.switch_to("renamed behind")
    expect_lines(comfy, own)

    page.evaluate("app.canvas.selectItems([app.graph.getNodeById(8)])")
    comfy.command("Comfy.Canvas.ToggleSelectedNodes.Bypass")
    page.keyboard.press("Shift")  # As after any key, the page notes the change.
    expect_lines(comfy, {"8": "^Not in use$"})
    comfy.command("Comfy.Undo")
    expect_lines(comfy, own)
    server.forget_models()
    expect_lines(comfy, {"8": "^Freed"})
    comfy.load()
    expect_lines(comfy, {"5": "^Freed. Ran with"})


@pytest.mark.thorough
def test_apply_adds_a_budget_in_a_subgraph_whose_line_then_shows(comfy):
    page, change = comfy.page, {"setting": "weights", "value": "lossless", "type": "MODEL"}
    opening(comfy, with_loader(node("UNETLoader", unet_name=MODEL, weight_dtype="default")))
    outer = page.evaluate("app.graph.convertToSubgraph(new Set([app.graph.getNodeById(5)])).node.id")
    page.keyboard.press("Shift")
    before = comfy.job()
    (loader,) = (key for key in before if ":" in key)
    # The CPU has no kernels to decode with, so nothing would advise this here.
    apply = f"async (change) => (await import('/extensions/{PACK}/apply.js')).apply(change)"
    page.evaluate(apply, change | {"after": loader})
    after = comfy.job()
    (added,) = after.keys() - before.keys()
    assert (after[added]["inputs"]["model"], after[added]["inputs"]["weights"]) == ([loader, 0], "lossless")
    assert after["1"]["inputs"]["model"] == after["3"]["inputs"]["model"] == [added, 0]
    for command, count in (("Comfy.Undo", 1), ("Comfy.Redo", 2)):
        comfy.command(command)
        page.wait_for_function(f"app.graph.getNodeById({outer})?.subgraph.nodes.length === {count}")
    run_to_its_end(comfy)
    page.evaluate("id => app.canvas.setGraph(app.graph.getNodeById(id).subgraph)", outer)
    expect(page.locator(".spillway-outcome")).to_contain_text("resident")
    page.evaluate("app.canvas.setGraph(app.rootGraph)")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("limit", "setting", "job"),
    [
        ("the link", "vram", budgeted(vram="20 MB", steps=6, link=20)),
        ("RAM", "v?ram", budgeted(vram="20 MB", ram="2 MB", steps=6, staging=20)),
    ],
)
def test_the_verdict_names_the_limit_and_its_advice_ends_the_waiting(comfy, server, limit, setting, job):
    server.forget_models()
    opening(comfy, job)
    comfy.show_panel()
    for _ in range(2):  # The first is bound by loading.
        run_to_its_end(comfy)
    expect(advice_of(comfy)).to_have_text(re.compile(rf"^Bound by {limit}: .*Set {setting} to .*stays the same"))
    card, (before,) = comfy.panel.locator(".spillway-models .spillway-card"), server.models()
    look_in_both_themes_and_narrow(comfy)
    if limit == "the link":
        expect(card.locator(".spillway-run dd").last).to_have_text(re.compile(r"^\d\d MB/s$"))
    if limit == "RAM":
        expect(card.locator(".spillway-settings dd").nth(2)).to_have_text("2.0 MB")
        assert card.locator("rect.spillway-cached").count() > card.locator("rect.spillway-ram").count()
    full_speed = card.locator("li", has_text="Full speed from").locator("b").inner_text().partition(",")[0]
    press_apply(comfy)
    run_to_its_end(comfy)
    assert server.models()[0]["waiting_seconds_per_step"] < 0.25 * before["waiting_seconds_per_step"]
    least = card.locator(".spillway-budgets span").first.inner_text()
    for vram in (full_speed, least):
        server.run(budgeted(vram=vram, steps=1))
    server.run(budgeted(vram=card.locator(".spillway-budgets span").last.inner_text(), steps=2))
    assert server.models()[0]["streamed_bytes_per_step"] == 0


@pytest.mark.thorough
def test_a_job_spent_in_stock_models_is_advised_the_switch(comfy, server):
    job = budgeted(steps=1, pause=6)
    job["8"] = node("UNETLoader", unet_name=SECOND_MODEL, weight_dtype="default")
    job["1"]["inputs"]["model"] = ["8", 0]
    server.run(job)
    comfy.show_panel()
    expect(advice_of(comfy)).to_have_text(re.compile("^Bound by other nodes: .*Turn on Use Spillway for all models"))
    press_apply(comfy)
    expect(comfy.panel.get_by_label("Use Spillway for all models")).to_be_checked()
    server.use_for_all_models(False)


@pytest.mark.thorough
def test_a_guiders_second_model_shows_as_running_and_in_the_timeline(comfy, server):
    if not server.request("/object_info/DualModelGuider"):
        pytest.skip("this ComfyUI has no such guider")
    conds = {"positive": ["1", 0], "negative": ["1", 0]}
    parts = {"noise": ["10", 0], "guider": ["9", 0], "sampler": ["11", 0], "sigmas": ["12", 0]}
    job = budgeted() | {
        "8": node("SpillwayLoadWithOffload", model_name=SECOND_MODEL, weights="as stored"),
        "9": node("DualModelGuider", model=["6", 0], model_negative=["8", 0], cfg=2, **conds),
        "10": node("RandomNoise", noise_seed=0),
        "11": node("KSamplerSelect", sampler_name="euler"),
        "12": node("BasicScheduler", model=["6", 0], scheduler="simple", steps=1000, denoise=1),
        "3": node("SamplerCustomAdvanced", latent_image=["7", 0], **parts),
    }
    server.forget_models()
    comfy.show_panel()
    server.queue(job)
    expect(comfy.panel.get_by_text(re.compile("^Model on .*, running$"))).to_have_count(2)
    server.request("/interrupt", {})
    job["12"]["inputs"]["steps"] = 2
    server.run(job)
    expect(comfy.panel.locator(".spillway-job ol li")).to_have_count(2)


@pytest.mark.thorough
@pytest.mark.usefixtures("vue_nodes")
def test_the_lines_show_with_the_other_node_renderer_and_are_no_input(comfy):
    try:
        opening(comfy, budgeted(steps=1))
        run_to_its_end(comfy)
        expect(comfy.page.locator(".spillway-outcome:visible")).to_have_text([re.compile("MB resident")] * 2)
        comfy.page.evaluate("app.canvas.selectItems([app.graph.getNodeById(6)])")
        comfy.set("Comfy.RightSidePanel.IsOpen", True)
        expect(comfy.page.get_by_test_id("properties-panel")).to_contain_text("keep_free")
        comfy.page.screenshot(path=DEV / "screenshots" / "vue-nodes.png")
        expect(comfy.page.get_by_text("outcome", exact=True)).to_have_count(0)
    finally:
        comfy.set("Comfy.RightSidePanel.IsOpen", False)


@pytest.mark.thorough
def test_the_doctor_gives_way_to_jobs_and_shows_its_report(comfy, server):
    comfy.show_panel()
    doctor = comfy.panel.locator(".spillway-doctor")
    button = doctor.get_by_role("button", name="Run the doctor")
    button.press("Enter")
    server.wait_for(psutil.Process(server.process.pid).children)
    job = server.queue(budgeted(steps=1, pause=5))
    expect(doctor).to_contain_text("stopped, since a job was queued")
    button.press("Enter")
    expect(doctor).to_contain_text("once the queue is empty")
    server.finished(job)
    button.press("Enter")
    expect(doctor.get_by_role("textbox")).to_have_value(re.compile(r"^Spillway doctor\n.*Nothing failed", re.DOTALL))
    expect(doctor.get_by_role("textbox")).to_be_in_viewport(ratio=0.9)
    doctor.get_by_role("button", name="Copy report").press("Enter")
    expect(doctor.get_by_role("status")).to_contain_text("Cop")
    comfy.page.screenshot(path=DEV / "screenshots" / "doctor.png")
    comfy.errors[:] = [each for each in comfy.errors if not re.search("spillway/doctor .* 409", each)]


def test_the_panel_says_when_the_server_is_gone(comfy, server):
    """It comes last, since it ends the server."""
    comfy.show_panel()
    server.queue(budgeted(steps=10000))
    running = comfy.panel.get_by_text(re.compile(", running$"))
    expect(running).to_be_visible()
    server.process.kill()
    expect(comfy.panel.get_by_role("alert")).to_contain_text("The server is gone")
    expect(running).to_be_hidden()
    comfy.page.goto("about:blank")
    comfy.errors.clear()  # Every request has failed since.
