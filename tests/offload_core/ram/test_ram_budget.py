"""What `ram` caps, what `auto` follows, and where the weights beyond it are read from."""

import gc
import hashlib
import os
import sys
import time
import weakref

import comfy.model_management
import psutil
import pytest
import torch
from comfy_support import DEVICE, at_residency, load_ours, load_stock, report, sample, with_budget, with_lora
from core_support import make_stack, size_of
from ram_support import Container, Driver, settle, stack_on_file, watch_reads

from spillway.offload_core import SpillError, offload
from spillway.offload_core.base.sizes import GIB, MIB
from spillway.offload_core.base.system_ram import headroom, system_ram
from spillway.offload_core.files.file_map import locate
from spillway.offload_core.ram import pressure, share
from testbed import checkpoints

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's control groups and disk counters")


def drop_from_cache(path):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_from_disk():
    return psutil.Process().io_counters().read_bytes


@pytest.mark.parametrize("route", ["direct", "pinned", "staged"])
def test_ram_caps_what_is_locked_at_every_moment(mapped, driver, device, monkeypatch, route):
    monkeypatch.setenv("SPILLWAY_HOST_ROUTE", route)
    size = size_of(mapped[1])
    handle = offload(mapped[0], device, vram=size // 2, ram=size // 3)
    for vram, ram in ((size // 2, size // 3), (size // 4, size // 3), (size // 2, size // 8), (size // 2, 1024)):
        handle.rebudget(vram=vram, ram=ram)
        driver.peak_bytes = driver.bytes_locked()
        now = settle(handle, *mapped)
        assert now.locked_ram_bytes == driver.bytes_locked() <= driver.peak_bytes <= ram == now.ram_budget_bytes
        assert route == "staged" or ram < size // 3 or now.locked_ram_bytes > ram / 2


def test_fault_11_three_loras_in_turn_on_a_model_twice_the_ram_budget(models, monkeypatch, spill_folder):
    path, driver = models.flux(), Driver(monkeypatch, DEVICE)
    digest, ram = hashlib.sha256(path.read_bytes()).digest(), path.stat().st_size // 2
    loras = [models.lora(seed) for seed in range(3)]
    expected = [sample(with_lora(load_ours(path), lora)) for lora in loras]
    comfy.model_management.unload_all_models()
    gc.collect()
    ours, driver.peak_bytes = load_ours(path), 0
    for turn in (0, 1, 2, 0, 1, 2):
        patched = with_budget(with_lora(ours, loras[turn]), vram=ram, ram=ram)
        assert torch.equal(sample(patched), expected[turn])
        assert ram / 2 < driver.peak_bytes <= ram - report(ours).private_ram_bytes
    assert hashlib.sha256(path.read_bytes()).digest() == digest
    assert not spill_folder.exists()


@on_linux
@pytest.mark.parametrize("version", [1, 2])
def test_fault_12_auto_and_percent_follow_a_containers_limit(mapped, driver, device, monkeypatch, tmp_path, version):
    container, size = Container(monkeypatch, tmp_path / "groups", version, limit=2 * GIB), size_of(mapped[1])
    assert system_ram()[:2] == (2 * GIB, GIB + headroom(2 * GIB))
    handle = offload(mapped[0], device, vram=size // 2, ram="10%", keep_free=0)
    assert settle(handle, *mapped).ram_budget_bytes == 2 * GIB // 10
    container.leave_for_weights(size // 2)
    handle.rebudget(ram="auto")
    driver.peak_bytes = driver.bytes_locked()
    assert settle(handle, *mapped).staged_bytes_per_step > 0
    assert driver.peak_bytes <= size // 2


@on_linux
@pytest.mark.parametrize("route", ["direct", "pinned", "staged"])
def test_fault_13_with_ram_to_spare_the_second_step_reads_nothing_from_disk(tmp_path, device, monkeypatch, route):
    monkeypatch.setenv("SPILLWAY_HOST_ROUTE", route)
    model, twin, x = stack_on_file(tmp_path / "stack.safetensors", device)
    expected, reads = twin(x), watch_reads(monkeypatch)
    handle = offload(model, device, vram=size_of(twin) // 2, ram=size_of(twin) // 4)
    handle.free_ram()
    drop_from_cache(tmp_path / "stack.safetensors")
    counts = [bytes_from_disk()]
    for _ in range(3):
        assert torch.equal(model(x), expected)
        counts.append(bytes_from_disk())
    assert all(cached for _, _, cached in reads)
    assert handle.report().disk_bytes_per_step == 0
    if counts[1] - counts[0] < size_of(twin) // 2:
        pytest.skip("this file system does not count reads from disk")
    assert counts[3] - counts[1] < size_of(twin) // 50  # Python may read a module of its own.


def test_short_of_ram_a_fixed_share_is_cached_and_the_rest_passes_the_cache_by(
    mapped, device, container, monkeypatch, caplog
):
    monkeypatch.setenv("SPILLWAY_HOST_ROUTE", "staged")
    (model, twin, x), size = mapped, size_of(mapped[1])
    container.leave_for_weights(size // 2)
    handle = offload(model, device, vram=size // 4)
    with caplog.at_level("INFO"):
        now = settle(handle, *mapped)
    assert now.streamed_bytes_per_step - size // 2 < now.disk_bytes_per_step < now.streamed_bytes_per_step
    assert "from disk" in caplog.text
    reads = watch_reads(monkeypatch)
    assert all(torch.equal(model(x), twin(x)) for _ in range(4))
    through, past = ({read[:2] for read in reads if read[2] == cached} for cached in (True, False))
    assert through.isdisjoint(past)
    assert 0 < sum(nbytes for _, nbytes in through) <= size // 2
    assert sum(nbytes for _, nbytes in past) >= now.disk_bytes_per_step


@on_linux
def test_half_of_the_systems_margin_may_be_cached_and_none_of_it_locked(mapped, device, monkeypatch, tmp_path):
    container, size = Container(monkeypatch, tmp_path, caches_in_margin=True), size_of(mapped[1])
    half = headroom(container.limit) // 2
    container.leave_for_weights(2 * size - half)
    handle = offload(mapped[0], device, vram=size // 4)
    now = settle(handle, *mapped)
    assert (now.staged_bytes_per_step, now.disk_bytes_per_step) == (now.streamed_bytes_per_step, 0)
    container.leave_for_weights(-2 * half)
    handle.free_ram()
    now = settle(handle, *mapped)
    assert now.disk_bytes_per_step == now.streamed_bytes_per_step > 0


@pytest.mark.parametrize("state", ["running", "idle"])
def test_under_pressure_locked_ram_is_given_back_and_later_taken_again(
    mapped, driver, device, container, monkeypatch, state
):
    monkeypatch.setattr(pressure, "SECONDS_BETWEEN_LOOKS", 0.01)
    (model, twin, x), size = mapped, size_of(mapped[1])
    handle = offload(model, device, vram=size // 4)
    assert settle(handle, *mapped).locked_ram_bytes > size // 2
    if state == "running":
        monkeypatch.setattr(handle._engine.host, "relieve", lambda: False)
    container.leave_for_weights(-300 * MIB)
    deadline = time.monotonic() + 30
    while driver.bytes_locked() > size // 4:
        assert time.monotonic() < deadline
        assert state == "idle" or torch.equal(model(x), twin(x))
        time.sleep(0.01)
    assert settle(handle, *mapped).disk_bytes_per_step > 0
    container.leave_for_weights(2 * GIB)
    handle._engine.host.fit_budget()
    assert settle(handle, *mapped).staged_bytes_per_step == 0


def test_under_pressure_an_idle_model_gives_back_while_another_holds_the_device(mapped, device, container):
    size = size_of(mapped[1])
    idle = offload(mapped[0], device, vram=size // 4)
    assert settle(idle, *mapped).locked_ram_bytes > size // 2
    model, twin, x = make_stack(device)
    running = offload(model, device, vram=size // 4)
    with running._engine.turn.awaited():
        container.leave_for_weights(-300 * MIB)
        assert torch.equal(model(x), twin(x))
        assert idle.report().locked_ram_bytes <= size // 4


def test_models_and_comfyui_share_the_systems_limit_on_pinned_memory(models, monkeypatch):
    size, driver = models.flux().stat().st_size, Driver(monkeypatch, DEVICE)
    monkeypatch.setattr(share, "LOCKABLE_SHARE", (GIB + size // 2) / system_ram().total)
    monkeypatch.setattr(comfy.model_management, "TOTAL_PINNED_MEMORY", GIB)
    first, second = (at_residency(load_ours(models.flux()), 0) for _ in range(2))
    sample(first)
    first.offloaded.handle._engine.host._locker.finish_locking()
    assert size // 4 < driver.bytes_locked() <= size // 2
    assert torch.equal(sample(second), sample(first))
    assert report(second).locked_ram_bytes <= size // 4  # Its staging ring.


@pytest.mark.parametrize("built_on", ["the host", "the device"])
def test_a_module_built_in_memory_is_spilled_once_it_exceeds_the_budget(device, driver, spill_folder, built_on):
    model, twin, x = make_stack(device)
    size, on_device = size_of(twin), built_on == "the device" and device.type == "cuda"
    handle = offload(model.to(device) if on_device else model, device, vram=size // 2, ram=size * 3 // 2)
    now = settle(handle, model, twin, x)
    assert size * 0.9 < now.private_ram_bytes <= size * 3 // 2 - driver.peak_bytes
    assert not spill_folder.exists()
    private = weakref.ref(handle._engine.parameters.large[0].form.sources[0].pieces[0].data.untyped_storage())
    handle.rebudget(ram=size // 2)
    driver.peak_bytes = driver.bytes_locked()
    assert settle(handle, model, twin, x).private_ram_bytes == 0 < driver.peak_bytes <= size // 2
    assert private() is None
    handle.release()
    assert locate(model.blocks[0].up.weight) is not None
    handle = offload(make_stack(device)[0].to(device), device, ram=size // 2)
    assert handle.report().private_ram_bytes == 0


def test_a_spill_that_fails_keeps_the_old_budget_and_the_model(device, spill_folder):
    model, twin, x = make_stack(device)
    handle = offload(model, device, vram=size_of(twin) // 2)
    spill_folder.parent.write_text("a file where the folder should be")
    with pytest.raises(SpillError, match="SPILLWAY_CACHE_DIR"):
        handle.rebudget(ram=size_of(twin) // 2)
    now = settle(handle, model, twin, x)
    assert now.ram_budget_bytes > now.private_ram_bytes > 0


@pytest.mark.parametrize("stored_as", ["bf16", "int8_tensorwise"])
def test_a_torch_checkpoint_over_the_budget_is_spilled(models, tmp_path, stored_as):
    weights = checkpoints.random_weights(models.flux_shapes, torch.bfloat16)
    torch.save(dict(weights if stored_as == "bf16" else checkpoints.quantized(weights, stored_as)), tmp_path / "a.ckpt")
    expected, ours = sample(load_stock(tmp_path / "a.ckpt")), load_ours(tmp_path / "a.ckpt")
    size = report(ours).private_ram_bytes
    assert size > (tmp_path / "a.ckpt").stat().st_size * 0.9
    assert torch.equal(sample(with_budget(ours, vram=size, ram=size // 2)), expected)
    assert report(ours).private_ram_bytes == 0


@pytest.mark.parametrize("wrapped_in", [None, "state_dict", "module"])
def test_a_torch_checkpoint_larger_than_ram_never_enters_it(models, tmp_path, container, monkeypatch, wrapped_in):
    weights = dict(checkpoints.random_weights(models.flux_shapes, torch.bfloat16))
    torch.save({wrapped_in: weights} if wrapped_in else weights, tmp_path / "a.ckpt")
    expected = sample(load_stock(tmp_path / "a.ckpt"))
    container.leave_for_weights(MIB)
    monkeypatch.delattr("comfy.utils.load_torch_file")
    ours = load_ours(tmp_path / "a.ckpt")
    (tmp_path / "a.ckpt").write_bytes(b"")
    assert torch.equal(sample(ours), expected)
    assert report(ours).private_ram_bytes == 0
