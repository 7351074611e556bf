"""Experts, fetched when routed to."""

import copy
import gc
import weakref

import pytest
import torch
from core_support import (
    CancelledError,
    cancelling_at,
    count_copies,
    delay_compute_at_random,
    delay_copies,
    make_stack,
    size_of,
)
from hypothesis import given
from hypothesis import strategies as st

from spillway.offload_core import expert_bank, is_resident, offload
from spillway.offload_core.planner.promotion import Expert, trades
from spillway.offload_core.weights.weight import Weight

EXPERTS = 8
DEPTH = 3


class Listed(torch.nn.ModuleList):
    def __init__(self, width):
        super().__init__(torch.nn.Linear(width, width, bias=False) for _ in range(EXPERTS))

    def forward(self, x, expert):
        return self[expert](x)


class Stacked(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(EXPERTS, width, width) / width**0.5)

    def forward(self, x, expert):
        return torch.nn.functional.linear(x, self.weight[expert])


class Mixture(torch.nn.Module):
    def __init__(self, stack, bank):
        super().__init__()
        self.blocks = stack.blocks
        self.banks = torch.nn.ModuleList(expert_bank(bank(stack.width)) for _ in stack.blocks)
        self.expert_bytes = 4 * stack.width**2

    def forward(self, x, chosen):
        for block, bank in zip(self.blocks, self.banks, strict=True):
            x = block(x) + sum(bank(x, expert) for expert in chosen)
        return x


@pytest.fixture(params=[Listed, Stacked])
def mixture(request, device):
    stack, _, x = make_stack(device, DEPTH)
    model = Mixture(stack, request.param).requires_grad_(False)
    return model, copy.deepcopy(model).to(device), x


def room_for_experts(model, count):
    """Every ordinary weight, the experts' ring, `count` experts of each bank, and less than one more."""
    return size_of(model.blocks) + int((2.7 + DEPTH * count) * model.expert_bytes)


def route(mixture, chosen, steps=1):
    model, twin, x = mixture
    for _ in range(steps):
        assert torch.equal(model(x, chosen), twin(x, chosen))


def test_only_the_routed_experts_are_fetched_and_the_schedule_stands(device, mixture, monkeypatch):
    model, budget = mixture[0], size_of(mixture[0].blocks) * 3 // 4
    with offload(model, device, vram=budget) as handle:
        route(mixture, [0, 1], steps=6)
        handle._engine.host._locker.finish_locking()
        scheduled = handle._engine.placement.schedule()
        assert scheduled
        monkeypatch.setattr(Weight, "read", None)
        monkeypatch.setattr(handle._engine.placement, "_plan_within", lambda *_: handle._engine.placement.plan)
        monkeypatch.setattr(handle._engine.streamers.scheduled, "_fetch_out_of_turn", None)
        for chosen in ([7], [5, 2, 3], []):
            route(mixture, chosen)
            expected = sum(each.form.wire.data_bytes for each in scheduled) + DEPTH * len(chosen) * model.expert_bytes
            assert handle.report().streamed_bytes_per_step == expected
        assert handle.report().peak_vram_bytes <= budget


@pytest.mark.parametrize("weights", ["as stored", "lossless"])
def test_the_most_used_experts_become_resident_and_follow_a_change(device, mixture, monkeypatch, weights):
    model = mixture[0]
    if weights == "lossless":
        mixture = model.bfloat16(), mixture[1].bfloat16(), mixture[2].bfloat16()
        model.expert_bytes //= 2
    with offload(model, device, weights=weights) as handle:
        handle.rebudget(budget := room_for_experts(model, 2) + handle._engine.placement.needs.scratch_bytes)
        for favourites in ([6, 7], [3, 4]):
            route(mixture, range(EXPERTS))
            route(mixture, favourites, steps=40)
            copies = count_copies(monkeypatch, device)
            route(mixture, favourites, steps=2)
            assert copies == []
            assert is_resident(model.blocks)
            assert not is_resident(model.banks)
        assert handle.report().peak_vram_bytes <= budget


def test_even_routing_moves_no_expert(device, mixture):
    with offload(mixture[0], device, vram=room_for_experts(mixture[0], 4)) as handle:
        route(mixture, range(EXPERTS))
        with handle.run():
            for step in range(40):
                route(mixture, [step % EXPERTS, step * 3 % EXPERTS])
        assert handle.report().loaded_bytes == 0


@pytest.mark.parametrize("host_route", ["direct", "pinned", "staged"])
def test_the_result_is_the_same_whatever_the_budget_and_timing(device, mixture, monkeypatch, host_route):
    monkeypatch.setenv("SPILLWAY_HOST_ROUTE", host_route)
    model = mixture[0]
    delay_compute_at_random(model, device)
    delay_copies(monkeypatch, device, 0.0003)
    with offload(model, device, ram=size_of(model) // 2) as handle, torch.inference_mode():
        assert handle.report().private_ram_bytes == 0
        for turn, budget in enumerate([room_for_experts(model, 1), handle.report().minimum_bytes, 2 * size_of(model)]):
            handle.rebudget(budget)
            with handle.run():
                for step in range(12):
                    route(mixture, [7 - turn, 7 - step // 3, 7 - turn])
            report = handle.report()
            assert report.peak_vram_bytes <= budget
            assert report.locked_ram_bytes <= size_of(model) // 2
            with pytest.raises(CancelledError), handle.run(cancelling_at(5)):
                route(mixture, [1, 2])
            assert handle.report().pinned_bytes == 0
        route(mixture, range(EXPERTS))
        assert is_resident(model)
    assert torch.equal(model.to(device)(mixture[2], [0, 5]), mixture[1](mixture[2], [0, 5]))


def test_a_stack_made_in_inference_mode_can_be_spilled(device):
    with torch.inference_mode():
        bank, x = expert_bank(Stacked(256)), torch.ones(2, 256, device=device)
        expected = copy.deepcopy(bank).to(device)(x, 5)
        with offload(bank, device, ram=size_of(bank) // 2) as handle:
            assert handle.report().private_ram_bytes == 0
            assert torch.equal(bank(x, 5), expected)


def test_a_bank_keeps_no_model_alive(device, mixture):
    model = copy.deepcopy(mixture[0])
    offload(model, device, vram=room_for_experts(model, 1))
    model(mixture[2], [3])
    alive = weakref.ref(model), weakref.ref(model.banks[0])
    del model
    gc.collect()
    assert [each() for each in alive] == [None, None]


def test_a_stack_read_in_any_other_way_is_right_and_warns_inside_a_step(device):
    bank = expert_bank(Stacked(256)).requires_grad_(False)
    values, x = bank.weight.to(device, copy=True), torch.randn(EXPERTS, 2, 256, device=device)
    bank.forward = lambda x: torch.bmm(x, bank.weight)
    with offload(bank, device):
        for read in (lambda w: w[-1], lambda w: w.data[2].T, lambda w: w[:, 3], lambda w: w[[1, 5]], lambda w: w[2, 4]):
            assert torch.equal(read(bank.weight), read(values))
        with pytest.raises(IndexError):
            bank.weight[EXPERTS]
        for each in (bank.weight, values):
            each[1].zero_()
            each[:, 3].mul_(2)
        assert all(torch.equal(bank.weight[expert], values[expert]) for expert in range(EXPERTS))
        with pytest.warns(UserWarning, match="all at once"):
            assert torch.equal(bank(x), torch.bmm(x, values))


@pytest.mark.filterwarnings("error:.*all at once")
def test_a_transformers_mixture_generates_the_same_text_in_a_third_of_its_size(device):
    import transformers

    width = 1024 if device.type == "cuda" else 128
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 2, "vocab_size": 256}
    torch.manual_seed(0)
    config = transformers.MixtralConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    twin, ids = copy.deepcopy(model).to(device), torch.tensor([[3, 14, 15]], device=device)
    for layer in model.model.layers:
        expert_bank(layer.mlp.experts)
    settings = {"max_new_tokens": 12, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with offload(model, device, vram=size_of(model) // 3) as handle:
        ours, theirs = (torch.stack(each.generate(ids, **settings).logits) for each in (model, twin))
        assert torch.equal(ours, theirs)
        assert 0 < handle.report().peak_vram_bytes <= size_of(twin) // 3
        assert handle.report().streamed_bytes_per_step <= 2 * 2 * 3 * 4 * width**2


def test_what_cannot_be_a_bank_is_refused():
    with pytest.raises(TypeError, match="Linear is neither"):
        expert_bank(torch.nn.Linear(2, 2))
    interleaved = Stacked(4)
    interleaved.weight.data = torch.ones(4, 4, EXPERTS).permute(2, 0, 1)
    with pytest.raises(ValueError, match="each expert in one piece"):
        expert_bank(interleaved)
    with offload(bank := Listed(4), "cpu"), pytest.raises(ValueError, match="before offload"):
        expert_bank(bank)


@given(st.lists(st.builds(Expert, st.sampled_from([256, 512]), st.integers(0, 99), st.booleans())), st.integers(0, 9))
def test_a_trade_brings_in_a_more_used_expert_of_the_same_size(experts, residents):
    chosen = trades(experts, residents)
    assert len({place for pair in chosen for place in pair}) == 2 * len(chosen)
    for held, rival in chosen:
        assert held < residents <= rival
        assert experts[held].place_bytes == experts[rival].place_bytes
        assert experts[held].uses < experts[rival].uses


@given(st.lists(st.integers(0, 99)), st.integers(0, 9))
def test_empty_places_go_to_the_most_used(uses, residents):
    for held, rival in trades([Expert(256, count, is_loaded=False) for count in uses], residents):
        uses[held], uses[rival] = uses[rival], uses[held]
    assert sorted(uses[:residents], reverse=True) == sorted(uses, reverse=True)[:residents]
