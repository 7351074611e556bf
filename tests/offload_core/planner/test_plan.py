"""A plan follows from sizes alone."""

import dataclasses
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spillway.offload_core.planner.plan import Needs, plan
from spillway.offload_core.planner.split import Demand

PAGE = 256
pages = st.integers(1, 40).map(lambda count: count * PAGE)


@given(st.lists(pages, min_size=1, max_size=30), st.lists(pages, max_size=5), pages, st.integers(0, 1200 * PAGE))
def test_a_plan_fits_what_is_allowed_and_the_same_question_gets_the_same_plan(scheduled, on_demand, fixed, spare):
    prefix = [0, *itertools.accumulate(scheduled + on_demand)]
    needs = Needs(Demand(prefix[: len(scheduled) + 1], scheduled, 0, PAGE), prefix, fixed, 0, fixed)
    first = plan(needs, allowed := needs.least_bytes + spare, None)
    assert first.held_bytes + needs.scratch_bytes <= allowed
    assert first.split.ring_bytes >= max(scheduled[first.split.residents :], default=0)
    assert (first.split.residents == len(prefix) - 1) == (allowed >= needs.most_bytes)
    assert plan(needs, allowed, None) == first
    assert plan(needs, allowed, None, first) is first
    assert plan(needs, allowed + 1, None, first).generation == first.generation + 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.split = None
