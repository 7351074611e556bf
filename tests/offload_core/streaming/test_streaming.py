"""The two streams under delay, disorder and failure."""

import random

import pytest
import torch
from core_support import (
    CancelledError,
    count_copies,
    delay_compute_at_random,
    delay_copies,
    make_stack,
    needs_gpu,
    size_of,
)

from spillway.offload_core import Scope, offload
from spillway.offload_core.backends import Backend, backend_for, cpu
from spillway.offload_core.backends.address_space import PlainSpace
from spillway.offload_core.backends.torch_cuda import TorchCudaBackend
from spillway.offload_core.streaming import trace
from spillway.offload_core.vram import arbiter


@pytest.mark.parametrize("ring_holds", ["one weight", "several"])
def test_fault_1_random_compute_delays_never_change_the_result(device, ring_holds):
    model, twin, x = make_stack(device, depth=4)
    delay_compute_at_random(model, device)
    handle = offload(model, device, vram=size_of(model) // 2)
    if ring_holds == "one weight":
        handle.rebudget(vram=handle.report().minimum_bytes)
    results = [model(x + run) for run in range(50)]  # No comparison in between, which would drain the streams.
    assert all(torch.equal(result, twin(x + run)) for run, result in enumerate(results))


def test_late_copies_are_waited_for_and_the_wait_is_reported(device, monkeypatch):
    model, twin, x = make_stack(device)
    delay_copies(monkeypatch, device)
    handle = offload(model, device, vram=size_of(model) // 2)
    with handle.run():
        assert all(torch.equal(model(x), twin(x)) for _ in range(4))
    assert 0 < handle.report().waiting_seconds_per_step < handle.report().step_seconds


@pytest.mark.parametrize("short_step_first", [False, True])
def test_fault_3_every_other_step_runs_only_the_first_and_last_block(device, monkeypatch, short_step_first):
    model, twin, x = make_stack(device)
    delay_compute_at_random(model, device)
    handle = offload(model, device, vram=size_of(model) // 3)
    for step in range(12):
        only = (0, 7) if step % 2 != short_step_first else None
        assert torch.equal(model(x, only), twin(x, only))
    with handle.run():
        for _ in range(4):
            model(x)
            backend_for(device).synchronize()
    copies = count_copies(monkeypatch, device)
    model(x)
    streamer = handle._engine.streamers.scheduled
    assert sum(copies) == handle.report().streamed_bytes_per_step
    assert list(streamer._ahead) == streamer._ring._occupied


def test_a_step_that_loops_stops_making_events_and_teaches_one_turn(device, monkeypatch):
    monkeypatch.setattr(trace, "_MOST_USES", 50)
    model, twin, x = make_stack(device, depth=4)
    handle, backend, timed = offload(model, device, vram=size_of(model) // 3), backend_for(device), []
    record_event = backend.record_event
    monkeypatch.setattr(backend, "record_event", lambda **how: timed.extend(how) or record_event(**how))
    with handle.run():
        for _ in range(2):
            timed.clear()
            assert torch.equal(model(x, [0, 1, 2, 3] * 20), twin(x, [0, 1, 2, 3] * 20))
            assert 50 < len(timed) < 4 * 50 + 20
    assert len(handle._engine.tracer.order) == 12


def test_any_order_of_blocks_is_right(device):
    model, twin, x = make_stack(device)
    delay_compute_at_random(model, device)
    offload(model, device, vram=size_of(model) // 3)
    chance = random.Random(0)
    orders = [chance.choices(range(8), k=chance.randint(0, 12)) for _ in range(15)]
    orders = [order for order in orders for _ in range(chance.randint(1, 3))]
    results = [model(x, order) for order in orders]
    assert all(torch.equal(result, twin(x, order)) for result, order in zip(results, orders, strict=True))


@pytest.mark.parametrize("share", [0.3, 2])
@pytest.mark.parametrize("steps_before", [0, 3])
@pytest.mark.parametrize("cause", ["error in a layer", "cancel in a layer", "cancel by scope"])
def test_fault_7_a_step_that_stops_midway_leaves_nothing_pinned(device, share, steps_before, cause):
    model, twin, x = make_stack(device)
    layer, calls_left = model.blocks[4].down, [float("inf")]
    error = RuntimeError if cause == "error in a layer" else CancelledError

    def count_down():
        calls_left[0] -= 1
        if calls_left[0] == 0:
            raise error

    if cause != "cancel by scope":
        layer.forward = lambda x: count_down() or torch.nn.Linear.forward(layer, x)
    handle = offload(model, device, vram=int(size_of(model) * share))
    for _ in range(steps_before):
        model(x)
    calls_left[0] = 10 if cause == "cancel by scope" else 1
    with pytest.raises(error), handle.run(Scope(check=count_down if cause == "cancel by scope" else None)):
        model(x)
    assert handle.report().pinned_bytes == 0
    assert all(torch.equal(model(x), twin(x)) for _ in range(3))
    assert handle.free_vram() > 0 == handle.report().held_bytes


def assert_exact_on_plain_buffers(device):
    model, twin, x = make_stack(device)
    delay_compute_at_random(model, device)
    budget = size_of(model) // 2
    handle = offload(model, device, vram=budget)
    assert all(torch.equal(model(x), twin(x)) for _ in range(5))
    assert isinstance(handle._engine.residents.vbar._space, PlainSpace)
    assert 0 < handle.report().resident_bytes < handle.report().peak_vram_bytes <= budget


def test_fault_8_when_reserving_addresses_fails_plain_buffers_serve(device, monkeypatch):
    if device.type == "cuda":
        from spillway.offload_core.backends import cuda as backend_module

        name = "CudaReservation"
    else:
        backend_module, name = cpu, "HostReservation"
    reserve = getattr(backend_module, name)
    # More addresses than exist, so that the refusal is the system's own.
    monkeypatch.setattr(backend_module, name, lambda *arguments: reserve(*arguments[:-1], 1 << 62))
    assert_exact_on_plain_buffers(device)


@pytest.mark.parametrize(
    ("backend_class", "device_name"), [(Backend, "cpu"), pytest.param(TorchCudaBackend, "cuda:0", marks=needs_gpu)]
)
def test_backends_without_virtual_memory(monkeypatch, backend_class, device_name):
    device = torch.device(device_name)
    monkeypatch.setattr(arbiter.arbiter_for(device), "backend", backend_class(device))
    assert_exact_on_plain_buffers(device)


@pytest.mark.alone
def test_when_the_driver_has_less_than_it_reported_the_rest_streams(device, monkeypatch):
    from spillway.offload_core.backends.address_space import PagedSpace

    model, twin, x = make_stack(device)
    handle, commit, half = offload(model, device), PagedSpace.commit, size_of(twin) // 2

    def commit_up_to_half(space, offset, nbytes):
        if offset + nbytes > half:
            raise torch.OutOfMemoryError
        return commit(space, offset, nbytes)

    monkeypatch.setattr(PagedSpace, "commit", commit_up_to_half)
    assert all(torch.equal(model(x), twin(x)) for _ in range(4))
    assert handle.report().held_bytes <= half * 1.1
    assert handle.report().ring_bytes > 0
