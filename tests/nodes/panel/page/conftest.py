"""One server and one browser for the whole folder, since they are slow to start."""

import re
import shutil

import pytest
from page_support import PACK, ComfyPage, launch
from playwright.sync_api import sync_playwright

from testbed.paths import CHECKOUT


@pytest.fixture(scope="package")
def server(tmp_path_factory, models):
    """The examples' files are empty, which is enough for ComfyUI to accept them."""
    # With this folder named, pytest imports this file before ComfyUI, which must be the first to import torch.
    from comfy_support import server_with_its_own_cache
    from page_workflows import EXAMPLES, MODEL, SECOND_MODEL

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
    # Only on the CPU can the slow machine's node hold up a copy.
    with server_with_its_own_cache(base, "--cpu", pack=PACK) as started:
        yield started


@pytest.fixture(scope="package")
def opened(server):
    with sync_playwright() as playwright, launch(playwright) as browser:
        yield ComfyPage(browser, server)


@pytest.fixture
def comfy(opened):
    opened.show_panel(False)
    yield opened
    errors, opened.errors = opened.errors, []
    assert errors == []


@pytest.fixture
def vue_nodes(comfy):
    """The newer renderer, whose nodes are taller."""
    comfy.set("Comfy.VueNodes.Enabled", True)
    yield
    comfy.set("Comfy.VueNodes.Enabled", False)
