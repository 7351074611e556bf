"""The nodes' help pages and the example workflows."""

import json
import re

import pytest
from page_workflows import (
    EXAMPLES,
    LOAD_IN_A_ROW,
    STOCK_NODES,
)
from playwright.sync_api import expect

from testbed.paths import CHECKOUT

_THOSE_COVERED = """(nodes) => {
    const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
    const covers = (a, b) => a !== b && meet(a.getBoundingClientRect(), b.getBoundingClientRect());
    return nodes.filter((node) => nodes.some((other) => covers(other, node))).map((node) => node.dataset.nodeId);
}"""


def test_every_node_has_a_help_page_that_names_its_inputs(comfy, server):
    ours = {name: info for name, info in server.request("/object_info").items() if info["category"] == "spillway"}
    assert {path.stem for path in (CHECKOUT / "web" / "docs").iterdir()} == set(ours)
    for name, info in ours.items():
        text = (CHECKOUT / "web" / "docs" / f"{name}.md").read_text("utf-8")
        assert "|" not in text, "The side panel clips a table."
        inputs = {each for names in info["input_order"].values() for each in names} - {"model", "clip_name3"}
        assert {each for each in inputs if f"`{each}`" not in text} == set()
    comfy.page.evaluate(LOAD_IN_A_ROW, STOCK_NODES)
    comfy.search_and_add("Set VRAM Budget", 520, 300)
    comfy.set("Comfy.RightSidePanel.IsOpen", True)
    comfy.page.get_by_role("tab", name="Info").click()
    help_page = comfy.page.get_by_role("heading", name="Choosing a budget").locator("..")
    expect(help_page).to_be_visible()
    assert help_page.evaluate("help => help.scrollWidth <= help.clientWidth")
    comfy.set("Comfy.RightSidePanel.IsOpen", False)
    comfy.errors[:] = [each for each in comfy.errors if "/en.md " not in each]  # It asks for a translation first.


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
