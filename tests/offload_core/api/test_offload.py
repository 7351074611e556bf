"""The handle: budgets, priorities, reports and release, on plain torch modules."""

import inspect
import logging
import threading
import weakref

import pytest
import torch
from core_support import count_copies, make_stack, needs_gpu, size_of

from spillway.offload_core import VBAR, BudgetTooSmallError, Scope, offload
from spillway.offload_core.backends import backend_for
from spillway.offload_core.base.sizes import GIB, MIB, format_size
from spillway.offload_core.vram.allowance import Allowance
from spillway.offload_core.vram.arbiter import arbiter_for
from spillway.offload_core.vram.shared_budget import SharedBudget


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("share", [0.2, 0.5, 0.9])
def test_the_result_is_exact_and_the_budget_holds(device, share, mode):
    model, twin, x = make_stack(device)
    budget = int(size_of(model) * share)
    handle = offload(model, device, vram=budget)
    with mode():
        assert all(torch.equal(model(x), twin(x)) for _ in range(5))
    report = handle.report()
    assert report.resident_bytes <= report.peak_vram_bytes <= report.budget_bytes == budget
    assert report.resident_bytes + report.streamed_bytes_per_step == report.weight_bytes == size_of(twin)
    assert report.link_bytes_per_second > 0


def test_a_model_that_fits_is_loaded_once_and_has_no_ring(device, monkeypatch):
    model, twin, x = make_stack(device)
    handle = offload(model, device)
    model(x)
    copies = count_copies(monkeypatch, device)
    assert torch.equal(model(x), twin(x))
    report = handle.report()
    assert (copies, report.ring_bytes, report.resident_bytes) == ([], 0, report.weight_bytes)


def test_a_settled_step_copies_only_what_streams_and_starts_on_the_next(device, monkeypatch):
    model, _, x = make_stack(device)
    handle = offload(model, device, vram=size_of(model) // 2)
    with handle.run():
        for _ in range(4):
            model(x)
            backend_for(device).synchronize()
    copies, copied_before_first_block = count_copies(monkeypatch, device), []
    model.blocks[0].register_forward_pre_hook(lambda *_: copied_before_first_block.append(len(copies)))
    model(x)
    assert sum(copies) == handle.report().streamed_bytes_per_step
    assert handle._engine.streamers.scheduled._ahead[0].weight is handle._engine.placement.schedule()[0]
    assert copied_before_first_block == [0]


def test_rebudgeting_holds_at_once_and_growing_reloads_only_what_was_lost(device):
    model, twin, x = make_stack(device)
    handle = offload(model, device)
    model(x)
    handle.rebudget(vram=size_of(twin) // 2)
    assert handle.report().held_bytes <= size_of(twin) // 2
    assert torch.equal(model(x), twin(x))
    survived = handle.report().resident_bytes
    handle.rebudget(vram="auto")
    with handle.run():
        assert torch.equal(model(x), twin(x))
    assert handle.report().loaded_bytes == size_of(twin) - survived


def test_a_budget_too_small_names_the_smallest_that_runs(device):
    model, twin, x = make_stack(device)
    with pytest.raises(BudgetTooSmallError) as refusal:
        offload(model, device, vram="1 KB")
    minimum = refusal.value.minimum_bytes
    assert format_size(minimum, round_up=True) in str(refusal.value)
    handle = offload(model, device, vram=minimum)
    with pytest.raises(BudgetTooSmallError):
        handle.rebudget(vram=minimum - 1)
    with pytest.raises(BudgetTooSmallError, match="keep_free"):
        handle.rebudget(keep_free="100%")
    assert torch.equal(model(x), twin(x))
    assert handle.report().peak_vram_bytes == minimum


@pytest.mark.parametrize(("first_priority", "first_keeps_all"), [("low", False), ("normal", False), ("high", True)])
def test_models_share_the_limit_by_priority_then_recency(device, monkeypatch, first_priority, first_keeps_all):
    (first, first_twin, x), (second, second_twin, _) = make_stack(device), make_stack(device, seed=1)
    limit = size_of(first) * 3 // 2 // 1024
    monkeypatch.setenv("SPILLWAY_VRAM_LIMIT", f"{limit} KB")
    handles = offload(first, device, priority=first_priority), offload(second, device)
    assert torch.equal(first(x), first_twin(x))
    assert torch.equal(second(x), second_twin(x))
    one, two = (handle.report() for handle in handles)
    whole, partial = (one, two) if first_keeps_all else (two, one)
    assert whole.resident_bytes == whole.weight_bytes
    assert 0.2 * partial.weight_bytes < partial.resident_bytes < 0.5 * partial.weight_bytes
    assert one.held_bytes + two.held_bytes <= limit * 1024
    assert torch.equal(first(x), first_twin(x))


def test_the_running_model_gets_its_minimum_from_one_that_outranks_it(device, monkeypatch):
    (high, _, x), (low, twin, _) = make_stack(device), make_stack(device, seed=1)
    monkeypatch.setenv("SPILLWAY_VRAM_LIMIT", f"{size_of(high) // 1024} KB")
    handles = offload(high, device, priority="high"), offload(low, device, priority="low")
    high(x)
    assert torch.equal(low(x), twin(x))
    assert handles[1].report().held_bytes == handles[1].report().minimum_bytes
    assert sum(handle.report().held_bytes for handle in handles) <= size_of(twin)


def test_auto_follows_free_memory_and_corrects_its_guess(monkeypatch):
    device = torch.device("cpu")
    model, twin, x = make_stack(device)
    handle = offload(model, device, keep_free="1 GB")
    real, card = backend_for(device).memory(), {"bytes": GIB + size_of(model) // 2}
    monkeypatch.setattr(
        backend_for(device), "memory", lambda: real._replace(free=card["bytes"] - handle._engine.arbiter.held_bytes())
    )
    resident = []
    with handle.run(workload="big", activation_bytes=GIB):
        for card_bytes in (card["bytes"], card["bytes"], 2 * GIB, GIB):
            card["bytes"] = card_bytes
            assert torch.equal(model(x), twin(x))
            resident.append(handle.report().resident_bytes / size_of(twin))
    assert resident[0] == resident[3] < 0.05
    assert 0.2 < resident[1] < 0.5
    assert resident[2] == 1


@needs_gpu
@pytest.mark.alone
def test_keep_free_holds_by_the_drivers_count():
    device = torch.device("cuda", 0)
    model, twin, x = make_stack(device, depth=40)
    expected = twin(x)
    del twin
    torch.cuda.empty_cache()
    keep_free = torch.cuda.mem_get_info()[0] - 500 * MIB
    handle = offload(model, device, keep_free=keep_free)
    assert all(torch.equal(model(x), expected) for _ in range(4))
    assert torch.cuda.mem_get_info()[0] >= keep_free - 64 * MIB
    assert 200 * MIB < handle.report().resident_bytes < 500 * MIB


def test_a_run_reports_progress_and_logs_one_line(device, caplog):
    model, _, x = make_stack(device)
    handle, progress = offload(model, device, vram=size_of(model) // 2, name="stack"), []
    with caplog.at_level(logging.INFO), handle.run(Scope(progress=lambda *both: progress.append(both))):
        model(x)
        reported_while_loading = len(progress)
        model(x)
    assert len(progress) == reported_while_loading == 24
    assert progress == sorted(progress)
    assert progress[-1][0] == progress[-1][1]
    (line,) = (message for message in caplog.messages if "stack" in message)
    assert all(word in line for word in ("resident", "streamed", "GB/s", "waiting"))


def test_release_leaves_a_plain_module(device):
    model, twin, x = make_stack(device)
    parameters = list(model.parameters())
    with offload(model, device, vram=size_of(model) // 2) as handle:
        model(x)
        assert list(inspect.signature(model.forward).parameters) == ["x", "only"]
        with pytest.raises(ValueError, match="offloaded already"):
            offload(model, device)
    assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))
    assert not any("forward" in vars(module) for module in model.modules())
    assert (handle.report().held_bytes, handle.report().locked_ram_bytes) == (0, 0)
    assert torch.equal(model.to(device)(x), twin(x))
    with pytest.raises(RuntimeError, match="released"):
        handle.rebudget(vram="1 GB")


def test_dropping_the_model_frees_it_with_no_garbage_collection(device):
    model, _, x = make_stack(device)
    handle = offload(model, device, vram=size_of(model) // 2)
    model(x)
    arbiter, engine = handle._engine.arbiter, weakref.ref(handle._engine)
    del model, handle
    assert (engine(), arbiter.held_bytes()) == (None, 0)


def test_another_thread_may_free_memory_while_steps_run(device):
    model, twin, x = make_stack(device)
    handle, done, freed = offload(model, device, vram=size_of(model) // 2), threading.Event(), []

    def keep_freeing():
        while not done.wait(0.003):
            freed.append(handle.free_vram())
            handle.free_ram()
            handle.report()

    thread = threading.Thread(target=keep_freeing)
    thread.start()
    try:
        for _ in range(2000):
            assert torch.equal(model(x), twin(x))
            if sum(map(bool, freed)) >= 10:
                break
    finally:
        done.set()
        thread.join()
    assert sum(map(bool, freed)) >= 10


def test_gradients_of_the_input_are_right(device):
    model, twin, x = make_stack(device)
    offload(model, device, vram=size_of(model) // 4)
    x.requires_grad_()
    assert torch.equal(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (model, twin)))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [({"weights": "int3"}, "as stored"), ({"priority": "top"}, "low, normal"), ({"ram": "lots"}, "ram: 'lots'")],
)
def test_bad_arguments_leave_the_module_alone(arguments, cause):
    model, twin, x = make_stack(torch.device("cpu"))
    with pytest.raises(ValueError, match=cause):
        offload(model, "cpu", **arguments)
    assert torch.equal(model(x), twin(x))
    assert type(model.blocks[0].up.weight) is torch.nn.Parameter


def test_a_module_without_values_is_refused():
    with pytest.raises(ValueError, match="weight is on the meta device"):
        offload(torch.nn.Linear(8, 8, device="meta"), "cpu")


def test_running_out_of_memory_costs_little_at_first_and_soon_reaches_the_minimum():
    allowance = Allowance(arbiter := arbiter_for(torch.device("cpu")), SharedBudget(arbiter))
    least, held = 1 << 30, [9 << 30]
    while held[-1] > least:
        allowance.retreat(held[-1], least)
        held.append(allowance.allowed(VBAR(4096, "cpu"), pool=64 << 30, least_bytes=least))
    assert held[0] - held[1] == 512 << 20
    assert len(held) <= 6
