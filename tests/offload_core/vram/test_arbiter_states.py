"""Random histories of several models on one device, against the invariants."""

import gc

import pytest
import torch
from core_support import CancelledError, cancelling_at, make_stack, size_of
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from spillway.offload_core import BudgetTooSmallError, offload
from spillway.offload_core.base.priority import Priority
from spillway.offload_core.vram.arbiter import LIMIT_VARIABLE, arbiter_for

ANY = st.integers(0, 11)
PRIORITIES = st.sampled_from([priority.name for priority in Priority])
has_models = precondition(lambda self: self.models)


class Model:
    def __init__(self, device, depth, priority):
        self.module, twin, self.x = make_stack(device, depth, seed=depth)
        self.expected, self.priority, self.cap = twin(self.x), priority, None
        self.handle = offload(self.module, device, priority=priority)

    @property
    def held(self):
        return self.handle.report().held_bytes


class SharedDevice(RuleBasedStateMachine):
    def __init__(self, device, limit):
        super().__init__()
        self.device, self.limit, self.arbiter = device, limit, arbiter_for(device)
        self.models = []  # The least recently used first.

    def pick(self, number, as_most_recent=False):
        model = self.models[number % len(self.models)]
        if as_most_recent:
            self.models.append(self.models.pop(self.models.index(model)))
        return model

    def by_rank(self):
        return sorted(self.models, key=lambda model: Priority[model.priority])

    def require_paid_in_order(self, before):
        """None has paid while one of lower rank still holds anything."""
        ranked = [model for model in self.by_rank() if model in before]
        for position, model in enumerate(ranked):
            assert model.held <= before[model]
            assert model.held == before[model] or not any(lower.held for lower in ranked[:position])

    @initialize(priorities=st.tuples(PRIORITIES, PRIORITIES))
    def start_with_two_that_have_run(self, priorities):
        for depth, priority in zip((4, 3), priorities, strict=True):
            self.load(depth, priority)
            self.run(-1, 1)

    @precondition(lambda self: len(self.models) < 4)
    @rule(depth=st.integers(2, 5), priority=PRIORITIES)
    def load(self, depth, priority):
        self.models.append(Model(self.device, depth, priority))

    @has_models
    @rule(number=ANY, steps=st.integers(1, 3))
    def run(self, number, steps):
        model = self.pick(number, as_most_recent=True)
        before, earlier = {other: other.held for other in self.models if other is not model}, model.handle.report()
        with model.handle.run():
            for _ in range(steps):
                assert torch.equal(model.module(model.x), model.expected)
        report = model.handle.report()
        assert report.peak_vram_bytes <= (model.cap or self.limit)
        assert report.loaded_bytes <= report.weight_bytes - earlier.resident_bytes
        self.require_paid_in_order(before)
        higher = [other for other in before if Priority[other.priority] > Priority[model.priority]]
        if any(other.held < before[other] for other in higher):
            assert report.peak_vram_bytes <= report.minimum_bytes

    @has_models
    @rule(number=ANY, after_layers=st.integers(0, 8))
    def cancel(self, number, after_layers):
        model = self.pick(number, as_most_recent=True)
        with pytest.raises(CancelledError), model.handle.run(cancelling_at(after_layers)):
            while True:
                model.module(model.x)

    @has_models
    @rule(number=ANY, share=st.sampled_from([-0.01, 0, 0.2, 0.5, 2]))
    def budget(self, number, share):
        model = self.pick(number)
        report = model.handle.report()
        cap = report.minimum_bytes + int(share * report.weight_bytes)
        if share < 0:
            with pytest.raises(BudgetTooSmallError):
                model.handle.rebudget(vram=cap)
        else:
            model.handle.rebudget(vram=cap)
            model.cap = cap

    @has_models
    @rule(number=ANY, priority=PRIORITIES)
    def prioritize(self, number, priority):
        model = self.pick(number, as_most_recent=True)
        model.handle.prioritize(priority)
        model.priority = priority

    @rule(share=st.sampled_from([0.05, 0.3, 0.7, 2]))
    def evict(self, share):
        before, asked = {model: model.held for model in self.models}, int(share * self.limit)
        freed = self.arbiter.shed(asked)
        assert min(asked, sum(before.values())) <= freed == sum(before.values()) - self.arbiter.held_bytes()
        self.require_paid_in_order(before)

    @has_models
    @rule(number=ANY, how=st.sampled_from(["vram", "ram", "release", "drop"]))
    def free(self, number, how):
        model = self.pick(number)
        if how == "vram":
            assert (model.held, 0) == (model.handle.free_vram(), model.held)
        elif how == "ram":
            model.handle.free_ram()
            assert model.handle.report().locked_ram_bytes == 0
        else:
            self.models.remove(model)
            if how == "release":
                model.handle.release()
                assert torch.equal(model.module.to(self.device)(model.x), model.expected)

    @invariant()
    def budgets_hold_and_nothing_stays_pinned(self):
        assert self.arbiter.held_bytes() == sum(model.held for model in self.models) <= self.limit
        for model in self.models:
            assert model.handle.report().pinned_bytes == 0
            assert model.held <= (model.cap or self.limit)

    def teardown(self):
        for model in self.models:
            model.handle.release()
        self.models.clear()
        gc.collect()


def test_any_history_keeps_the_invariants(device, monkeypatch):
    limit = size_of(make_stack(device, depth=5)[0]) // 1024
    monkeypatch.setenv(LIMIT_VARIABLE, f"{limit} KB")
    histories = settings(max_examples=15, stateful_step_count=40)
    run_state_machine_as_test(lambda: SharedDevice(device, limit * 1024), settings=histories)
