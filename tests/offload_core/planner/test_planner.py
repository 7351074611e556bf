import itertools
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spillway.offload_core.base.sizes import align_up
from spillway.offload_core.planner.addresses import address_order, block_of
from spillway.offload_core.planner.ring_layout import reuse_distances, ring_offsets
from spillway.offload_core.planner.split import Demand, choose_split
from spillway.offload_core.planner.step_model import Profile, Use, predict_step_seconds
from spillway.offload_core.planner.tiers import Streamed, Tier, choose_tiers

sizes_lists = st.lists(st.integers(1, 200), min_size=1, max_size=40)


def even_profile(count, seconds_each, rate=1.0):
    return Profile([Use(rank, 0.0, seconds_each) for rank in range(count)], rate)


@pytest.mark.parametrize(
    ("name", "block"),
    [
        ("diffusion_model.double_blocks.12.img_mlp.0.weight", "diffusion_model.double_blocks.12"),
        ("3.weight", "3"),
        ("fc1.weight", "fc1.weight"),
    ],
)
def test_a_block_is_the_first_numbered_module(name, block):
    assert block_of(name) == block


@given(st.lists(st.lists(st.integers(1, 100), min_size=1, max_size=6), min_size=1, max_size=10))
def test_every_prefix_leaves_the_blocks_level(blocks):
    names = [f"blocks.{b}.w{w}.weight" for b, block in enumerate(blocks) for w in range(len(block))]
    sizes = list(itertools.chain(*blocks))
    order = address_order(names, sizes)
    assert sorted(order) == list(range(len(sizes)))
    left, touched = Counter({f"blocks.{b}": sum(block) for b, block in enumerate(blocks)}), set()
    for index in order:
        left[block_of(names[index])] -= sizes[index]
        touched.add(block_of(names[index]))
        assert max(left.values()) - min(left[block] for block in touched) <= max(sizes)


def test_residents_of_equal_blocks_are_spread_along_the_step():
    order = address_order([f"blocks.{block}.weight" for block in range(16)], [1] * 16)
    assert sorted(order[:4]) == [0, 4, 8, 12]


@given(sizes_lists, st.integers(0, 600))
def test_ring_places_fit_and_each_waits_for_its_last_user(sizes, extra):
    ring = max(sizes) + extra
    offsets = ring_offsets(sizes, ring)
    assert all(0 <= offset <= ring - size for offset, size in zip(offsets, sizes, strict=True))
    cells = [set(range(offset, offset + size)) for offset, size in zip(offsets, sizes, strict=True)]
    for index, distance in enumerate(reuse_distances(sizes, offsets)):
        assert cells[index] & cells[index - distance]
        assert not any(cells[index] & cells[index - nearer] for nearer in range(1, distance))


def test_the_next_step_can_be_fetched_ahead_across_the_seam():
    sizes = [10] * 41  # Filling each lap in turn would leave the last with one weight.
    assert min(reuse_distances(sizes, ring_offsets(sizes, 50))) >= 4


def test_a_ring_smaller_than_a_weight_is_refused():
    with pytest.raises(ValueError, match="cannot hold"):
        ring_offsets([4, 9], 8)


@given(sizes_lists, st.integers(0, 600), st.floats(0, 300), st.data())
def test_a_prediction_lies_between_full_overlap_and_none(sizes, extra, seconds_each, data):
    residents = data.draw(st.integers(0, len(sizes)))
    predicted = predict_step_seconds(even_profile(len(sizes), seconds_each), sizes, residents, max(sizes) + extra)
    compute, link = seconds_each * len(sizes), sum(sizes[residents:])
    assert compute - 1e-6 <= predicted <= compute + link + 1e-6


@pytest.mark.parametrize(
    ("ring", "seconds_each", "expected"), [(10, 10, 400), (20, 10, 200), (20, 1, 200), (20, 30, 600)]
)
def test_one_slot_takes_turns_and_two_overlap(ring, seconds_each, expected):
    assert predict_step_seconds(even_profile(20, seconds_each), [10] * 20, 0, ring) == expected


@given(sizes_lists, st.sampled_from([1, 16, 64]), st.booleans(), st.booleans(), st.integers(0, 5000))
def test_a_split_fits_its_room_and_can_run(sizes, page, unsettled, traced, extra):
    prefix = [align_up(end, page) for end in itertools.accumulate(sizes, initial=0)]
    demand = Demand(prefix, sizes, max(sizes) * unsettled, page)
    room = demand.least_bytes + extra
    residents, ring = choose_split(demand, room, even_profile(len(sizes), 50.0) if traced else None)
    assert prefix[residents] + ring <= room
    assert ring % page == 0
    assert ring >= max([demand.largest_unsettled, *sizes[residents:]])
    assert (residents == len(sizes)) == (room >= demand.most_bytes)


def test_spare_memory_goes_to_residents_when_the_link_is_the_limit():
    demand = Demand(range(0, 1010, 10), [10] * 100, 0, 1)
    untraced, traced = choose_split(demand, 500, None), choose_split(demand, 500, even_profile(100, 0.01))
    assert traced.residents > untraced.residents


@given(sizes_lists, st.integers(-100, 4000), st.integers(-100, 8000))
def test_tiers_keep_to_their_room_and_waste_none(sizes, lockable, ram):
    tiers = choose_tiers([Streamed(size, size) for size in sizes], lockable, ram)
    held = {tier: [size for size, its in zip(sizes, tiers, strict=True) if its is tier] for tier in Tier}
    in_ram = sum(held[Tier.LOCKED] + held[Tier.CACHED])
    assert sum(held[Tier.LOCKED]) <= max(0, lockable)
    assert in_ram <= max(0, ram)
    assert all(in_ram + size > ram for size in held[Tier.DISK])


def test_a_weight_with_no_file_is_never_left_to_the_disk():
    assert choose_tiers([Streamed(10, 0), Streamed(10, 10)], -5, -5) == [Tier.CACHED, Tier.DISK]


@pytest.mark.parametrize("share_in_ram", [0.2, 0.5, 0.9])
def test_disk_reads_are_spread_over_the_step(share_in_ram):
    layers = {"mod": 54, "qkv": 126, "out": 90}
    names = [f"blocks.{block}.{layer}.weight" for block in range(40) for layer in layers]
    sizes = [*layers.values()] * 40
    order = address_order(names, sizes)
    tiers = choose_tiers([Streamed(sizes[index], sizes[index]) for index in order], 0, int(share_in_ram * sum(sizes)))
    by_quarter = Counter()
    for index, tier in zip(order, tiers, strict=True):
        by_quarter[index // 30] += sizes[index] * (tier is Tier.DISK)
    assert max(by_quarter.values()) - min(by_quarter.values()) <= 2 * max(sizes)
    assert min(by_quarter.values()) > 0
