"""The budgets that Windows sets, its commit limit, and unified memory, with the CPU standing in for the card."""

import gc
from types import SimpleNamespace

import comfy_aimdo.control
import pytest
import torch
from comfy.cli_args import args
from comfy_support import DEVICE, at_residency, load_ours, load_stock, sample
from core_support import size_of
from ram_support import settle, stack_on_file
from windows_support import LUID, Dxgi, WindowsCard

from spillway.nodes.comfyui import stock_headroom
from spillway.offload_core import offload
from spillway.offload_core.api.controls import Controls
from spillway.offload_core.backends import backend_for
from spillway.offload_core.base import system_ram
from spillway.offload_core.base.sizes import GIB, MIB
from spillway.offload_core.base.system_ram import fits_in_ram, headroom
from spillway.offload_core.vram import allowance
from spillway.system import pages
from spillway.system.windows.dxgi import Segment, find_adapter

CPU = torch.device("cpu")
on_the_cpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="the stand-in is for the CPU, and ComfyUI is on a GPU")


@pytest.fixture
def device():
    return CPU


@pytest.fixture
def card(monkeypatch, driver):
    monkeypatch.setattr(allowance, "_NOISE", 0)  # These models are smaller than that.
    return WindowsCard(monkeypatch, CPU, driver)


def test_the_card_is_found_by_its_luid_and_asked_about_its_own_node():
    dxgi = Dxgi(lambda node, group: {(1, 0): (6 * GIB, GIB), (1, 1): (16 * GIB, 5), (0, 1): (0, 0)}.get((node, group)))
    second = find_adapter(dxgi.create_factory, LUID, node_mask=0b10)
    assert (second.vram(), second.shared_ram()) == (Segment(6 * GIB, GIB), Segment(16 * GIB, 5))
    first = find_adapter(dxgi.create_factory, LUID, node_mask=1)
    assert (first.vram(), first.shared_ram()) == (None, None)
    assert find_adapter(dxgi.create_factory, LUID + 1, 1) is None
    assert dxgi.releases == 3
    assert find_adapter(lambda *_: -1, LUID, 1) is None


@pytest.mark.parametrize("cause", ["another program", "this program", "paged out already"])
def test_weights_leave_before_the_next_step_when_the_budget_is_passed_and_come_back(mapped, card, cause):
    (model, twin, x), size = mapped, size_of(mapped[1])
    card.vram_budget = 2 * size
    handle = offload(model, CPU, keep_free=0)
    assert settle(handle, *mapped, steps=2).resident_bytes == handle.report().weight_bytes
    if cause == "this program":
        card.other_vram = card.vram_budget - size // 2
    else:
        card.vram_budget, card.paged_out = size // 2, size // 2 * (cause == "paged out already")
    usages = []
    for layer in model.blocks:
        layer.register_forward_pre_hook(lambda *_: usages.append(card.vram_usage))
    assert torch.equal(model(x), twin(x))
    assert card.vram_budget - size // 4 < max(usages) <= card.vram_budget
    card.vram_budget, card.other_vram, card.paged_out = 2 * size, 0, 0
    assert settle(handle, *mapped, steps=2).resident_bytes == handle.report().weight_bytes


def test_overdrawn_torchs_cache_is_emptied_since_it_may_lie_in_ram(mapped, card, monkeypatch):
    backend, emptied, size = backend_for(CPU), [], size_of(mapped[1])
    reported = backend._reported_memory()._replace(torch_reserved=size)
    monkeypatch.setattr(backend, "_reported_memory", lambda: reported)
    monkeypatch.setattr(backend, "empty_cache", lambda: emptied.append(None))
    settle(offload(mapped[0], CPU, keep_free=0), *mapped, steps=2)
    emptied.clear()
    mapped[0](mapped[2])
    assert not emptied
    card.vram_budget = 3 * size // 2
    mapped[0](mapped[2])
    assert emptied


@pytest.mark.parametrize("limit", ["shared budget", "others in the shared budget", "commit limit"])
def test_locked_ram_stays_within(mapped, card, driver, monkeypatch, limit):
    size = size_of(mapped[1])
    if limit == "commit limit":
        left = headroom(system_ram.system_ram().total) + size // 2
        monkeypatch.setattr(system_ram, "committable_bytes", lambda: left - driver.bytes_locked())
        assert fits_in_ram(size // 4) and not fits_in_ram(size)
    elif limit == "shared budget":
        card.shared_budget = size // 2 * 5 // 4
    else:
        card.shared_budget, card.other_shared = 10 * GIB, 8 * GIB - size // 2
    now = settle(offload(mapped[0], CPU, vram=size // 4, keep_free=0), *mapped)
    assert size // 4 < driver.peak_bytes <= size // 2
    assert now.staged_bytes_per_step > 0
    assert now.disk_bytes_per_step == 0  # The file cache counts against neither.


def test_the_commit_limit_can_be_read():
    assert pages.committable_bytes() > 64 * MIB


def test_out_of_memory_unlocks_idle_models_first_and_then_the_running_one_for_its_run(mapped, card, driver, tmp_path):
    other = stack_on_file(tmp_path / "other.safetensors", CPU)
    idle, handle = (offload(each[0], CPU, vram=size_of(each[1]) // 4) for each in (other, mapped))
    settle(idle, *other)
    locked = settle(handle, *mapped).locked_ram_bytes
    with handle.run():
        assert Controls(handle).give_way()
        assert (idle.report().locked_ram_bytes, handle.report().locked_ram_bytes) == (0, locked)
        assert Controls(handle).give_way()
        assert 0 < driver.bytes_locked() <= locked // 2
        tries = sum(1 for _ in iter(Controls(handle).give_way, False))
        assert tries < 10
        assert settle(handle, *mapped).staged_bytes_per_step == handle.report().streamed_bytes_per_step
    assert settle(handle, *mapped).locked_ram_bytes == locked


def test_elsewhere_out_of_memory_unlocks_nothing(mapped, driver):
    handle = offload(mapped[0], CPU, vram=size_of(mapped[1]) // 4)
    locked = settle(handle, *mapped).locked_ram_bytes
    assert Controls(handle).give_way()
    assert driver.bytes_locked() == locked


@on_the_cpu
def test_a_step_that_fails_for_its_locked_ram_ends_with_stocks_result(models, card, driver):
    expected, ours = sample(load_stock(models.flux())), at_residency(load_ours(models.flux()), 0)
    sample(ours, steps=4)
    ours.offloaded.handle._engine.host._locker.finish_locking()
    most = driver.bytes_locked(in_file=True) // 3

    def allocate(*_):
        if driver.bytes_locked(in_file=True) > most:
            raise torch.OutOfMemoryError("The shared memory is used up.")

    ours.model.diffusion_model.single_blocks[0].register_forward_pre_hook(allocate)
    assert most > 0
    assert torch.equal(sample(ours), expected)


@on_the_cpu
@pytest.mark.parametrize(("reserve_vram", "told", "own"), [(None, None, 256 * MIB), (3.0, None, 3 * GIB), (3.0, 9, 9)])
def test_stocks_headroom_grows_by_what_we_hold(models, card, monkeypatch, reserve_vram, told, own):
    headrooms = [own]
    monkeypatch.setattr(args, "reserve_vram", reserve_vram)
    monkeypatch.setattr(comfy_aimdo.control, "lib", SimpleNamespace(set_simple_vram_headroom=headrooms.append))
    monkeypatch.setattr(comfy_aimdo.control, "get_simple_vram_headroom", told and (lambda: headrooms[-1]), False)
    monkeypatch.setattr(backend_for(CPU).paged, "watchers", set())
    monkeypatch.setattr(stock_headroom, "_card_bytes", {})
    card.vram_budget = backend_for(CPU).memory().total - GIB
    ours = at_residency(load_ours(models.flux()), 0.5)
    sample(ours)
    assert card.vram_usage > MIB
    assert headrooms[-1] == card.vram_usage + max(own, GIB + 512 * MIB)
    del ours
    gc.collect()
    assert headrooms[-1] == own


def test_unified_memory_is_one_pool(mapped, driver, container, monkeypatch):
    """CUDA calls next to nothing free, since the file cache has it."""
    backend, size = backend_for(CPU), size_of(mapped[1])
    reported = backend._reported_memory()._replace(total=128 * GIB, free=0)
    monkeypatch.setattr(backend, "_reported_memory", lambda: reported)
    monkeypatch.setattr(backend, "is_unified", True)
    monkeypatch.setattr(allowance, "_NOISE", 0)
    handle = offload(mapped[0], CPU, keep_free=0)
    for pool, least_resident in ((2 * size, 0.9), (3 * size // 4, 0.3)):
        for _ in range(3):
            container.leave_for_weights(pool - backend.paged.nbytes - driver.bytes_locked())
            now = settle(handle, *mapped, steps=1)
        assert backend.memory().total == container.limit
        assert now.resident_bytes > least_resident * size
        assert backend.paged.nbytes + driver.bytes_locked() <= pool
        assert driver.bytes_locked(in_file=True) == 0
