"""ComfyUI's own page, driven as a user drives it."""

import json

from playwright.sync_api import expect

PACK = "spillway"
# Without these the page opens on its template browser.
SETTINGS = {"Comfy.TutorialCompleted": True}
_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

expect.set_options(timeout=60_000)


def launch(playwright, executable):
    return playwright.chromium.launch(executable_path=executable, args=_OFFLINE)


class ComfyPage:
    def __init__(self, browser, server, width=1400, height=1000):
        self.server, self.errors, self.messages = server, [], []
        self.page = page = browser.new_page(viewport={"width": width, "height": height}, reduced_motion="reduce")
        page.set_default_timeout(60_000)
        page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        page.on("console", lambda line: line.type == "error" and self.errors.append((line.location["url"], line.text)))
        page.on("pageerror", lambda error: self.errors.append(("", error.stack)))
        page.on("websocket", lambda socket: socket.on("framereceived", self._note))
        self.panel = page.locator(".spillway-panel")
        server.request("/settings", SETTINGS)
        self.load()

    def _note(self, frame):
        if isinstance(frame, str):
            self.messages.append(json.loads(frame)["type"])

    def load(self):
        self.page.goto(self.server.url)
        self.tab.wait_for()
        self.page.wait_for_function(
            "window.app?.extensionManager.workflow.activeWorkflow && !app.extensionManager.spinner"
        )

    @property
    def tab(self):
        return self.page.locator(".spillway-tab-button")

    def command(self, name):
        self.page.evaluate("name => app.extensionManager.command.execute(name)", name)

    def set(self, setting, value):
        self.page.evaluate("([key, value]) => app.extensionManager.setting.set(key, value)", [setting, value])
