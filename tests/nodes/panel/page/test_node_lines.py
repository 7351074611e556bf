"""The lines on nodes that say what their last run did."""

import re

import pytest
from page_workflows import budgeted, expect_lines, expect_no_lines, opening, run_to_its_end
from playwright.sync_api import expect

from testbed.jobs import node
from testbed.paths import DEV

_RENAME = """([path, newPath]) => {
    const store = app.extensionManager.workflow;
    return store.renameWorkflow(store.getWorkflowByPath(path), newPath);
}"""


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
