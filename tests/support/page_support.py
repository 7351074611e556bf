"""ComfyUI's own page, driven as a user drives it."""

import json
import re

from playwright.sync_api import expect

from testbed.browsers import installed_chromium

PACK = "spillway"
_SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Minimap.Visible": False,
    "Comfy.Graph.CanvasInfo": False,
    "Comfy.Pointer.DoubleClickTime": 1000,  # A busy machine can take over the default 300 ms between two presses.
}
_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
# The page logs these without the pack too: a new user has no files or default models, the host has no templates,
# and the page's own calls to other hosts are refused.
_STOCK_ERRORS = re.compile(
    r"(/user\.css|/api/userdata\S*|/api/default_workflow|/templates/\w+\.json) .* 404"
    r"|missingModelDownload.*/Comfy-Org/z_image_turbo/"
    r"|/assets/(useFeatureFlags|vendor-sentry)-.* Content Security Policy"
    r"|ComfyApp graph accessed before initialization"
    r"|Error loading (fuse options|core workflow templates)"
)
_ON_SCREEN = """([id, name, isOutput]) => {
    const node = app.graph.getNodeById(id), box = app.canvas.canvas.getBoundingClientRect();
    const widget = !isOutput && node.widgets?.find((each) => each.name === name);
    const [x, y] = app.canvas.ds.convertOffsetToCanvas(
        widget ? [node.pos[0] + node.size[0] / 2, node.pos[1] + widget.last_y + 10]
        : isOutput ? node.getOutputPos(0) : node.getInputPos(node.findInputSlot(name)));
    return [box.x + x, box.y + y];
}"""

expect.set_options(timeout=60_000)


def launch(playwright):
    return playwright.chromium.launch(executable_path=installed_chromium(), args=_OFFLINE)


class ComfyPage:
    def __init__(self, browser, server, width=1400, height=900):
        self.server, self.errors, self.messages = server, [], []
        self.page = page = browser.new_page(viewport={"width": width, "height": height}, reduced_motion="reduce")
        page.set_default_timeout(60_000)
        page.route(re.compile(f"^(?!{re.escape(server.url)}/)"), lambda route: route.abort())
        page.on("console", self._note_line)
        page.on("pageerror", lambda error: self.errors.append(error.stack))
        page.on("websocket", lambda socket: socket.on("framereceived", self._note_frame))
        self.tab, self.panel = page.get_by_label("Spillway: memory and speed"), page.locator(".spillway-panel")
        server.request("/settings", _SETTINGS)
        self.load()

    def load(self):
        self.page.goto(self.server.url)
        self.tab.wait_for()
        self.page.wait_for_function("app.extensionManager.workflow.activeWorkflow && !app.extensionManager.spinner")

    def command(self, name):
        self.page.evaluate("name => { app.extensionManager.command.execute(name) }", name)

    def set(self, setting, value):
        self.page.evaluate("([key, value]) => app.extensionManager.setting.set(key, value)", [setting, value])

    def give_name(self, command, name):
        """For a command that saves or renames the workflow."""
        self.command(command)
        self.page.get_by_role("dialog").get_by_role("textbox").fill(name)
        self.page.keyboard.press("Enter")
        self.wait_for_tab(name)
        self.page.wait_for_function("app.extensionManager.workflow.activeWorkflow.isPersisted")
        self.page.get_by_role("dialog").wait_for(state="hidden")

    def switch_to(self, name):
        self.page.locator(".workflow-tabs").get_by_text(name, exact=True).click()
        self.wait_for_tab(name)

    def wait_for_tab(self, name):
        self.page.wait_for_function("name => app.extensionManager.workflow.activeWorkflow.filename === name", arg=name)

    def show_panel(self, shown=True):
        if self.panel.is_visible() != shown:
            self.tab.click()
        expect(self.panel).to_be_visible(visible=shown)

    def job(self):
        """What Run would queue."""
        return self.page.evaluate("async () => (await app.graphToPrompt()).output")

    def run(self):
        self.page.get_by_test_id("queue-button").click()

    def search_and_add(self, title, x, y):
        """Returns the new node's id."""
        page, count = self.page, self.page.evaluate("app.graph.nodes.length")
        page.mouse.dblclick(x, y, delay=10)  # The canvas ignores a second press with the first one's timestamp.
        page.get_by_role("combobox", name="Add a node").fill(title)
        expect(page.get_by_role("option").first).to_contain_text(title)
        page.keyboard.press("Enter")
        page.wait_for_function("count => app.graph.nodes.length > count", arg=count)
        page.get_by_role("dialog").wait_for(state="hidden")
        page.mouse.click(x, y)  # Until then the node follows the pointer.
        return page.evaluate("app.graph.nodes.at(-1).id")

    def wire(self, source, target, input_name):
        mouse = self.page.mouse
        mouse.move(*self._on_screen(source, None, is_output=True))
        mouse.down()
        mouse.move(*self._on_screen(target, input_name), steps=3)
        mouse.up()

    def type_into(self, node_id, widget, text):
        self.page.mouse.click(*self._on_screen(node_id, widget))
        field = self.page.locator(".graphdialog input")
        field.fill(text)
        field.press("Enter")

    def _on_screen(self, node_id, name, is_output=False):
        self.page.evaluate("app.canvas.draw(true, true)")
        return self.page.evaluate(_ON_SCREEN, [node_id, name, is_output])

    def _note_line(self, line):
        text = f"{line.location['url']} {line.text}"
        if line.type == "error" and not _STOCK_ERRORS.search(text):
            self.errors.append(text)

    def _note_frame(self, frame):
        if isinstance(frame, str):
            self.messages.append(json.loads(frame)["type"])
