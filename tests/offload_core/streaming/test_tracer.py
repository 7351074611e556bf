"""Which steps the tracer times and keeps, and what it reads from them."""

import math
import time

import pytest
import torch
from core_support import Stack, delay_copies

from spillway.offload_core import offload
from spillway.offload_core.backends import backend_for
from spillway.offload_core.backends.base import PastEvent, Transfer
from spillway.offload_core.base.sizes import MIB
from spillway.offload_core.streaming.trace import StepTrace, Timing
from spillway.offload_core.streaming.tracer import Tracer


def test_copies_that_readers_slowed_are_not_taken_for_a_slow_link():
    def copy_of(seconds):
        started, finished = PastEvent(), PastEvent()
        started.time, finished.time = 0, seconds
        return MIB, Transfer(started, finished)

    trace = StepTrace(transfers=[copy_of(1), *(copy_of(1.25) for _ in range(99))])
    assert trace.unhindered_link_rate() == pytest.approx(MIB)
    assert StepTrace().unhindered_link_rate() is None


def test_a_moment_has_the_latest_steps_of_the_last_run_alone(device):
    model, inputs = Stack(256, 24).requires_grad_(False), torch.ones(256, device=device)
    handle = offload(model, device, vram="4 MB")
    with handle.run():
        for _ in range(16):
            model(inputs)
    moment = handle._insight.moment()
    assert (len(moment.latest_seconds), moment.latest_seconds[-1]) == (7, moment.stats.step_seconds)
    with handle.run():
        assert handle._insight.moment().latest_seconds == moment.latest_seconds
        for _ in range(2):
            model(inputs)
    assert 1 <= len(handle._insight.moment().latest_seconds) <= 2


@pytest.mark.parametrize("vram", ["8 MB", "auto"])
def test_once_it_has_a_clear_step_a_watched_run_times_no_more_layers(device, monkeypatch, vram):
    model, x = Stack(256, 24).requires_grad_(False), torch.ones(256, device=device)
    handle, timed = offload(model, device, vram=vram), []
    backend = handle._engine.tracer._backend
    mark = backend.record_event
    monkeypatch.setattr(
        backend, "record_event", lambda **options: timed.append(options.get("timed", False)) or mark(**options)
    )

    def events_of_a_run(watched):
        handle._engine.tracer.is_watched = lambda: watched
        timed.clear()
        with handle.run():
            for _ in range(5):
                model(x)
        return sum(timed)

    while handle._engine.tracer._clearest is None or any(handle._engine.tracer._clearest.flaws):
        events_of_a_run(watched=True)
    events_of_a_run(watched=False)  # The planner tunes its split once.
    assert events_of_a_run(watched=False) == events_of_a_run(watched=True)
    assert handle.report().step_seconds > 0


def test_a_slow_step_that_loaded_gives_way_to_a_clean_one():
    model = Stack(64, 4).requires_grad_(False)
    handle = offload(model, "cpu")
    handle._engine.tracer.is_watched = lambda: True
    model(torch.ones(64))
    handle.free_vram()
    with model.blocks[0].register_forward_hook(lambda *_: time.sleep(0.5)), handle.run():
        model(torch.ones(64))
    slow = handle._insight.outlook().forecasts.own.compute_seconds
    with handle.run():
        model(torch.ones(64))
    assert slow >= 0.5
    assert handle._insight.outlook().forecasts.own.compute_seconds == pytest.approx(handle.report().step_seconds)


def test_a_step_with_a_pause_gives_way_to_the_next_runs():
    model = Stack(256, 24).requires_grad_(False)
    handle, pause = offload(model, "cpu", vram="8 MB"), 0.5

    def compute_seconds_after_a_run():
        with handle.run():
            for _ in range(2):
                model(torch.ones(256))
        return handle._insight.outlook().forecasts.own.compute_seconds

    with model.blocks[0].register_forward_hook(lambda *_: time.sleep(pause)):
        paused = [compute_seconds_after_a_run() for _ in range(2)]
    assert compute_seconds_after_a_run() < pause <= min(paused)


@pytest.mark.parametrize(("vram", "watched"), [("8 MB", False), ("auto", True)])
def test_the_cost_of_timing_each_layer_is_not_forecast(device, vram, watched):
    model, x = Stack(256, 24).requires_grad_(False), torch.ones(256, device=device)
    handle, pause = offload(model, device, vram=vram), 0.5
    handle._engine.tracer.is_watched = lambda: watched
    server = handle._engine.server
    model.blocks[0].register_forward_hook(lambda *_: time.sleep(pause * server._trace.times_layers))
    with handle.run():
        for _ in range(10):
            model(x)
    with_timing = handle._engine.tracer._clearest.profile_within(math.inf).compute_seconds
    assert 0 < handle._insight.outlook().forecasts.own.compute_seconds < with_timing - pause / 2


def test_the_wait_shrinks_with_the_step_when_the_link_recovers(monkeypatch):
    model = Stack(256, 24).requires_grad_(False)
    handle = offload(model, "cpu", vram="8 MB")
    with handle.run():
        for delay in (0.01, 0.01, 0.01, 0, 0, 0):
            with monkeypatch.context() as patch:
                delay_copies(patch, torch.device("cpu"), delay)
                model(torch.ones(256))
    assert 0 < handle.report().waiting_seconds_per_step < handle.report().step_seconds


def test_a_stall_of_the_host_is_not_taken_for_a_wait():
    tracer = Tracer(backend_for(torch.device("cpu")), {})

    def wait_of(step_seconds, nbytes, timed_wait=None):
        trace = StepTrace(times_layers=timed_wait is not None, streamed_bytes=nbytes)
        tracer._update_stats(Timing(step_seconds, timed_wait or 0.0, None), trace)
        return tracer.stats.waiting_seconds_per_step

    assert wait_of(2, MIB, timed_wait=1) == 1
    assert wait_of(40, MIB) == 2
    assert wait_of(3, MIB) == 1.5
    assert wait_of(40, 20 * MIB) == 20, "The timed step had skipped most layers."
