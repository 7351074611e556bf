import errno
import itertools
import mmap
import random
import threading
import time

import pytest
import torch
from core_support import delay_compute_at_random, delay_copies, make_stack, size_of, stall_compute
from hypothesis import given
from hypothesis import strategies as st
from ram_support import before_native_reads, settle, watch_reads

from spillway.offload_core import Scope, offload, to_mmap
from spillway.offload_core.backends import backend_for
from spillway.offload_core.base.sizes import KIB
from spillway.offload_core.files import file_map
from spillway.offload_core.files.file_reads import SECTOR
from spillway.offload_core.ram import locker, staging_slot
from spillway.offload_core.ram.staging_slot import cut_into_chunks
from spillway.offload_core.weights.source import Source
from spillway.system import native_calls


def half_resident(mapped, device, **settings):
    return offload(mapped[0], device, vram=size_of(mapped[1]) // 2, **settings)


@pytest.fixture
def staged(monkeypatch):
    monkeypatch.setenv("SPILLWAY_HOST_ROUTE", "staged")


def test_direct_locks_the_files_own_pages_and_only_those_that_stream(mapped, driver, device):
    handle = half_resident(mapped, device)
    report = settle(handle, *mapped)
    streamed = report.streamed_bytes_per_step
    if not driver.bytes_locked(in_file=True) and device.type == "cuda":
        pytest.skip("this driver does not register read-only file maps")
    assert streamed <= driver.bytes_locked(in_file=True) == report.locked_ram_bytes <= streamed + 48 * mmap.PAGESIZE
    assert driver.bytes_locked(in_file=False) == report.staged_bytes_per_step == 0
    handle.free_ram()
    assert driver.locked == {}
    assert torch.equal(mapped[0](mapped[2]), mapped[1](mapped[2]))


@pytest.mark.parametrize("reason", ["forced", "refused"])
def test_pinned_serves_where_direct_does_not(mapped, driver, device, monkeypatch, reason):
    if reason == "forced":
        monkeypatch.setenv("SPILLWAY_HOST_ROUTE", "pinned")
    else:
        driver.refuses = lambda read_only: read_only
    handle = half_resident(mapped, device)
    report = settle(handle, *mapped)
    assert driver.bytes_locked(in_file=True) == 0
    assert driver.bytes_locked(in_file=False) == report.streamed_bytes_per_step
    handle.release()
    assert driver.locked == {}


@pytest.mark.parametrize("pins_too", [False, True])
def test_fault_b10_direct_is_tried_again_after_a_refusal(mapped, driver, device, pins_too):
    handle = half_resident(mapped, device)
    settle(handle, *mapped)
    if not driver.bytes_locked(in_file=True) and device.type == "cuda":
        pytest.skip("this driver does not register read-only file maps")
    handle.free_ram()
    driver.refuses = lambda read_only: read_only or pins_too
    settle(handle, *mapped)
    copies = driver.locked.copy()
    settle(handle, *mapped)
    assert (driver.locked, driver.bytes_locked(in_file=True)) == (copies, 0)
    driver.refuses = lambda read_only: False
    streamed = settle(handle, *mapped).streamed_bytes_per_step
    assert driver.bytes_locked(in_file=False) == 0 < streamed <= driver.bytes_locked(in_file=True)


def test_fault_b10_a_driver_that_takes_only_the_probe_is_asked_ever_less_often(mapped, driver, device, monkeypatch):
    backend, copies = backend_for(device), []
    register, copied = backend.register, locker.Locks._copied
    monkeypatch.setattr(
        backend,
        "register",
        lambda at, n, read_only: not (read_only and n > mmap.PAGESIZE) and register(at, n, read_only),
    )
    handle = half_resident(mapped, device)
    for _ in range(3):
        settle(handle, *mapped)
    monkeypatch.setattr(locker.Locks, "_copied", lambda *job: copies.append(None) or copied(*job))
    assert [settle(handle, *mapped, steps=1).staged_bytes_per_step for _ in range(2)] == [0, 0]
    assert not copies


@pytest.mark.parametrize("route", ["direct", "pinned", "staged"])
def test_fault_c7_without_locking_nothing_is_registered(mapped, driver, device, monkeypatch, caplog, route):
    monkeypatch.setenv("SPILLWAY_HOST_ROUTE", route)
    handle = half_resident(mapped, device)
    handle._engine.host.restrict(locking=False, overlap=True)
    assert settle(handle, *mapped).staged_bytes_per_step > 0
    assert handle._engine.host.own_copy("state", torch.ones(64 * KIB)).source.locked is None
    assert driver.peak_bytes == 0
    assert "pinned" not in caplog.text


@pytest.mark.parametrize("route", ["direct", "staged"])
def test_fault_c7_without_overlap_a_copy_runs_alone(mapped, device, monkeypatch, route):
    monkeypatch.setenv("SPILLWAY_HOST_ROUTE", route)
    handle, ran_alone = half_resident(mapped, device), []
    host, backend = handle._engine.host, backend_for(device)
    host.restrict(locking=True, overlap=False)
    send = host.send

    def watched(*copy, **options):
        stall_compute(device, 0.002)
        computed = backend.record_event()
        transfer = send(*copy, **options)
        ran_alone.append(transfer.finished.query() and computed.query())
        return transfer

    monkeypatch.setattr(host, "send", watched)
    delay_copies(monkeypatch, device, seconds=0.0005)
    settle(handle, *mapped, steps=2)
    assert set(ran_alone) == {True}


def test_steps_do_not_wait_for_pinned_copies(mapped, device, monkeypatch):
    monkeypatch.setenv("SPILLWAY_HOST_ROUTE", "pinned")
    (model, twin, x), handle, may_pin = mapped, half_resident(mapped, device), threading.Event()
    locks = handle._engine.host._locks
    lock = locks.lock
    monkeypatch.setattr(locks, "lock", lambda source: may_pin.wait(30) and lock(source))
    assert all(torch.equal(model(x), twin(x)) for _ in range(3))
    assert handle.report().staged_bytes_per_step == handle.report().streamed_bytes_per_step > 0
    may_pin.set()
    assert settle(handle, *mapped).staged_bytes_per_step == 0


@pytest.mark.parametrize("route", ["direct", "pinned"])
def test_only_direct_locks_ahead_of_the_first_step(mapped, driver, device, monkeypatch, route):
    monkeypatch.setenv("SPILLWAY_HOST_ROUTE", route)
    (model, twin, x), handle, staged_bytes = mapped, half_resident(mapped, device), []
    host = handle._engine.host
    for layer in (each for each in model.modules() if isinstance(each, torch.nn.Linear)):
        layer.register_forward_hook(
            lambda *_: host._locker.finish_locking() or staged_bytes.append(host.staged_bytes())
        )
    assert torch.equal(model(x), twin(x))
    if route == "direct" and not driver.bytes_locked(in_file=True) and device.type == "cuda":
        pytest.skip("this driver does not register read-only file maps")
    assert (staged_bytes[len(staged_bytes) // 2] == 0) == (route == "direct")


def test_a_cancel_stops_locking_ahead(mapped, device, monkeypatch):
    (model, _, x), handle, may_lock = mapped, half_resident(mapped, device), threading.Event()
    host = handle._engine.host
    lock, host._locks.direct_works = host._locks.lock, True
    monkeypatch.setattr(host._locks, "lock", lambda source: may_lock.wait(30) and lock(source))

    def cancel_once_locking():
        if host._locker._jobs:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), handle.run(Scope(check=cancel_once_locking)):
        model(x)
    may_lock.set()
    host._locker.finish_locking()
    assert host.staged_bytes() > 0
    assert settle(handle, *mapped).staged_bytes_per_step == 0


@pytest.mark.parametrize("loop", ["native", "in Python"])
def test_once_the_ring_is_allocated_readers_run_no_python(mapped, device, staged, monkeypatch, loop):
    if loop == "in Python":
        monkeypatch.setattr(native_calls, "native_loop", lambda: None)
    elif native_calls.native_loop() is None:
        pytest.skip("needs an x86-64 processor")
    calls = []
    monkeypatch.setattr(threading, "_profile_hook", lambda *_: calls.append(threading.current_thread().name))
    handle = half_resident(mapped, device)
    settle(handle, *mapped)
    assert any(name.startswith("spillway-read") for name in calls)
    calls.clear()
    assert settle(handle, *mapped).staged_bytes_per_step > 0
    assert any(name.startswith("spillway-read") for name in calls) == (loop == "in Python")


@pytest.mark.parametrize("route", ["direct", "pinned", "staged"])
def test_a_model_that_fits_in_vram_keeps_no_ram_locked(mapped, driver, device, monkeypatch, route):
    monkeypatch.setenv("SPILLWAY_HOST_ROUTE", route)
    (model, twin, x), handle = mapped, offload(mapped[0], device)
    assert all(torch.equal(model(x), twin(x)) for _ in range(2))
    assert (driver.locked, handle.report().locked_ram_bytes) == ({}, 0)
    assert 0 < driver.peak_bytes <= size_of(twin) // 4


def test_staged_locks_only_its_ring_and_reads_each_weight_once_a_step(mapped, driver, device, staged, monkeypatch):
    (model, _, x), handle = mapped, half_resident(mapped, device)
    streamed = settle(handle, *mapped).streamed_bytes_per_step
    reads = watch_reads(monkeypatch)
    for _ in range(20):
        model(x)
    assert 18 * streamed < sum(nbytes for _, nbytes, _ in reads) < 23 * streamed
    assert driver.bytes_locked(in_file=True) == 0 < driver.peak_bytes <= size_of(mapped[1]) // 4
    assert handle.report().staged_bytes_per_step == streamed


def test_staged_reads_ahead_of_the_step(mapped, device, staged, monkeypatch):
    handle = half_resident(mapped, device)
    reads = watch_reads(monkeypatch)
    handle._engine.steps.prepare()
    first = handle._engine.parameters.large[0]
    while not handle._engine.host.is_ready(first):
        time.sleep(0.001)
    assert sum(nbytes for _, nbytes, _ in reads) >= first.form.wire.nbytes


@pytest.mark.parametrize("late", ["reads", "copies", "compute"])
@pytest.mark.parametrize("ring", ["smaller than a weight", "several weights"])
def test_staged_is_exact_under_delay_and_in_any_order(mapped, device, staged, monkeypatch, late, ring):
    (model, twin, x), chance, read_at = mapped, random.Random(0), file_map.read_at
    if late == "reads":
        monkeypatch.setattr(file_map, "read_at", lambda *read: time.sleep(chance.random() * 0.001) or read_at(*read))
        before_native_reads(monkeypatch, lambda: time.sleep(chance.random() * 0.001) or True)
    elif late == "copies":
        delay_copies(monkeypatch, device, seconds=0.0005)
    else:
        delay_compute_at_random(model, device)
    largest = model.blocks[0].up.weight.nbytes
    half_resident(mapped, device, ram=2 * largest if ring == "smaller than a weight" else "auto")
    shuffle = random.Random(1)
    orders = [None] * 3 + [(0, 7), None] * 2 + [shuffle.choices(range(8), k=6) for _ in range(3)] * 2
    results = [model(x, order) for order in orders]
    assert all(torch.equal(result, twin(x, order)) for result, order in zip(results, orders, strict=True))


def test_a_disk_that_goes_away_fails_the_step_and_no_later_one(mapped, device, staged, monkeypatch):
    model, _, x = mapped

    def fail(*read):
        raise OSError(errno.EIO, "Input/output error")

    handle = half_resident(mapped, device)
    settle(handle, *mapped)
    with monkeypatch.context() as outage:
        outage.setattr(file_map, "read_at", fail)
        before_native_reads(outage, lambda: False)
        with pytest.raises(OSError, match="Input/output error"):
            for _ in range(3):
                model(x)
    assert settle(handle, *mapped).pinned_bytes == 0


@pytest.mark.parametrize("error", [OSError, MemoryError])
def test_no_memory_for_pinned_copies_is_only_slower(mapped, device, monkeypatch, error):
    def refuse(nbytes, error=OSError):
        raise error

    monkeypatch.setenv("SPILLWAY_HOST_ROUTE", "pinned")
    monkeypatch.setattr(staging_slot, "anonymous_pages", refuse)
    monkeypatch.setattr(locker, "anonymous_pages", lambda nbytes: refuse(nbytes, error))
    assert settle(half_resident(mapped, device), *mapped).locked_ram_bytes == 0


@pytest.mark.parametrize("route", ["direct", "pinned"])
@pytest.mark.parametrize("first_refused", [0, 5, 20])
def test_fault_14_the_nth_pin_fails(mapped, driver, device, monkeypatch, caplog, route, first_refused):
    monkeypatch.setenv("SPILLWAY_HOST_ROUTE", route)
    pins = itertools.count()
    driver.refuses = lambda read_only: next(pins) >= first_refused
    handle = half_resident(mapped, device)
    for _ in range(2):
        assert settle(handle, *mapped).staged_bytes_per_step > 0
    assert sum("no more RAM can be locked" in message for message in caplog.messages) == 1
    assert torch.ones(4, device=device).sum().item() == 4
    driver.refuses = lambda read_only: False
    assert settle(handle, *mapped).staged_bytes_per_step == 0


@pytest.mark.parametrize("tied_by", ["identity", "memory"])
def test_fault_14_a_tied_weight_is_pinned_twice(mapped, driver, device, caplog, tied_by):
    model, twin, _ = mapped
    for each in (model, twin):
        shared = each.blocks[0].up.weight
        for block in each.blocks[1:]:
            block.up.weight = shared if tied_by == "identity" else torch.nn.Parameter(shared.detach(), False)
    handle = offload(model, device, vram=size_of(twin) // 5)
    assert settle(handle, *mapped).staged_bytes_per_step == 0
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    assert torch.ones(4, device=device).sum().item() == 4


def test_fault_14_the_drivers_own_refusal_leaves_no_error(device):
    if device.type != "cuda":
        pytest.skip("only a GPU's driver refuses")
    from spillway.offload_core.backends.torch_cuda import TorchCudaBackend
    from spillway.offload_core.base.system_ram import anonymous_pages

    pages = anonymous_pages(64 * KIB)
    for backend in (backend_for(device), TorchCudaBackend(device)):
        assert [backend.register(pages.data_ptr(), pages.numel(), read_only=False) for _ in range(2)] == [True, False]
        assert torch.ones(4, device=device).sum().item() == 4
        backend.unregister(pages.data_ptr())


def test_the_planner_gets_times_only_from_a_step_that_stages_nothing(mapped, driver, device):
    (model, _, x), may_lock = mapped, threading.Event()
    driver.refuses = lambda read_only: read_only and not may_lock.wait(30)
    handle = half_resident(mapped, device)
    engine = handle._engine
    with handle.run():
        for _ in range(4):
            model(x).sum().item()
        assert handle.report().step_seconds > 0
        assert engine.tracer.profile is None
        may_lock.set()
        engine.host._locker.finish_locking()
        model(x)
    assert engine.tracer.profile is not None


def test_a_dropped_model_leaves_no_locks_and_no_threads(driver, device):
    before = set(threading.enumerate())
    model, twin, x = make_stack(device)
    handle = offload(model, device, vram=size_of(twin) // 2, ram=size_of(twin) * 3 // 2)
    settle(handle, model, twin, x)
    assert driver.locked
    del model, handle
    for thread in set(threading.enumerate()) - before:
        if not thread.name.startswith("spillway-copy"):  # The CPU's copy stream serves all models.
            thread.join(30)
            assert not thread.is_alive()
    assert driver.locked == {}


@given(
    st.lists(st.tuples(st.integers(0, 40_000), st.integers(0, 30_000), st.booleans()), max_size=6), st.integers(1, 5)
)
def test_chunks_carry_every_byte_once_and_share_no_sector(stored_bytes, parts, sectors):
    source = Source("w", [stored_bytes[in_file][start : start + length] for start, length, in_file in parts])
    carried = []
    for chunk in cut_into_chunks(source, sectors * SECTOR):
        free_from = 0
        for (offset, data), span, position in chunk:
            assert free_from <= position < position + data.numel() <= sectors * SECTOR
            assert position % SECTOR == (span.offset % SECTOR if span else 0)
            assert span is None or span.file_map.address + span.offset == data.data_ptr()
            free_from = -(-(position + data.numel()) // SECTOR) * SECTOR
            carried += range(offset, offset + data.numel())
    assert carried == [at for offset, data in source.pieces for at in range(offset, offset + data.numel())]


@pytest.fixture(scope="module")
def stored_bytes(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPILLWAY_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        private = torch.zeros(70_000, dtype=torch.uint8)
        return {False: private, True: to_mmap(private)}


def test_an_unknown_route_is_refused(monkeypatch):
    monkeypatch.setenv("SPILLWAY_HOST_ROUTE", "carrier pigeon")
    with pytest.raises(ValueError, match=r"SPILLWAY_HOST_ROUTE.*direct, pinned, staged"):
        offload(torch.nn.Linear(8, 8), "cpu")
