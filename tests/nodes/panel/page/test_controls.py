"""The panel's cards, settings and buttons, from a user's first workflow on."""

import re
import time

import psutil
import pytest
from page_workflows import (
    LOAD_IN_A_ROW,
    MODEL,
    SECOND_MODEL,
    STOCK_NODES,
    budgeted,
    expect_lines,
    expect_no_lines,
    look_in_both_themes_and_narrow,
    with_loader,
)
from playwright.sync_api import expect

from spillway.offload_core.base.sizes import MIB
from testbed.jobs import node
from testbed.paths import DEV

OUTCOME = re.compile(r"^[\d.]+ MB resident, [\d.]+ MB streamed$")
ONE_PICTURE = {"width": 16, "height": 16, "batch_size": 1, "color": 0}
SAVED_LATENT = {"samples": ["8", 0], "filename_prefix": "pixels"}


def build(comfy, vram):
    """Returns the budget node's id."""
    comfy.page.evaluate(LOAD_IN_A_ROW, STOCK_NODES)
    titles = "Load With Offload", "Set VRAM Budget", "Prioritize Model"
    loader, budget, priority = (
        comfy.search_and_add(title, 520 + 340 * index, 200) for index, title in enumerate(titles)
    )
    for source, target in ((loader, budget), (budget, priority), (priority, "3"), (loader, "1")):
        comfy.wire(source, target, "model")
    comfy.type_into(budget, "vram", vram)
    return budget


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
    page.evaluate(LOAD_IN_A_ROW, job)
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
