"""The workflows that the page's tests open, and what those tests look for."""

import os
import re
import uuid

from page_support import PACK

from testbed.jobs import node
from testbed.paths import CHECKOUT, DEV

# It sorts first, and so is a new loader's choice. Windows allows no angle brackets.
MODEL = "&amp; 日本語.safetensors" if os.name == "nt" else "<img src=x onerror=alert(1)> &amp; 日本語.safetensors"
SECOND_MODEL = "second.safetensors"
EXAMPLES = sorted((CHECKOUT / "example_workflows").glob("*.json"))
SAMPLER = {"seed": 0, "steps": 4, "cfg": 1, "sampler_name": "euler", "scheduler": "simple", "denoise": 1}
STOCK_NODES = {
    "1": node("RandomConditioning", seed=0, tokens=8),
    "2": node("EmptySD3LatentImage", width=32, height=32, batch_size=1),
    "3": node("KSampler", positive=["1", 0], negative=["1", 0], latent_image=["2", 0], **SAMPLER),
    "4": node("SaveLatent", samples=["3", 0], filename_prefix="page"),
}
UNCHANGED = {"weights": "unchanged", "compute": "unchanged"}
LOAD_IN_A_ROW = """async (job) => {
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
_HAS_LINES = """(patterns) => Object.entries(patterns).every(([id, pattern]) => {
    const box = app.graph.getNodeById(id)?.widgets.find((widget) => widget.name === "outcome").element;
    return box?.isConnected && new RegExp(pattern).test(box.textContent);
})"""


def with_loader(loader):
    readers = {key: node(STOCK_NODES[key]["class_type"], **STOCK_NODES[key]["inputs"], model=["5", 0]) for key in "13"}
    return STOCK_NODES | readers | {"5": loader}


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
