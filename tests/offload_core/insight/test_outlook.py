"""What limits a step, what a remedy would give, and how the log and the panel say it."""

import logging
import re
import time

import pytest
import torch
from core_support import Stack, delay_copies
from hypothesis import given
from hypothesis import strategies as st

from spillway.offload_core import offload
from spillway.offload_core.backends import cpu
from spillway.offload_core.base.sizes import GIB, MIB, parse_size
from spillway.offload_core.encodings.eight_bit import EightBit
from spillway.offload_core.insight.advice import Headroom, best_remedy, link_advice
from spillway.offload_core.insight.insight import Place
from spillway.offload_core.insight.outlook import Forecasts, Limit, Outlook
from spillway.offload_core.planner.forecast import Forecast, SlowSource, WeightSize, curve, point_at
from spillway.offload_core.planner.step_model import Profile, Use
from spillway.offload_core.streaming.trace import RunStats

BUDGET = 4 * MIB
DECODING = "spillway.offload_core.insight.outlook.decoding_bytes_per_second"


@pytest.fixture
def kernels(monkeypatch):
    """As on a card, where decoding costs little."""
    monkeypatch.setattr(DECODING, lambda *_: 1e12)


def remedy(outlook, may_convert=True, **headroom):
    return best_remedy(outlook, Headroom(**headroom), may_convert, may_convert)


def point_with_more(outlook, nbytes):
    return point_at(outlook.forecasts.own, outlook.budget_bytes + nbytes, outlook.slow)


def after_a_run(weights="as stored", vram=BUDGET, device="cpu", steps=2, watched=False):
    torch.manual_seed(0)
    model = Stack(256, 24).requires_grad_(False).bfloat16()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.normal_(std=0.02)
    handle = offload(model, device, vram=vram, weights=weights)
    handle._engine.tracer.is_watched = lambda: watched
    with handle.run():
        for _ in range(steps):
            model(torch.ones(256, device=device).bfloat16())
    return handle


def outlook(handle, compute_seconds=0.1, latest_seconds=(), **run):
    """With made-up times, in which the copies of a step take a second."""
    engine = handle._engine
    uses = [
        Use(engine.residents.rank[each], 0, compute_seconds / len(engine.tracer.order)) for each in engine.tracer.order
    ]
    profile = Profile(uses, handle.report().streamed_bytes_per_step)
    residents = engine.residents
    forecasts = Forecasts(profile, residents.by_rank, engine.placement.needs.fixed_bytes, residents.vbar.page_bytes)
    return Outlook.after(RunStats(**run), forecasts, BUDGET, latest_seconds)


@pytest.fixture
def streamed():
    return after_a_run()


def test_a_slow_link_is_named_in_the_runs_line(monkeypatch, caplog, kernels):
    copy_now = cpu._move
    monkeypatch.setattr(cpu, "_move", lambda *job: time.sleep(0.01) or copy_now(*job))
    with caplog.at_level(logging.INFO):
        after_a_run()
    assert re.search(r"waiting for weights\. The link is the limit.*lossless.*int8", caplog.text)


def test_the_estimates_follow_what_the_encodings_really_stream(streamed, kernels):
    expected, as_stored = outlook(streamed, step_seconds=1), streamed.report().streamed_bytes_per_step
    assert expected.point().seconds == pytest.approx(1, 0.05)
    assert re.findall(r"(\w+) about", link_advice(expected)) == ["lossless", "int8"]
    smaller = {"lossless": ["int8", "int4"], "int8": ["int4"], "int4": []}
    assert [*expected.by_encoding()] == [*smaller]
    for name, (seconds, _) in expected.by_encoding().items():
        encoded = after_a_run(name)
        assert seconds == pytest.approx(max(0.1, encoded.report().streamed_bytes_per_step / as_stored), 0.15)
        assert encoded._insight.encoding() == name
        if encoded.report().streamed_bytes_per_step:
            assert [*outlook(encoded).by_encoding()] == smaller[name]


def test_another_budget_streams_what_was_forecast(streamed):
    forecast = point_with_more(outlook(streamed), 2 * MIB)
    assert forecast.streamed_bytes == after_a_run(vram=BUDGET + 2 * MIB).report().streamed_bytes_per_step
    assert forecast.seconds < 0.9


def test_each_limit_has_its_remedy(streamed, kernels):
    link, compute = outlook(streamed, step_seconds=1), outlook(streamed, compute_seconds=3, step_seconds=3)
    setting, value, expected, is_lossy = remedy(link, vram_bytes=GIB)
    assert (setting, expected, is_lossy) == ("vram", (pytest.approx(0.1, 0.03), True), False)
    assert parse_size(value).nbytes >= link.curve()[1].budget_bytes
    assert remedy(link, may_convert=False, vram_bytes=BUDGET + MIB)[:2] == ("vram", "auto")
    assert remedy(link)[:2] == ("weights", "lossless")  # Though int4 would be faster.
    assert remedy(outlook(after_a_run("lossless"), step_seconds=1)).is_lossy
    assert remedy(link, may_convert=False) is remedy(compute, vram_bytes=GIB, lockable_bytes=GIB) is None
    assert link_advice(compute) == link_advice(None) == ""
    staged = {"staged_bytes_per_step": link.point().streamed_bytes}
    assert outlook(streamed, step_seconds=1.05, **staged).limit is Limit.LINK
    assert outlook(streamed, step_seconds=1.2, disk_bytes_per_step=1000).limit is Limit.LINK
    short_of_ram = outlook(streamed, step_seconds=4, waiting_seconds_per_step=3.9, **staged)
    assert remedy(short_of_ram, lockable_bytes=GIB)[:3] == ("ram", "auto", (pytest.approx(1, 0.05), False))
    assert remedy(short_of_ram, may_convert=False, lockable_bytes=0) is None
    assert link_advice(short_of_ram).startswith(". RAM is the limit")


@pytest.mark.parametrize(("over_the_forecast", "is_trusted"), [(1.05, True), (1.12, False)])
def test_a_forecast_that_is_raised_to_pythons_time_is_trusted_only_if_little(
    streamed, kernels, over_the_forecast, is_trusted
):
    link = outlook(streamed, step_seconds=1)
    link.forecasts.python_seconds = over_the_forecast * link.by_encoding()["lossless"].seconds
    assert link.by_encoding()["lossless"] == (link.forecasts.python_seconds, is_trusted)


def test_decoding_is_counted_and_an_encoding_without_kernels_is_not_advised(streamed, monkeypatch):
    assert outlook(streamed).by_encoding() == {}
    monkeypatch.setattr(DECODING, lambda *_: streamed.report().weight_bytes)
    assert outlook(streamed, compute_seconds=3).by_encoding()["lossless"].seconds == pytest.approx(3 + 1.7, 0.05)


@pytest.mark.parametrize(("last", "limit"), [(1, Limit.LINK), (4, Limit.STAGING)])
@pytest.mark.parametrize(
    ("earlier", "is_trusted"),
    [((1.03,) * 6, True), ((1, 1, 1.3, 1, 1, 1), True), ((1.3, 1.3, 1.3, 1, 1, 1), False), ((0.9,) * 6, False)],
    ids=["steady", "one pause", "sped up", "slowed down"],
)
def test_no_forecast_is_trusted_after_steps_that_drifted(streamed, last, limit, earlier, is_trusted):
    run = {"staged_bytes_per_step": streamed.report().streamed_bytes_per_step, "waiting_seconds_per_step": last - 0.1}
    after = outlook(streamed, latest_seconds=[last * each for each in (*earlier, 1)], step_seconds=last, **run)
    assert (after.limit, after.with_vram(BUDGET).is_trusted) == (limit, is_trusted)


def test_a_forecast_that_may_be_far_off_is_not_trusted(streamed, kernels):
    assert outlook(streamed, step_seconds=1).with_vram(GIB).is_trusted
    assert not outlook(streamed, step_seconds=1.3).with_vram(GIB).is_trusted  # The step is not understood.
    quick = outlook(streamed, compute_seconds=0.001, step_seconds=1)
    assert not quick.with_vram(GIB).is_trusted
    assert quick.by_encoding()["int4"] == (quick.forecasts.python_seconds, False)
    run = {"step_seconds": 2, "disk_bytes_per_step": GIB}
    assert not outlook(streamed, waiting_seconds_per_step=1.9, **run).with_vram(GIB).is_trusted
    disk = outlook(streamed, compute_seconds=0.8, waiting_seconds_per_step=1.2, **run)
    assert disk.with_vram(GIB).is_trusted
    assert not outlook(streamed, waiting_seconds_per_step=1, **run).with_vram(GIB).is_trusted
    assert not disk.with_locked_ram(disk.point().streamed_bytes // 2).is_trusted  # The two may overlap, or not.


@pytest.mark.parametrize(("compute_seconds", "is_trusted"), [(0.5, False), (1.5, True)])
def test_a_link_that_was_timed_beside_readers_gives_no_time_for_a_step_that_it_limits(
    streamed, compute_seconds, is_trusted
):
    run = {"step_seconds": 4, "waiting_seconds_per_step": 4 - compute_seconds, "staged_bytes_per_step": GIB}
    short_of_ram = outlook(streamed, compute_seconds, **run)
    assert short_of_ram.with_vram(BUDGET).is_trusted
    assert short_of_ram.with_locked_ram(GIB).is_trusted == is_trusted


def test_a_runs_times_are_told_apart_and_taken_once(monkeypatch):
    delay_copies(monkeypatch, torch.device("cpu"), 0.01)
    insight = after_a_run(steps=3)._insight
    times = insight.take_times()
    assert (times.steps, insight.take_times()) == (3, None)
    assert min(times.loading_seconds, times.waiting_seconds) > 0.01
    assert times.loading_seconds + times.waiting_seconds < times.stepping_seconds < times.ended - times.started


def test_only_the_bytes_that_do_not_fit_in_ram_are_as_slow_as_the_disk(streamed):
    disk = outlook(streamed, step_seconds=10, staged_bytes_per_step=4 * MIB, disk_bytes_per_step=2 * MIB)
    assert (disk.limit, link_advice(disk), remedy(disk, lockable_bytes=GIB)) == (Limit.DISK, "", None)
    assert disk.point().seconds == pytest.approx(10)
    assert point_with_more(disk, MIB).seconds == pytest.approx(5, 0.3)
    assert point_with_more(disk, 3 * MIB) == point_with_more(outlook(streamed), 3 * MIB)


@given(
    st.lists(st.integers(1, 1000), min_size=1, max_size=40),
    st.floats(0.001, 100),
    st.none() | st.builds(SlowSource, st.integers(0, 5000), st.floats(0.001, 1)),
)
def test_the_curve_runs_from_the_smallest_budget_to_full_speed(sizes, seconds_each, slow):
    profile = Profile([Use(rank, 0, seconds_each) for rank in range(len(sizes))], link_bytes_per_second=100)
    forecast = Forecast(profile, [WeightSize(size, size) for size in sizes], fixed_bytes=7, page_bytes=16)
    (points, enough), compute = curve(forecast, slow), seconds_each * len(sizes)
    budgets = [point.budget_bytes for point in points]
    assert budgets == sorted(set(budgets))
    assert max(sizes) + 7 <= budgets[0] < max(sizes) + 7 + 16
    assert points[-1][1:] == (pytest.approx(compute), 0)
    assert all(point.seconds >= 0.999 * max(compute, point.streamed_bytes / 100 - max(sizes) / 100) for point in points)
    assert enough == next(point for point in points if point.seconds <= 1.02 * forecast.compute_seconds)


@pytest.mark.parametrize("route", ["direct", "staged"])
def test_a_streamed_model_has_an_outlook_after_its_second_step(device, monkeypatch, route):
    monkeypatch.setenv("SPILLWAY_HOST_ROUTE", route)
    assert after_a_run(device=device, vram="8 MB", steps=1)._insight.outlook() is None
    handle = after_a_run(device=device, vram="8 MB")
    assert handle._insight.outlook().point().seconds > 0
    assert handle._insight.outlook().forecasts is handle._insight.outlook().forecasts


def test_the_layers_of_a_resident_model_are_timed_only_while_it_is_watched(device):
    unwatched, watched = (after_a_run(vram="auto", device=device, steps=4, watched=each) for each in (False, True))
    assert (unwatched.report().step_seconds > 0, unwatched._insight.outlook()) == (True, None)
    assert watched.report().step_seconds > 0
    assert watched._insight.outlook().limit is Limit.COMPUTE
    assert watched._insight.outlook().curve()[0][0].streamed_bytes > 0


def test_a_run_that_hardly_waits_makes_no_forecast_for_its_line(caplog):
    model = Stack(256, 24).requires_grad_(False)
    handle = offload(model, "cpu", vram="8 MB")
    model.blocks[0].register_forward_hook(lambda *_: time.sleep(0.5))
    with caplog.at_level(logging.INFO), handle.run():
        model(torch.ones(256))
        model(torch.ones(256))
    assert caplog.text.endswith("waiting for weights\n")
    assert handle._insight._latest is None


def test_an_earlier_runs_outlook_outlasts_a_new_budget_but_not_a_new_workload(streamed):
    tracer, seconds = streamed._engine.tracer, streamed._insight.outlook().point().seconds
    tracer.stats.step_seconds, tracer.latest_seconds = seconds, (seconds,)  # Whatever the load.
    moment = streamed._insight.moment()
    before = streamed._insight.outlook()
    streamed.rebudget(vram=2 * BUDGET)
    tracer.stats.step_seconds = 1000
    assert streamed._insight.outlook(moment) == before != streamed._insight.outlook()
    clearest = streamed._engine.tracer._clearest
    streamed._engine.tracer.begin_run(new_workload=True)
    streamed._engine.tracer._clearest = clearest  # As if that had been timed too.
    assert streamed._insight.outlook() is not None
    assert streamed._insight.outlook(moment) is None


def test_the_verdict_stands_while_the_next_run_has_timed_nothing(streamed):
    run = streamed._engine.tracer.stats
    run.step_seconds, run.disk_bytes_per_step = 1000, 2 * MIB
    before = streamed._insight.outlook()
    with streamed.run():
        assert streamed._insight.outlook() == before
    assert before.limit is Limit.DISK


def test_layers_are_listed_in_running_order_with_their_place(mapped, device):
    model, _, x = mapped
    model.forward = lambda x: torch.nn.Sequential(*reversed(model.blocks))(x)
    handle = offload(model, device, vram=sum(each.nbytes for each in model.parameters()) // 2)
    model(x)
    model(x)
    layers, report = handle._insight.layers(), handle.report()
    blocks = [int(layer.name.split(".")[1]) for layer in layers if layer.name.startswith("blocks.")]
    assert blocks == sorted(blocks, reverse=True)
    assert sum(layer.nbytes for layer in layers if layer.place is Place.RAM) == report.streamed_bytes_per_step
    assert 0.9 * report.resident_bytes < sum(layer.nbytes for layer in layers if layer.place is Place.VRAM)
    handle.free_vram()
    handle.free_ram()
    assert {layer.place for layer in handle._insight.layers()} == {Place.DISK}


def test_8_bit_is_advised_where_compute_is_the_limit_and_the_card_has_it(streamed, monkeypatch):
    assert outlook(streamed, compute_seconds=3).in_eight_bits() is None
    monkeypatch.setattr("spillway.offload_core.insight.outlook.faster_eight_bit_for", lambda _: EightBit("int8"))
    advised = remedy(outlook(streamed, compute_seconds=3, step_seconds=3))
    assert advised == ("compute", "8-bit", (pytest.approx(1.85, 0.03), False), True)
    assert remedy(link := outlook(streamed)) is None
    assert link.in_eight_bits().seconds < 0.55 * link.point().seconds
