"""Several models on one device, beside ComfyUI's memory manager."""

import gc
import os
import subprocess
import sys
import threading

import comfy.controlnet
import comfy.memory_management
import comfy.model_management
import psutil
import pytest
import torch
from comfy_support import (
    DEVICE,
    at_residency,
    encode,
    in_block,
    load_our_clip,
    load_ours,
    load_stock,
    load_stock_clip,
    report,
    sample,
    with_budget,
    with_lora,
    with_priority,
)
from core_support import needs_gpu
from ram_support import Driver

from spillway.nodes.comfyui.running.neighbours import make_room_for_controls
from spillway.nodes.comfyui.settings import Memory
from spillway.offload_core.backends import backend_for
from spillway.offload_core.base import system_ram
from spillway.offload_core.base.sizes import GIB, MIB
from spillway.offload_core.ram import share
from spillway.offload_core.vram.arbiter import LIMIT_VARIABLE


@pytest.fixture(scope="module")
def expected(models):
    return sample(load_stock(models.flux()), steps=1)


def experts(models, *priorities):
    return [with_priority(load_ours(models.flux()), priority=priority) for priority in priorities]


def held(*loaded):
    return [report(each).held_bytes for each in loaded]


def comfyui_asks_for(monkeypatch, nbytes, model):
    """Its own `free_memory`, on a card where nothing is free but what our models give up."""
    arbiter = model.offloaded.controls.arbiter
    before = arbiter.held_bytes()
    with monkeypatch.context() as patch:
        real = comfy.model_management.get_free_memory

        def free(device, torch_free_too=False):
            return real(device, True) if torch_free_too else before - arbiter.held_bytes()

        patch.setattr(comfy.model_management, "get_free_memory", free)
        comfy.model_management.free_memory(nbytes, DEVICE)


@pytest.mark.parametrize(
    ("order", "models_asked"), [((0, 1, 2, 3), 1.5), *(((3, 1, 2, 0), asked) for asked in (0.5, 1.5, 2.5, 3.5))]
)
def test_comfyui_gets_its_room_by_priority_and_then_recency(models, monkeypatch, order, models_asked):
    loaded = experts(models, "low", "normal", "normal", "high")
    for position in order:
        sample(loaded[position], steps=1, side=2)
    whole, emptied = held(loaded[0])[0], int(models_asked)
    comfyui_asks_for(monkeypatch, int(models_asked * whole), loaded[0])
    assert held(*loaded[:emptied]) == [0] * emptied
    assert 0.3 * whole < held(loaded[emptied])[0] <= 0.5 * whole
    assert held(*loaded[emptied + 1 :]) == [whole] * (3 - emptied)
    comfy.model_management.unload_all_models()
    assert held(*loaded) == [0] * 4


def test_a_model_freed_by_another_thread_does_not_change_how_conds_are_batched(models, monkeypatch):
    idle, running = experts(models, "normal", "normal")
    sample(idle, steps=1, side=2)
    arbiter, presser = idle.offloaded.controls.arbiter, threading.Thread(target=idle.offloaded.handle.free_vram)

    def free_memory_just_before_the_press(device):
        free = GIB - arbiter.held_bytes()
        presser.start()
        presser.join(0.3)
        return free

    with monkeypatch.context() as patch:
        patch.setattr(comfy.model_management, "get_free_memory", free_memory_just_before_the_press)
        patch.setattr(comfy.memory_management, "aimdo_enabled", False)
        assert running.get_free_memory(DEVICE) == GIB
    presser.join()
    assert held(idle) == [0]


def test_switching_takes_and_reloads_only_what_it_must(models, expected, monkeypatch):
    first, second = experts(models, "normal", "normal")
    sample(first, steps=1)
    whole = report(first).peak_vram_bytes
    monkeypatch.setenv(LIMIT_VARIABLE, f"{1.6 * whole / 1024:.0f} KB")
    for running, waiting in ((second, first), (first, second), (second, first)):
        missing = report(running).weight_bytes - report(running).resident_bytes
        assert torch.equal(sample(running, steps=1), expected)
        assert report(running).resident_bytes == report(running).weight_bytes
        assert 0 < report(running).loaded_bytes <= missing
        assert 0.3 * whole < held(waiting)[0] < 0.75 * whole


def test_high_keeps_its_place_while_a_text_encoder_runs(models, monkeypatch):
    (model,), clip = experts(models, "high"), load_our_clip(models.clip())
    sample(model, steps=1)
    whole, least = report(model).resident_bytes, report(at_residency(clip, 0)).minimum_bytes
    monkeypatch.setenv(LIMIT_VARIABLE, f"{(report(model).peak_vram_bytes + least) / 1024 + 1:.0f} KB")
    for text in ("one", "two"):
        assert torch.equal(encode(clip, text), encode(load_stock_clip(models.clip()), text))
        assert report(model).resident_bytes == whole
        sample(model, steps=1)
        assert report(model).loaded_bytes == 0


def test_comfyuis_estimate_for_our_own_load_displaces_none_of_ours(models, monkeypatch):
    """On the CPU, loading asks for no room, so the request that it would make on a GPU is added."""
    first, second = experts(models, "normal", "normal")
    sample(first, steps=1)
    whole, load = held(first), comfy.model_management.load_models_gpu

    def load_after_making_room(loading, *args, **kwargs):
        comfy.model_management.free_memory(1e18, DEVICE)
        load(loading, *args, **kwargs)

    monkeypatch.setattr(comfy.model_management, "load_models_gpu", load_after_making_room)
    sample(second, steps=1)
    assert held(first) == whole
    comfy.model_management.unload_all_models()
    assert held(first, second) == [0, 0]


def test_loading_again_within_a_run_asks_for_no_more_room(models):
    ours, asked = load_ours(models.flux()), []

    def before_the_first_step(apply_model, call):  # A ControlNet encodes its hint here, and then loads again.
        asked.append(ours.model_size() - ours.loaded_size())
        return apply_model(call["input"], call["timestep"], **call["c"])

    ours.set_model_unet_function_wrapper(before_the_first_step)
    assert ours.model_size() > 0
    sample(ours, steps=1)
    assert asked == [0]


def test_a_controlnet_that_is_loaded_up_front_gets_room_from_our_idle_models(models, monkeypatch):
    idle, running = experts(models, "low", "normal")
    sample(idle, steps=1)
    control = comfy.controlnet.ControlNet(torch.nn.Linear(8, 8), load_device=DEVICE)
    if control.get_models()[0].is_dynamic():
        pytest.skip("with dynamic VRAM it loads as it runs")
    make_room_for_controls(running, {"positive": [{"control": control}]}, activation_bytes=0)
    assert held(idle) > [0]
    monkeypatch.setattr(comfy.model_management, "get_free_memory", lambda device: 0)
    make_room_for_controls(running, {"positive": [{"control": control}]}, activation_bytes=0)
    assert held(idle) == [0]


@pytest.mark.alone  # Memory that another process frees lets the running model grow back.
def test_out_of_memory_is_paid_from_the_lowest_priority_up(models, expected):
    low, running, high = experts(models, "low", "normal", "high")
    for model in (low, running, high):
        sample(model, steps=1)
    whole, seen = report(high).resident_bytes, []

    def needs_all_the_room():
        seen.append([report(each).resident_bytes == whole for each in (low, running, high)])
        if seen[-1][2]:
            raise torch.OutOfMemoryError

    assert torch.equal(sample(in_block(running, needs_all_the_room), steps=1), expected)
    assert seen == [[True, True, True], [False, True, True], [False, False, True], [False, False, False]]


def test_two_branches_share_the_file_and_keep_their_own_settings(models, expected):
    base = load_ours(models.flux())
    small, styled = at_residency(base, 0.2), with_priority(with_lora(base, models.lora()), priority="high")
    alone = sample(with_lora(load_ours(models.flux()), models.lora()), steps=1)
    for _ in range(2):
        assert torch.equal(sample(styled, steps=1), alone)
        assert (report(base).priority, report(base).streamed_bytes_per_step) == ("high", 0)
        assert torch.equal(sample(small, steps=1), expected)
        assert report(base).priority == "normal"
        assert report(base).peak_vram_bytes <= report(base).budget_bytes < report(base).weight_bytes / 2


@pytest.mark.parametrize("weights", ["as stored", "lossless"])
def test_a_clone_runs_on_the_device_that_was_picked_for_it(models, expected, weights):
    ours = at_residency(load_ours(models.flux(), weights), 0.5)
    elsewhere, first_engine = ours.clone(), ours.offloaded.handle._engine
    elsewhere.load_device = torch.device("cpu", 0)  # On the CPU alone, that is the only other name there is.
    elsewhere.set_model_compute_dtype(torch.float32)
    elsewhere = with_budget(elsewhere)
    assert (sample(elsewhere, steps=1) - expected).norm() <= (0.02 if DEVICE.type == "cuda" else 0) * expected.norm()
    assert (report(ours).device, first_engine.residents.vbar.held_bytes) == ("cpu", 0)
    assert torch.equal(sample(ours, steps=1), expected)
    assert report(ours).device == str(DEVICE)
    assert (report(ours).weight_bytes < 0.75 * models.flux().stat().st_size) == (weights == "lossless")


def test_a_free_that_is_asked_for_during_a_move_waits_for_the_runs_end(models, monkeypatch):
    ours = load_ours(models.flux())
    offloaded, start_engine = ours.offloaded, ours.offloaded._start_engine

    def ask_and_start(*arguments):
        offloaded.asked_to_free.add(Memory.VRAM)
        offloaded.free_as_asked()
        start_engine(*arguments)

    monkeypatch.setattr(offloaded, "_start_engine", ask_and_start)
    ours.load_device = torch.device("cpu", 0)
    ours.set_model_compute_dtype(torch.float32)
    sample(ours, steps=1)
    assert (report(ours).steps, report(ours).held_bytes, offloaded.asked_to_free) == (1, 0, set())


def test_a_device_that_does_not_exist_leaves_the_model_whole(models, expected):
    ours = load_ours(models.flux())
    elsewhere = ours.clone()
    elsewhere.load_device = torch.device("cuda", 63)
    with pytest.raises((RuntimeError, AssertionError)):  # A build without CUDA asserts.
        sample(elsewhere)
    assert torch.equal(sample(ours, steps=1), expected)


def settled(model):
    sample(model, steps=3, side=2)
    model.offloaded.handle._engine.host._locker.finish_locking()
    return report(model).locked_ram_bytes


def limit_pins(monkeypatch, nbytes):
    pinned = comfy.model_management.TOTAL_PINNED_MEMORY
    monkeypatch.setattr(share, "LOCKABLE_SHARE", (nbytes + pinned) / system_ram.system_ram().total)


@pytest.mark.parametrize(("later_priority", "takes_over"), [("high", True), ("normal", False)])
def test_locked_ram_goes_to_the_higher_priority_and_equals_keep_theirs(models, monkeypatch, later_priority, takes_over):
    earlier, later = (at_residency(each, 0) for each in experts(models, "normal", later_priority))
    later.offloaded.handle.free_ram()
    whole = models.flux().stat().st_size
    limit_pins(monkeypatch, 1.3 * whole)
    assert settled(earlier) > 0.9 * whole
    for _ in range(2):
        locked = settled(later), settled(earlier)
        assert sum(locked) <= 1.6 * whole  # Each always has its staging ring.
        assert (locked[0] > 0.7 * whole, locked[1] > 0.7 * whole) == (takes_over, not takes_over)


def test_fault_18_two_experts_with_ram_for_1_3_leave_comfyuis_cache_alone(models, expected, monkeypatch):
    monkeypatch.setenv("SPILLWAY_HOST_ROUTE", "pinned")
    driver, whole = Driver(monkeypatch, DEVICE), models.flux().stat().st_size
    # To the models' scale. ComfyUI drops cached conditioning once less than `wanted_free` is available.
    for_weights, wanted_free, margin = int(1.3 * whole), whole, whole // 8
    monkeypatch.setattr(share, "headroom", lambda total: 2 * margin)
    monkeypatch.setattr(comfy.memory_management, "RAM_CACHE_HEADROOM", wanted_free, raising=False)

    def reading():
        return system_ram.Ram(4 * GIB, wanted_free + margin + for_weights - driver.bytes_locked())

    monkeypatch.setattr(share, "system_ram", reading)
    pair = [at_residency(each, 0) for each in experts(models, "normal", "normal")]
    rounds = [[settled(expert) for expert in pair] for _ in range(3)]
    assert rounds[1] == rounds[2]
    assert whole / 2 < driver.peak_bytes <= for_weights + whole / 4
    assert all(torch.equal(sample(expert, steps=1), expected) for expert in pair)


def test_fault_19_two_models_alternate_and_everything_returns(models, expected, monkeypatch):
    def usage():
        gc.collect()
        process, mine = psutil.Process(), [each for each in threading.enumerate() if each.name.startswith("spillway")]
        for thread in (each for each in mine if not each.name.startswith("spillway-copy")):
            thread.join(10)
        return {
            "threads": threading.active_count(),
            "handles": process.num_handles() if os.name == "nt" else process.num_fds(),
            "maps": sum(each.path.endswith(".safetensors") for each in process.memory_maps()),
            "locked": driver.bytes_locked(),
            "held": arbiter.held_bytes(),
            "torch": torch.cuda.memory_allocated() if DEVICE.type == "cuda" else 0,
        }

    def alternate(times):
        model, clip = at_residency(load_ours(models.flux()), 0.5), at_residency(load_our_clip(models.clip()), 0.5)
        for _ in range(times):
            encode(clip)
            assert torch.equal(sample(model, steps=1), expected)
        return model.offloaded.controls.arbiter

    driver = Driver(monkeypatch, DEVICE)
    arbiter = alternate(1)
    before, ram_before = usage(), psutil.Process().memory_info().rss
    alternate(20 if DEVICE.type == "cuda" else 6)
    assert usage() == before
    assert before["locked"] == before["held"] == 0
    grown = psutil.Process().memory_info().rss - ram_before  # Wine does not count private RAM.
    assert grown < 2 * models.clip().stat().st_size  # The allocator keeps a little.


@pytest.mark.parametrize("stock_first", [True, False])
def test_fault_20_a_stock_text_encoder_and_our_model_near_the_pin_limit(models, expected, monkeypatch, stock_first):
    stock, ours = load_stock_clip(models.clip()), at_residency(load_ours(models.flux()), 0)
    conditioning, limit = encode(load_stock_clip(models.clip())), report(ours).weight_bytes
    limit_pins(monkeypatch, limit)
    monkeypatch.setattr(comfy.model_management, "MAX_PINNED_MEMORY", limit)
    if stock_first and DEVICE.type == "cpu":  # There it pins nothing itself.
        monkeypatch.setattr(comfy.model_management, "TOTAL_PINNED_MEMORY", int(0.9 * limit))
    for encodes in (stock_first, not stock_first) * 2:
        assert torch.equal(encode(stock), conditioning) if encodes else torch.equal(sample(ours, steps=1), expected)
    assert 0 < settled(ours) <= limit


@needs_gpu
@pytest.mark.alone
def test_a_stock_dynamic_model_gives_its_vram_and_keeps_its_ram(models):
    stock = load_stock_clip(models.clip())
    if not stock.patcher.is_dynamic():
        pytest.skip("needs dynamic VRAM")
    conditioning, ours = encode(stock), load_ours(models.flux())
    in_vram, in_ram = stock.patcher.loaded_size(), stock.patcher.loaded_ram_size()
    backend_for(DEVICE).empty_cache()  # Our model would otherwise find its room there.
    sample(with_budget(ours, keep_free=torch.cuda.mem_get_info()[0] - report(ours).weight_bytes // 2), steps=1)
    assert (stock.patcher.loaded_size() < in_vram, stock.patcher.loaded_ram_size()) == (True, in_ram)
    assert torch.equal(encode(stock), conditioning)


HOG = "import sys, torch; held = torch.ones(3 << 30, dtype=torch.uint8, device=sys.argv[1]); print(flush=True); input()"


@pytest.mark.alone
def test_fault_21_a_second_process_takes_3_gb_in_the_middle_of_a_run(models, monkeypatch):
    """The CPU's arena is the machine's RAM, which other tests move too. There the reading follows the process."""
    backend, hogs, resident = backend_for(DEVICE), [], []
    ours, expected = load_ours(models.flux()), sample(load_stock(models.flux()), steps=5, side=2)
    if DEVICE.type == "cpu":
        steady = backend.memory()
        monkeypatch.setattr(backend, "memory", lambda: steady._replace(free=steady.free - 3 * GIB * len(hogs)))
    backend.empty_cache()

    def come_and_go():
        resident.append(report(ours).resident_bytes / report(ours).weight_bytes)
        if len(resident) == 2:
            command = [
                sys.executable,
                "-c",
                HOG if DEVICE.type == "cuda" else "print(flush=True); input()",
                str(DEVICE),
            ]
            hogs.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            hogs[0].stdout.readline()
        if len(resident) == 3:
            hogs.pop().communicate(b"\n")

    budgeted = with_budget(ours, keep_free=backend.memory().free - 2 * GIB - 512 * MIB)
    assert torch.equal(sample(in_block(budgeted, come_and_go), steps=5, side=2), expected)
    assert (resident[1], resident[2] < 0.2, resident[4]) == (1, True, 1)
