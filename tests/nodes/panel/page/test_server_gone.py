"""This file's name must sort last, since its test ends the folder's server."""

import re

from page_workflows import (
    budgeted,
)
from playwright.sync_api import expect


def test_the_panel_says_when_the_server_is_gone(comfy, server):
    comfy.show_panel()
    server.queue(budgeted(steps=10000))
    running = comfy.panel.get_by_text(re.compile(", running$"))
    expect(running).to_be_visible()
    server.process.kill()
    expect(comfy.panel.get_by_role("alert")).to_contain_text("The server is gone")
    expect(running).to_be_hidden()
    comfy.page.goto("about:blank")
    comfy.errors.clear()  # Every request has failed since.
