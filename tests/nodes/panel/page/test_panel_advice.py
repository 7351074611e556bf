"""The verdict on a job, its advice, and the Apply button."""

import contextlib
import re

import pytest
from page_support import PACK
from page_workflows import (
    MODEL,
    SECOND_MODEL,
    budgeted,
    expect_lines,
    look_in_both_themes_and_narrow,
    opening,
    run_to_its_end,
    with_loader,
)
from playwright.sync_api import expect

from testbed.jobs import node


def advice_of(comfy):
    return comfy.panel.locator(".spillway-job .spillway-verdict")


def press_apply(comfy):
    button = comfy.panel.get_by_role("button", name="Apply")
    expect(button).to_be_enabled()
    button.press("Enter")


@contextlib.contextmanager
def server_unaware_of_new_names(comfy):
    """The page sends them in turn, so holding the first holds all."""
    held = []
    comfy.page.route("**/spillway/outcomes/copy", lambda route: held.append(route), times=1)
    try:
        yield
        assert held
    finally:
        for route in held:
            route.continue_()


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
    with server_unaware_of_new_names(comfy):
        for command, name in (("Comfy.SaveWorkflow", "too small"), ("Comfy.SaveWorkflowAs", "mended")):
            comfy.give_name(command, name)
        press_apply(comfy)
        assert comfy.job()["6"]["inputs"]["vram"] == least
    comfy.switch_to("too small")
    expect_lines(comfy, {"6": "^vram must be at least "})
    comfy.command("Comfy.DuplicateWorkflow")
    expect(comfy.panel.get_by_text("That job came from another workflow.")).to_be_visible()
    comfy.switch_to("mended")
    expect(comfy.panel.get_by_text("Applied. Run the workflow again.")).to_be_visible()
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
def test_the_verdict_names_the_limit_and_its_advice_cuts_the_slow_bytes(comfy, server, limit, setting, job):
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
    slow_bytes = "streamed_bytes_per_step" if limit == "the link" else "staged_bytes_per_step"
    assert server.models()[0][slow_bytes] < 0.25 * before[slow_bytes]
    least = card.locator(".spillway-budgets span").first.inner_text()
    for vram in (full_speed, least):
        server.run(budgeted(vram=vram, steps=1))
    server.run(budgeted(vram=card.locator(".spillway-budgets span").last.inner_text(), steps=2))
    assert server.models()[0]["streamed_bytes_per_step"] == 0


@pytest.mark.thorough
def test_the_advice_stays_while_the_next_job_runs(comfy, server):
    server.forget_models()
    comfy.show_panel()
    for _ in range(2):  # The first is bound by loading.
        server.run(budgeted(vram="20 MB", steps=3, link=10))
    advice = re.compile(r"^Bound by the link: .*Set vram to ", re.DOTALL)
    expect(advice_of(comfy)).to_have_text(advice)
    server.queue(budgeted(vram="20 MB", steps=1000, link=10))
    try:
        expect(comfy.panel.locator(".spillway-models .spillway-card")).to_contain_text(", running")
        assert advice.search(advice_of(comfy).inner_text())
    finally:
        server.request("/interrupt", {})
        server.wait_for(lambda: server.request("/prompt")["exec_info"]["queue_remaining"] == 0)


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
