"""A checkpoint that changes while its model is loaded."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time

import changing_files
import comfy.sd
import pytest
import safetensors.torch
import torch
from changing_files import CASES, CHANGES
from comfy_support import LAYER, load_ours, sample
from core_support import make_stack, size_of
from ram_support import settle

from spillway.nodes.comfyui.loading.files import blaming, read_model_file
from spillway.nodes.comfyui.loading.no_copy import loading_without_copies
from spillway.offload_core import CheckpointError, offload
from spillway.offload_core.base.sizes import GIB
from spillway.offload_core.base.system_ram import Ram, headroom
from spillway.offload_core.files import checkpoint, file_map
from spillway.offload_core.files.checkpoint import open_checkpoint
from spillway.offload_core.ram import share
from testbed.paths import copy_pack

not_on_windows = pytest.mark.skipif(sys.platform == "win32", reason="Windows lets nobody shorten a mapped file")
not_replaced_on_windows = pytest.mark.skipif(sys.platform == "win32", reason="Windows replaces no file that is open")
CUT_SHORT = pytest.param("cut short", marks=not_on_windows)
REPLACED = pytest.param("replaced", marks=not_replaced_on_windows)


def change(path, how, other):
    if how == "cut short":
        os.truncate(path, 100)
    elif how == "replaced":
        path.with_suffix(".new").write_bytes(other)
        path.with_suffix(".new").replace(path)
    else:
        before = path.stat()
        with path.open("r+b") as file:
            file.write(other)
        if how == "overwritten, its date kept":
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        elif how == "moved and overwritten":
            path.rename(path.with_suffix(".old"))


@pytest.mark.parametrize("route", ["direct", "staged"])
@pytest.mark.parametrize(
    "how", [CUT_SHORT, REPLACED, "overwritten", "overwritten, its date kept", "moved and overwritten"]
)
def test_every_way_to_the_weights_refuses_a_changed_file(mapped, device, tmp_path, monkeypatch, route, how):
    monkeypatch.setenv("SPILLWAY_HOST_ROUTE", route)
    model, twin, x = mapped
    handle = offload(model, device, vram=size_of(twin) // 2)
    settle(handle, *mapped)
    change(tmp_path / "stack.safetensors", how, safetensors.torch.save(make_stack(device, seed=1)[0].state_dict()))
    for use in (lambda: model(x), lambda: model.blocks[3].up(x), lambda: model.blocks[3].up.weight.sum()):
        with pytest.raises(CheckpointError, match=r"stack\.safetensors has been changed or replaced"):
            use()
    handle.free_ram()
    handle.release()


@pytest.mark.parametrize("how", ["moved", "deleted"])
def test_a_file_that_is_only_moved_or_deleted_still_serves(mapped, device, tmp_path, monkeypatch, how):
    monkeypatch.setattr(share, "system_ram", lambda: Ram(4 * GIB, headroom(4 * GIB) + size_of(mapped[1]) // 2))
    monkeypatch.setattr(share, "_only_for_cache", lambda *_: 0)
    handle, path = offload(mapped[0], device, vram=size_of(mapped[1]) // 4), tmp_path / "stack.safetensors"
    if how == "moved":
        path.rename(tmp_path / "elsewhere")
    else:
        path.unlink()
    assert settle(handle, *mapped).disk_bytes_per_step > 0


@not_on_windows
def test_a_file_cut_short_inside_a_staged_step_is_an_error(mapped, device, tmp_path, monkeypatch):
    monkeypatch.setenv("SPILLWAY_HOST_ROUTE", "staged")
    model, twin, x = mapped
    offload(model, device, vram=size_of(twin) // 4)
    model.blocks[1].register_forward_pre_hook(lambda *_: os.truncate(tmp_path / "stack.safetensors", 100))
    with pytest.raises(CheckpointError, match="has been changed"):
        model(x)


@not_on_windows
def test_a_model_that_comfyui_kept_is_refused_and_a_new_one_loads(models, tmp_path):
    path = shutil.copy(models.flux(), tmp_path / "flux.safetensors")
    ours = load_ours(path)
    expected = sample(ours)
    os.truncate(path, 100)
    for use in (lambda: sample(ours), lambda: ours.get_key_patches()[f"{LAYER}.weight"][0][0].sum()):
        with pytest.raises(CheckpointError, match="queue the job again"):
            use()
    shutil.copy(models.flux(), path)
    assert torch.equal(sample(load_ours(path)), expected)


def test_fault_15_when_only_the_drivers_view_cannot_be_mapped_pinned_copies_serve(mapped, driver, device, monkeypatch):
    def out_of_addresses(descriptor, nbytes):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    monkeypatch.setattr(file_map, "LinkView", out_of_addresses)
    report = settle(offload(mapped[0], device, vram=size_of(mapped[1]) // 2), *mapped)
    assert driver.bytes_locked(in_file=False) == report.streamed_bytes_per_step


@not_on_windows
def test_fault_c3_no_change_at_any_moment_ends_the_process_and_other_faults_still_do(device, tmp_path):
    copy_pack(tmp_path / "spillway")
    program = [sys.executable, changing_files.__file__, device.type]
    environment = {**os.environ, "PYTHONPATH": str(tmp_path), "PYTHONFAULTHANDLER": ""}
    done = subprocess.run(program, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    endings = dict(line.split(": ", 1) for line in done.stdout.splitlines())
    for case in (f"{name}, {change.__name__}" for name in CASES for change in CHANGES):
        assert "model.safetensors has been changed" in endings.pop(case)
    assert endings == {
        "foreign, alone": f"{signal.SIGBUS.value} False",
        "foreign, sent": f"{signal.SIGBUS.value} False",
        "foreign, faulthandler before": f"{signal.SIGBUS.value} True",
        "foreign, faulthandler between": f"{signal.SIGBUS.value} True",
        "afterwards": "True",
    }


@not_on_windows
@pytest.mark.parametrize("stored_as", ["bf16", "float8_e4m3fn"])
def test_fault_c3_a_file_cut_short_under_comfyuis_own_loader(models, tmp_path, stored_as):
    path = shutil.copy(models.flux(stored_as), tmp_path / "flux.safetensors")
    tensors = read_model_file(str(path)).tensors
    with (
        pytest.raises(CheckpointError, match=r"flux\.safetensors has been changed"),
        blaming("flux", "a diffusion model", tensors),
        loading_without_copies(),
    ):
        os.truncate(path, 100)
        comfy.sd.load_diffusion_model_state_dict(tensors)


def test_fault_c3_a_file_overwritten_between_its_header_and_its_map(tmp_path, monkeypatch):
    path, map_file = tmp_path / "model.safetensors", checkpoint.map_file
    safetensors.torch.save_file({"old": torch.ones(8)}, path)
    other = safetensors.torch.save({"new": torch.zeros(80)})
    monkeypatch.setattr(checkpoint, "map_file", lambda *given: change(path, "overwritten", other) or map_file(*given))
    with pytest.raises(CheckpointError, match=r"model\.safetensors has been changed"):
        open_checkpoint(path)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows moves no file that Python has open, as this test does")
@pytest.mark.parametrize("earlier", ["nothing", "replaced", "moved", "moved and deleted", "its folder moved"])
def test_fault_c3_a_replaceable_file_serves_until_it_is_itself_rewritten(tmp_path, earlier):
    (tmp_path / "folder").mkdir()
    path = tmp_path / "folder" / "model.safetensors"
    safetensors.torch.save_file({"values": torch.ones(8)}, path)
    values, before = open_checkpoint(path, replaceable=True).tensors["values"], path.stat()
    opened = file_map.locate(values).file_map
    with path.open("r+b", buffering=0) as file:
        if earlier == "replaced":
            change(path, "replaced", b"other")
        elif earlier == "its folder moved":
            path.parent.rename(tmp_path / "elsewhere")
        elif earlier != "nothing":
            path = path.rename(tmp_path / "elsewhere")
        opened.require_unchanged()
        if earlier == "moved and deleted":
            path.unlink()
        opened.require_unchanged()
        time.sleep(0.02)  # Older kernels give files a coarse time.
        file.write(b"\1")
        os.utime(file.fileno(), ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(CheckpointError, match="has been changed"):
        opened.require_unchanged()
