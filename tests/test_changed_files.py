"""A checkpoint that changes while its model is loaded."""

import errno
import os
import shutil
import sys

import pytest
import safetensors.torch
import torch
from comfy_support import load_ours, sample
from core_support import make_stack, size_of
from ram_support import settle

from spillway.offload_core import CheckpointError, file_map, offload

not_on_windows = pytest.mark.skipif(sys.platform == "win32", reason="Windows does not let a mapped file change")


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


@not_on_windows
@pytest.mark.parametrize("route", ["direct", "staged"])
@pytest.mark.parametrize(
    "how", ["cut short", "replaced", "overwritten", "overwritten, its date kept", "moved and overwritten"]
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


@not_on_windows
@pytest.mark.parametrize("how", ["moved", "deleted"])
def test_a_file_that_is_only_moved_or_deleted_still_serves(mapped, device, tmp_path, container, how):
    container.leave_for_weights(size_of(mapped[1]) // 2)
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
    for use in (lambda: sample(ours), lambda: ours.get_key_patches()):
        with pytest.raises(CheckpointError, match="queue the job again"):
            use()
    shutil.copy(models.flux(), path)
    assert torch.equal(sample(load_ours(path)), expected)


def test_fault_15_when_only_the_drivers_view_cannot_be_mapped_pinned_copies_serve(mapped, driver, device, monkeypatch):
    def out_of_addresses(descriptor):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    monkeypatch.setattr(file_map, "LinkView", out_of_addresses)
    report = settle(offload(mapped[0], device, vram=size_of(mapped[1]) // 2), *mapped)
    assert driver.bytes_locked(in_file=False) == report.streamed_bytes_per_step
