"""State that a block stores once and reads at every step."""

import copy
import gc
import threading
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
from ram_support import settle

from spillway.offload_core import BudgetTooSmallError, block_runs, is_resident, offload, preload, store_block_state
from spillway.offload_core.files.file_map import locate
from spillway.offload_core.ram.locked_pages import locked_by_all_models
from spillway.offload_core.weights.weight import Weight

DEPTH = 8


class Attending(torch.nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block
        self.prefix = None

    def forward(self, x, store):
        if store:
            store_block_state(self, "prefix", x.transpose(0, 1).contiguous().transpose(0, 1))
        keys = x if self.prefix is None else torch.cat([self.prefix, x], dim=1)
        return self.block(torch.nn.functional.scaled_dot_product_attention(x, keys, keys))


class Prefixed(torch.nn.Module):
    def __init__(self, stack):
        super().__init__()
        self.blocks = torch.nn.ModuleList(map(Attending, stack.blocks))

    def forward(self, x, store=False):
        for block in self.blocks:
            x = block(x, store)
        return x


def prefixed(device):
    """The model, its resident twin, an input, and a prompt whose state is as large as a square weight."""
    stack, _, x = make_stack(device, DEPTH)
    model = Prefixed(stack)
    return model, copy.deepcopy(model).to(device), x, torch.randn(2, stack.width // 2, stack.width).to(device)


def prefill(model, twin, prompt):
    assert torch.equal(model(prompt, store=True), twin(prompt, store=True))


def test_on_a_plain_module_it_is_a_copy_that_is_not_saved():
    block, values = torch.nn.Linear(2, 2), torch.ones(3, requires_grad=True)
    store_block_state(block, "prefix", values)
    values.data.zero_()
    assert block.prefix.tolist() == [1, 1, 1]
    assert not block.prefix.requires_grad
    assert list(block.state_dict()) == ["weight", "bias"]
    assert block.double().prefix.dtype == torch.float64


def test_state_streams_on_the_schedule_and_within_the_budget(device, monkeypatch):
    model, twin, x, prompt = prefixed(device)
    budget = size_of(model) // 2
    with offload(model, device, vram=budget) as handle:
        without = settle(handle, model, twin, x)
        prefill(model, twin, prompt)
        settle(handle, model, twin, x)
        schedule = [weight.name for weight in handle._engine.placement.schedule()]
        assert [name.split(".")[1] for name in schedule] == sorted(name.split(".")[1] for name in schedule)
        assert sum(name.endswith("prefix") for name in schedule) == DEPTH
        monkeypatch.setattr(Weight, "read", None)
        monkeypatch.setattr(handle._engine.placement, "_plan_within", lambda *_: handle._engine.placement.plan)
        monkeypatch.setattr(handle._engine.streamers.scheduled, "_fetch_out_of_turn", None)
        assert torch.equal(model(x), twin(x))
        report = handle.report()
        assert report.weight_bytes == without.weight_bytes + DEPTH * prompt.nbytes
        assert report.streamed_bytes_per_step == report.weight_bytes - report.resident_bytes
        assert report.peak_vram_bytes <= budget


def test_state_is_resident_where_there_is_room_and_displaces_no_weight(device, monkeypatch):
    model, twin, x, prompt = prefixed(device)
    with offload(model, device) as handle:
        prefill(model, twin, prompt)
        assert not is_resident(model.blocks[0])
        copies = count_copies(monkeypatch, device)
        preload(model.blocks[0])
        assert is_resident(model.blocks[0])
        for _ in range(3):
            assert torch.equal(model(x), twin(x))
        assert sum(copies) == DEPTH * prompt.nbytes
        assert block_runs(model.blocks) == [(0, DEPTH, True)]
        handle.free_vram()
        assert torch.equal(model(x), twin(x))


@pytest.mark.parametrize("route", ["direct", "pinned", "staged"])
def test_state_is_in_ram_once(device, driver, monkeypatch, mapped, route):
    monkeypatch.setenv("SPILLWAY_HOST_ROUTE", route)
    model, twin, x = Prefixed(mapped[0]), Prefixed(mapped[1]), mapped[2]
    prompt = prefixed(device)[3]
    with offload(model, device, vram=size_of(model) // 2) as handle:
        prefill(model, twin, prompt)
        report = settle(handle, model, twin, x)
        assert report.private_ram_bytes == DEPTH * prompt.nbytes
        assert driver.bytes_locked() - report.locked_ram_bytes == DEPTH * prompt.nbytes * (route != "staged")
        assert report.locked_ram_bytes < report.streamed_bytes_per_step - DEPTH // 2 * prompt.nbytes
    assert driver.bytes_locked() == 0


@pytest.mark.parametrize("share", [0.3, 1.1, 9])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_each_prompt_replaces_the_last_whatever_the_timing(device, monkeypatch, share, mode):
    model, twin, x, prompt = prefixed(device)
    delay_compute_at_random(model, device)
    delay_copies(monkeypatch, device, 0.0003)
    budget = int(share * size_of(model))
    with offload(model, device, vram=budget) as handle, mode():
        for each in (prompt, prompt + 1, prompt[:, :5], prompt.repeat(1, 6, 1), None, prompt[:, :0], prompt):
            if each is None:
                for block in (*model.blocks, *twin.blocks):
                    block.prefix = None
            elif each.numel():
                prefill(model, twin, each)
            else:
                for block in (*model.blocks, *twin.blocks):
                    store_block_state(block, "prefix", each)
            for _ in range(3):
                assert torch.equal(model(x), twin(x))
            stored = 0 if each is None else DEPTH * each.nbytes
            assert handle.report().weight_bytes == size_of(model) + stored
        assert handle.report().peak_vram_bytes <= budget


def test_state_stored_before_offloading_is_taken_over_and_given_back(device):
    model, twin, x, prompt = prefixed(device)
    prefill(model.to(device), twin, prompt)
    before = model.blocks[0].prefix
    with pytest.raises(BudgetTooSmallError):
        offload(model, device, vram=1024)
    assert model.blocks[0].prefix is before
    with offload(model, device, vram=size_of(model) // 3) as handle:
        assert settle(handle, model, twin, x).peak_vram_bytes <= size_of(model) // 3
        for each in (model, twin):
            each.blocks[0].prefix[1:].zero_()
        assert torch.equal(model(x), twin(x))
    assert (type(model.blocks[0].prefix), model.blocks[0].prefix.device.type) == (torch.Tensor, "cpu")
    assert torch.equal(model.to(device)(x), twin(x))


@pytest.mark.parametrize("lowered_later", [False, True])
def test_state_that_the_ram_budget_cannot_hold_goes_to_a_file(device, lowered_later):
    model, twin, x, prompt = prefixed(device)
    ram = 3 * prompt.nbytes
    with offload(model, device, vram=size_of(model) // 2, ram="auto" if lowered_later else ram) as handle:
        prefill(model, twin, prompt)
        handle.rebudget(ram=ram)
        report = settle(handle, model, twin, x)
        assert report.private_ram_bytes + report.locked_ram_bytes <= ram
    assert locate(model.blocks[-1].prefix) is not None


def test_a_refused_or_cancelled_store_leaves_the_old_state(device):
    model, twin, x, prompt = prefixed(device)
    with offload(model, device, vram=size_of(model) // 4) as handle:
        prefill(model, twin, prompt)
        with pytest.raises(BudgetTooSmallError) as refusal:
            store_block_state(model.blocks[0], "prefix", large := prompt.repeat(1, 12, 1))
        with pytest.raises(CancelledError), handle.run(cancelling_at(0)):
            store_block_state(model.blocks[0], "prefix", prompt + 1)
        assert torch.equal(model(x), twin(x))
        handle.rebudget(refusal.value.minimum_bytes)
        for each in (model, twin):
            store_block_state(each.blocks[0], "prefix", large)
        assert settle(handle, model, twin, x).peak_vram_bytes <= refusal.value.minimum_bytes


def test_a_thread_that_the_step_waits_for_may_store(device):
    model, twin, x, prompt = prefixed(device)
    store_block_state(twin.blocks[2], "prefix", prompt)

    def store_on_a_thread(*_):
        thread = threading.Thread(target=store_block_state, args=(model.blocks[2], "prefix", prompt), daemon=True)
        thread.start()
        thread.join(20)
        assert not thread.is_alive()

    model.blocks[1].register_forward_hook(store_on_a_thread)
    with offload(model, device, vram=size_of(model) // 2, keep_free="64 MB"):
        for _ in range(3):
            assert torch.equal(model(x), twin(x))


def test_state_may_be_assigned_and_swapped_back_within_the_budget(device):
    model, twin, x, prompt = prefixed(device)
    budget, blocks = size_of(model) // 5, (*model.blocks, *twin.blocks)
    with offload(model, device, vram=budget) as handle:
        prefill(model, twin, prompt)
        saved = [block.prefix for block in blocks]
        for values in ([each * 2 for each in saved], saved):
            for block, each in zip(blocks, values, strict=True):
                block.prefix = each
            assert settle(handle, model, twin, x).peak_vram_bytes <= budget
        for each in (model, twin):
            store_block_state(each.blocks[0], "prefix", each.blocks[1].prefix)
        assert torch.equal(model(x), twin(x))
    assert {type(block.prefix) for block in blocks} == {torch.Tensor}


@pytest.mark.parametrize("share", [0.5, 9])
def test_state_that_is_cleared_leaves_ram(device, driver, share):
    model, twin, x, prompt = prefixed(device)
    with offload(model, device, vram=int(share * size_of(model))) as handle:
        prefill(model, twin, prompt)
        settle(handle, model, twin, x)
        stored = weakref.ref(handle._engine.residents.states[0].stored)
        for block in model.blocks:
            block.prefix = None
        handle.free_ram()
        assert (driver.bytes_locked(), stored()) == (0, None)


def test_the_staging_ring_that_grows_with_the_state_stays_within_ram(device, mapped, monkeypatch):
    monkeypatch.setenv("SPILLWAY_HOST_ROUTE", "staged")
    model, twin, x = Prefixed(mapped[0]), Prefixed(mapped[1]), mapped[2]
    prompt = prefixed(device)[3].repeat(1, 7, 1)
    ram = DEPTH * prompt.nbytes + size_of(model) // 4
    with offload(model, device, vram=size_of(model) // 2, ram=ram) as handle:
        for block in (*model.blocks, *twin.blocks):
            store_block_state(block, "prefix", prompt)
        report = settle(handle, model, twin, x, steps=2)
        assert report.private_ram_bytes + report.locked_ram_bytes <= ram


def test_replacing_one_state_loads_only_that(device):
    model, twin, x, prompt = prefixed(device)
    with offload(model, device) as handle:
        prefill(model, twin, prompt)
        settle(handle, model, twin, x, steps=1)
        for each in (model, twin):
            store_block_state(each.blocks[3], "prefix", prompt + 1)
        assert settle(handle, model, twin, x, steps=2).loaded_bytes == prompt.nbytes


def test_state_keeps_no_model_alive(device):
    model, twin, x, prompt = prefixed(device)
    locked = locked_by_all_models()
    offload(model, device, vram=size_of(model) * 9)
    prefill(model, twin, prompt)
    model(x)
    alive, kept = weakref.ref(model), model.blocks[0].prefix
    del model
    gc.collect()
    assert alive() is None
    assert torch.equal(kept, twin.blocks[0].prefix)
    del kept
    assert locked_by_all_models() <= locked


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("weight", torch.ones(1), "has a 'weight' already"),
        ("bias", torch.ones(1), "has a 'bias' already"),
        ("forward", torch.ones(1), "has a 'forward' already"),
        ("a.b", torch.ones(1), "can be an attribute"),
        ("prefix", (torch.ones(1), torch.ones(1)), "not tuple"),
        ("prefix", torch.ones(1, device="meta"), "meta device"),
    ],
)
def test_what_cannot_be_state_is_refused(name, value, message):
    with pytest.raises((TypeError, ValueError), match=message):
        store_block_state(torch.nn.Linear(2, 2, bias=False), name, value)
