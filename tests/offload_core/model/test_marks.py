"""Tables that stay on the host, and modules that never run."""

import copy
import gc
import io
import weakref

import pytest
import safetensors.torch
import torch
from core_support import CancelledError, cancelling_at, make_stack, size_of

from spillway.offload_core import (
    execution_device,
    is_read_in_place,
    is_resident,
    look_up_on_cpu,
    never_runs,
    offload,
    read_in_place,
    weights_may_move,
)
from spillway.offload_core.ram.locked_pages import locked_by_all_models
from spillway.offload_core.weights.weight import Weight

TOKENS = 8192


class Language(torch.nn.Module):
    def __init__(self, stack):
        super().__init__()
        self.table = torch.nn.Embedding(TOKENS, stack.width, padding_idx=7)
        self.again = torch.nn.Embedding(TOKENS, stack.width)
        self.again.weight = self.table.weight
        self.stack = stack
        self.head = torch.nn.Identity()

    def forward(self, ids):
        return self.head(self.stack(self.table(ids) + self.again(ids.flip(1))))


def language(device, tied_head=False):
    model = Language(make_stack(device, depth=3)[0])
    if tied_head:
        model.head = torch.nn.Linear(model.stack.width, TOKENS, bias=False)
        model.head.weight = model.table.weight
    model.requires_grad_(False)
    return model, copy.deepcopy(model).to(device), torch.tensor([[5, 7, TOKENS - 1, 5, 0]], device=device)


@pytest.mark.parametrize("mark", [look_up_on_cpu, read_in_place])
@pytest.mark.parametrize("starts_on_device", [False, True])
def test_a_marked_table_and_its_tie_take_no_vram(device, mark, starts_on_device):
    model, twin, ids = language(device)
    assert mark(model.to(device if starts_on_device else "cpu").table) is model.table
    table_bytes = model.table.weight.nbytes
    with offload(model, device, vram=table_bytes // 2) as handle:
        for _ in range(3):
            assert torch.equal(model(ids), twin(ids))
        assert handle.report().table_bytes == table_bytes
        assert execution_device(model.table) == device
        assert weights_may_move(model.table) == (mark is look_up_on_cpu)
        assert torch.equal(model.again.weight, twin.again.weight)
    assert model.table.weight is model.again.weight
    assert torch.equal(model.to(device)(ids), twin(ids))


class Positions(torch.nn.Embedding):
    """As OPT's and Whisper's do, it computes its indices, and may index its weight directly."""

    def forward(self, ids, directly=False):
        return self.weight[ids + 2] if directly else 3 * super().forward(ids.cumsum(0) + 2)


def test_a_lookup_is_right_whatever_the_forward_and_copies_no_table(device, monkeypatch):
    table = look_up_on_cpu(Positions(64, 8))
    twin, ids = copy.deepcopy(table).to(device), torch.tensor([9, 4, 9], device=device)
    offload(table, device)
    assert torch.equal(table(ids, directly=True), twin(ids, directly=True))
    monkeypatch.delattr(Weight, "read")
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert torch.equal(table(ids=ids), twin(ids))
    with pytest.raises(ValueError, match="max_norm"):
        look_up_on_cpu(torch.nn.Embedding(4, 4, max_norm=1.0))


@pytest.mark.parametrize("in_inference_mode", [False, True])
def test_a_table_that_was_read_in_place_can_be_saved_and_not_offloaded_twice(device, tmp_path, in_inference_mode):
    with torch.inference_mode(in_inference_mode):
        table = read_in_place(torch.nn.Embedding(33, 7))
        expected = table.weight.clone()
        with offload(table, device):
            assert torch.equal(table(torch.tensor(32, device=device)).cpu(), expected[32])
            with pytest.raises(ValueError, match="offloaded already"):
                offload(table, device)
    safetensors.torch.save_model(table, tmp_path / "table")
    assert torch.equal(safetensors.torch.load_file(tmp_path / "table")["weight"], expected)


def test_a_table_is_read_where_it_lies_in_ram_until_its_last_view_goes(device):
    model, twin, ids = language(device, tied_head=True)
    gc.collect()
    stored, locked_before = read_in_place(model.table).weight, locked_by_all_models()
    assert not is_read_in_place(stored)
    handle = offload(model, device)
    assert torch.equal(model(ids), twin(ids))
    row = model.head.weight[5]
    assert row.device == device
    assert is_read_in_place(model.table.weight) and is_read_in_place(row)
    handle.free_vram()
    assert not any(map(is_read_in_place, [row.clone(), twin.table.weight, model.stack.blocks[0].up.weight]))
    assert handle.report().private_ram_bytes >= stored.nbytes
    stored[5] = 3.0  # On the host, and with no copy after it.
    handle.release()
    assert model.table.weight is stored
    assert not is_read_in_place(stored)
    assert locked_by_all_models() - locked_before == stored.nbytes
    assert row.mean().item() == 3.0
    del row
    assert locked_by_all_models() == locked_before


def test_a_table_read_in_place_counts_against_ram_and_the_rest_is_spilled(device):
    model, twin, ids = language(device)
    table_bytes = read_in_place(model.table).weight.nbytes
    with pytest.raises(ValueError, match=r"too little for what is read in place.*table\.weight"):
        offload(model, device, ram=table_bytes - 1)
    with pytest.raises(CancelledError):
        offload(model, device, scope=cancelling_at(0))
    handle = offload(model, device, ram=table_bytes * 9 // 8)
    with pytest.raises(ValueError, match="cannot be spilled"):
        handle.rebudget(ram=table_bytes - 1)
    assert torch.equal(model(ids), twin(ids))
    assert handle.report().private_ram_bytes == table_bytes
    assert handle.report().locked_ram_bytes <= table_bytes // 8


def test_ties_that_cannot_follow_their_mark_are_refused_and_nothing_changes(device):
    model, twin, ids = language(device, tied_head=True)
    look_up_on_cpu(model.table)
    with pytest.raises(ValueError, match=r"table\.weight cannot be looked up on the CPU: it is tied to head\.weight"):
        offload(model, device)
    read_in_place(model.again)
    with pytest.raises(ValueError, match=r"table.weight \(look_up_on_cpu\) and again.weight \(read_in_place\)"):
        offload(model, device, weights="int8")
    assert torch.equal(model.to(device)(ids), twin(ids))


@pytest.mark.parametrize("weights", ["as stored", "lossless", "int8"])
def test_a_module_that_never_runs_takes_no_memory_and_raises(device, weights):
    model, _, x = make_stack(device, depth=3)
    alone = copy.deepcopy(model)
    model.spare, spare_twin, _ = make_stack(device, depth=2, seed=1)
    never_runs(model.spare.to(device))
    assert torch.equal(model.spare(x), spare_twin(x))
    with offload(alone, device, weights=weights) as handle:
        expected, needs = alone(x), handle.report()
    with offload(model, device, weights=weights) as handle:
        assert torch.equal(model(x), expected)
        for field in ("weight_bytes", "held_bytes", "minimum_bytes", "private_ram_bytes"):
            assert getattr(handle.report(), field) == getattr(needs, field)
        assert is_resident(model)
        assert model.spare.gain.device.type == "cpu"
        for name in ("spare", "spare.blocks.1.up"):
            with pytest.raises(RuntimeError, match=rf"Stack\.{name} was called.*never_runs"):
                model.get_submodule(name)(x)
        assert torch.equal(model.spare.blocks[1].up.weight, spare_twin.blocks[1].up.weight)
    assert torch.equal(model.spare.to(device)(x), spare_twin(x))


def test_what_a_running_module_shares_with_one_that_never_runs_still_runs(device):
    model, twin, ids = language(device)
    output = torch.nn.Linear(model.stack.width, TOKENS, bias=False)
    output.weight = model.table.weight
    model.decoder = never_runs(torch.nn.Sequential(model.again, model.stack.blocks[0], output))
    look_up_on_cpu(model.table)
    handle = offload(model, device, vram=size_of(model.stack))
    assert torch.equal(model(ids), twin(ids))
    assert handle.report().table_bytes == model.table.weight.nbytes
    with pytest.raises(RuntimeError, match="never_runs"):
        output(torch.ones(model.stack.width, device=device))


@pytest.mark.parametrize("mark", [look_up_on_cpu, read_in_place, never_runs])
def test_a_mark_is_saved_with_a_plain_module_comes_too_late_after_offloading_and_holds_nothing(device, mark):
    table, file = mark(torch.nn.Embedding(64, 8)), io.BytesIO()
    torch.save(table, file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=False)(torch.tensor(3)).equal(table.weight[3])
    assert offload(table, device).report().weight_bytes == 0
    with pytest.raises(ValueError, match=rf"Call {mark.__name__}\(\) before offload"):
        mark(table)
    reference = weakref.ref(table)
    del table
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("mark", "value", "message"),
    [
        (look_up_on_cpu, torch.nn.Linear(2, 2), "takes a torch.nn.Embedding, not Linear"),
        (read_in_place, torch.nn.GELU(), "GELU has none"),
        (never_runs, "decoder", "takes a torch.nn.Module, not str"),
        (is_read_in_place, torch.nn.GELU(), "takes a torch.Tensor, not GELU"),
    ],
)
def test_the_wrong_thing_is_refused(mark, value, message):
    with pytest.raises(TypeError, match=message):
        mark(value)


def test_a_wrapper_that_passes_itself_off_as_what_it_wraps_runs():
    class Seamless(torch.nn.Sequential):
        def named_modules(self, *args, **kwargs):
            return self[0].named_modules(*args, **kwargs)

        def children(self):
            return self[0].children()

    net = torch.nn.Sequential(Seamless(torch.nn.Sequential(torch.nn.Linear(768, 768))), torch.nn.Linear(768, 768))
    with torch.inference_mode():
        expected = net(x := torch.randn(2, 768))
        offload(net, "cpu")
        assert torch.equal(net(x), expected)
