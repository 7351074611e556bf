"""The plan of a whole job, from sizes alone."""

from hypothesis import given
from hypothesis import strategies as st

from spillway.offload_core.planner.job import FEWEST_PASSES_TO_DISPLACE, Stage, plan_job


def stage(size, passes, beside=100, **settings):
    return Stage("card", size, size, passes, min(size, 40), beside, **settings)


def planned(stages, vram, ram, lockable=10**6):
    return plan_job(stages, {"card": vram}, ram, lockable)


ENCODER, MODEL, VAE = stage(900, 1, beside=50), stage(2200, 4), stage(20, 8, beside=300)


def test_a_job_that_fits_has_no_limits():
    shares = planned([ENCODER, MODEL, VAE], vram=3500, ram=4000)
    assert [each[:3] for each in shares] == [(None, 900, 0), (None, 2200, 0), (None, 20, 0)]


def test_an_encoder_gets_only_the_vram_that_the_model_leaves():
    assert planned([ENCODER, MODEL], vram=800, ram=4000)[0].vram_bytes == ENCODER.streaming_bytes
    assert planned([ENCODER, MODEL], vram=2600, ram=4000)[0].vram_bytes == 300 + ENCODER.streaming_bytes
    assert planned([ENCODER._replace(passes=50), MODEL], vram=800, ram=4000)[0].vram_bytes is None
    assert planned([ENCODER._replace(priority=1), MODEL], vram=1200, ram=4000)[0].vram_bytes is None


def test_what_stays_in_vram_gets_no_ram_and_what_every_step_reads_comes_first():
    encoder, model, vae = planned([ENCODER, MODEL, VAE], vram=800, ram=2000)
    streamed = 2200 - (800 - 100 - 40)
    assert (model.kept_bytes, vae.kept_bytes, model.passing_bytes) == (streamed, 0, 0)
    assert encoder.kept_bytes == 2000 - streamed
    # The VAE's activations push out some of the model, which then has 480 that last.
    encoder, model, vae = planned([ENCODER, MODEL, VAE], vram=800, ram=900 + 20 + 2200 - 480)
    assert [each.kept_bytes for each in (encoder, model, vae)] == [900, 2200 - 480, 20]


def test_a_model_that_has_streamed_more_than_expected_keeps_that():
    assert planned([ENCODER, MODEL._replace(streamed_bytes=1600), VAE], vram=800, ram=2000)[1].kept_bytes == 1600


def test_a_few_steps_that_hide_the_disk_leave_their_ram_to_the_encoder():
    def kept(passes):
        return [each.kept_bytes for each in planned([ENCODER, stage(2200, passes, hidden_bytes=250)], 800, 2000)]

    assert kept(4) == [460 + 250, 1540 - 250]
    assert kept(30) == [460, 1540]  # Thirty times the reading is not worth the one wait.


def test_two_experts_take_turns_in_the_ram_that_neither_keeps():
    for share in planned([stage(1000, 10), stage(1000, 10)], vram=140, ram=1280):
        assert (share.kept_bytes, share.passing_bytes) == (280, 720)


def test_a_higher_priority_is_served_first_and_an_unused_model_last():
    stages = [ENCODER._replace(priority=1, vram_cap=40), MODEL, stage(500, 0, priority=1)]
    assert [each.kept_bytes + each.passing_bytes for each in planned(stages, vram=140, ram=3300)] == [900, 2200, 200]
    assert [each.lockable_bytes for each in planned(stages, vram=140, ram=3300, lockable=1000)] == [900, 100, 0]


stages = st.builds(
    stage,
    st.integers(1, 3000),
    st.sampled_from([0, 1, 2, 4, 30]),
    st.integers(0, 400),
    priority=st.integers(0, 2),
    vram_cap=st.none() | st.integers(40, 3000),
    lock_cap=st.none() | st.integers(0, 3000),
    streamed_bytes=st.integers(0, 3000),
    hidden_bytes=st.integers(0, 1000),
)


@given(st.lists(stages, min_size=1, max_size=5), st.integers(0, 6000), st.integers(-10, 9000), st.integers(-10, 9000))
def test_no_plan_promises_more_than_there_is(stages, vram, ram, lockable):
    shares = planned(stages, vram, ram, lockable)
    assert sum(each.kept_bytes for each in shares) + max(each.passing_bytes for each in shares) <= max(0, ram)
    for own, share in zip(stages, shares, strict=True):
        assert 0 <= share.lockable_bytes <= share.kept_bytes + share.passing_bytes <= own.ram_bytes
        assert share.lockable_bytes <= max(0, min(lockable, lockable if own.lock_cap is None else own.lock_cap))
        assert share.vram_bytes is None or (
            own.passes < FEWEST_PASSES_TO_DISPLACE and own.streaming_bytes <= share.vram_bytes <= max(40, vram)
        )
    if ram >= sum(each.ram_bytes for each in stages):
        assert [each.kept_bytes for each in shares] == [each.ram_bytes for each in stages]
