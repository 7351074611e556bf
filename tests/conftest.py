"""Starts a real ComfyUI in this process. SPILLWAY_TEST_FLAGS adds launch flags, such as --disable-dynamic-vram."""

import ctypes
import gc
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from quick_run import kept_when_quick

from testbed.in_process import import_checkout, start_comfyui
from testbed.paths import CHECKOUT

# Both have folders whose names would shadow ComfyUI's `nodes` and Hugging Face's `kernels`.
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() not in (CHECKOUT, CHECKOUT / "tests")]
children = str(CHECKOUT / "tests" / "support" / "children")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), children]))
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  Its workers would starve beside other tests.
BASE_DIRECTORY = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
COMFYUI_STREAMS = []  # They would close pytest's if they were dropped.
SHARED_PROCESSES = {"running_server", "batches"}
SLOWEST_FIRST = ("batch", "project", "nodes", "kernels", "offload_core", "system")
IS_WINE = sys.platform == "win32" and hasattr(ctypes.windll.ntdll, "wine_get_version")
# By the name of a folder, a file or a test.
NOT_UNDER_WINE = {
    "test_addresses_are_free_and_pages_are_really_taken_and_returned": "Wine takes RAM for every reserved page",
    "test_batch_ray": "Ray does not start under Wine",
    "test_install": "the Wine set-up has no git",
    "page": "the Wine set-up has no browser",
}

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out thorough tests, and most crossings of parameters")


def pytest_sessionstart(session):
    plugins = session.config.pluginmanager
    if plugins.has_plugin("dsession"):  # With -n, this process only hands out the tests.
        return
    gc.disable()
    capture = plugins.getplugin("capturemanager")
    capture.resume_global_capture()  # ComfyUI's log keeps the streams that it finds.
    streams = sys.stdout, sys.stderr
    try:
        start_comfyui(Path(BASE_DIRECTORY.name), os.environ.get("SPILLWAY_TEST_FLAGS", "").split())
    finally:
        COMFYUI_STREAMS.extend([sys.stdout, sys.stderr])
        sys.stdout, sys.stderr = streams
        capture.suspend_global_capture()
    import_checkout()
    spend_first_attention_call()


def spend_first_attention_call():
    """On Hopper torch sends it to another kernel, so whichever test sampled first could not repeat its result."""
    import comfy.ops
    import torch

    if torch.cuda.is_available():
        comfy.ops.scaled_dot_product_attention(*torch.zeros(3, 1, 1, 8, 64, dtype=torch.float16, device="cuda"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """With `--dist loadgroup`, one worker has the server and the batches, and the short files fill up the end."""
    if config.getoption("quick"):
        kept = kept_when_quick(items)
        config.hook.pytest_deselected(items=[*{*items}.difference(kept)])
        items[:] = kept
    if not hasattr(config, "workerinput"):
        return

    def group(item):
        if SHARED_PROCESSES.intersection(item.fixturenames):
            return "servers"
        return "page" if item.path.parent.name == "page" else item.path.stem

    def rank(item):
        folder = item.nodeid.partition("/")[0]
        return group(item) != "servers", (*SLOWEST_FIRST, folder).index(folder)

    items.sort(key=rank)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)))


def pytest_collection_finish():
    """All that was imported would otherwise be searched for garbage before every test."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(200_000)
    gc.enable()


def pytest_itemcollected(item):
    """A mark, since skipping in the fixture would set up the others first."""
    import torch

    for name in (item.path.parent.name, item.path.stem, item.originalname):
        if IS_WINE and name in NOT_UNDER_WINE:
            item.add_marker(pytest.mark.skipif(True, reason=NOT_UNDER_WINE[name]))
    if hasattr(item, "callspec") and item.callspec.params.get("device") == "cuda":
        item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"))


@pytest.fixture(scope="module", autouse=True)
def earlier_files_objects_frozen():
    """What they imported or cached would otherwise be searched too."""
    drop_models()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_models_left_over():
    """Arbiters are shared by the process, so one test's models must be gone before the next."""
    drop_models()


def drop_models():
    import comfy.model_management

    comfy.model_management.unload_all_models()
    comfy.model_management.interrupt_current_processing(False)
    gc.collect()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    import torch

    return torch.empty(0, device=request.param).device


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    from comfy_support import ModelFiles

    return ModelFiles(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def running_server(tmp_path_factory, models):
    from comfy_support import SERVED_FLUX, server_with_its_own_cache

    base = tmp_path_factory.mktemp("server")
    folder = base / "models" / "diffusion_models"
    folder.mkdir(parents=True)
    (base / "models" / "loras").mkdir()
    shutil.copy(models.flux(), folder / SERVED_FLUX)
    (folder / "short.safetensors").write_bytes(models.flux().read_bytes()[:-1024])
    shutil.copy(models.write("lora", models.lora().items()), base / "models" / "loras")
    with server_with_its_own_cache(base) as server:
        yield server


@pytest.fixture(autouse=True)
def spill_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SPILLWAY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "spill"


@pytest.fixture
def shared_cache(spill_folder, models, monkeypatch):
    """For tests that leave the cache alone, so that each model is encoded once."""
    monkeypatch.setenv("SPILLWAY_CACHE_DIR", str(models.folder / "cache"))


@pytest.fixture
def driver(monkeypatch, device):
    from ram_support import Driver

    return Driver(monkeypatch, device)


@pytest.fixture
def mapped(tmp_path, device):
    """A model whose weights lie in a file, its resident twin, and an input."""
    from ram_support import stack_on_file

    return stack_on_file(tmp_path / "stack.safetensors", device)


@pytest.fixture
def container(monkeypatch, tmp_path):
    from ram_support import Container

    if sys.platform != "linux":
        pytest.skip("control groups are Linux's")
    return Container(monkeypatch, tmp_path / "groups")


@pytest.fixture(scope="session")
def batches(tmp_path_factory, models):
    from batch_support import Batches

    return Batches(tmp_path_factory.mktemp("batches"), models)
