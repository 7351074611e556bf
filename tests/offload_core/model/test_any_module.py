"""Modules that are not a tidy stack of layers, and code that reads `.weight` behind the engine's back."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from core_support import make_stack, size_of

from spillway.offload_core import BudgetTooSmallError, offload


def offload_to_minimum(model, device):
    with pytest.raises(BudgetTooSmallError) as refusal:
        offload(model, device, vram=0)
    return offload(model, device, vram=refusal.value.minimum_bytes)


class Positions(torch.nn.Embedding):
    def forward(self, length):
        return self.weight[:length]  # A view of the weight, which must outlive its slot.


class Untidy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = torch.nn.Embedding(1024, 512)
        self.positions = Positions(1024, 512)
        self.attention = torch.nn.MultiheadAttention(512, 4)
        self.bank = torch.nn.Parameter(torch.randn(2, 512, 512) / 20)
        self.repeated = torch.nn.Linear(512, 512)
        self.conv = torch.nn.Conv2d(512, 512, (1, 2)).to(memory_format=torch.channels_last)
        self.unused = torch.nn.Linear(512, 512)
        self.head = torch.nn.Linear(512, 1024, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, ids):
        positions, held_back = self.positions(ids.shape[1]), self.repeated.weight.t()
        x = self.tokens(ids)
        x = self.repeated(self.repeated(x)) @ self.bank[1]
        x = self.attention(x, x, x)[0] + positions
        x = self.conv(x.permute(2, 0, 1)[None])[0].permute(1, 2, 0)
        return self.head(torch.nn.functional.linear(x @ held_back, self.repeated.weight))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("smallest", [True, False])
def test_tied_bare_repeated_and_viewed_weights(device, mode, smallest):
    torch.manual_seed(0)
    model = Untidy().eval()
    twin, ids = copy.deepcopy(model).to(device), torch.randint(1024, (3, 5), device=device)
    handle = offload_to_minimum(model, device) if smallest else offload(model, device)
    with mode():
        assert all(torch.equal(model(ids), twin(ids)) for _ in range(4))
    assert handle.report().pinned_bytes == 0
    assert handle.report().weight_bytes == sum(each.nbytes for each in twin.parameters())


@pytest.mark.parametrize("make", [lambda: torch.nn.Linear(64, 64), lambda: torch.nn.LayerNorm(64), torch.nn.GELU])
def test_a_single_layer_or_no_weight_at_all(device, make):
    model, x = make(), torch.randn(3, 64, device=device)
    twin = copy.deepcopy(model).to(device)
    offload(model, device)
    assert all(torch.equal(model(x), twin(x)) for _ in range(3))


def test_a_module_that_is_on_the_device_already(device):
    _, model, x = make_stack(device)
    expected = model(x)
    offload(model, device, vram=size_of(model) // 2)
    assert torch.equal(model(x), expected)


def test_a_submodule_runs_by_itself(device):
    model, twin, x = make_stack(device)
    offload_to_minimum(model, device)
    assert torch.equal(model.blocks[3].up(x), twin.blocks[3].up(x))
    assert torch.equal(model(x), twin(x))
    assert torch.equal(model.blocks[3](x), twin.blocks[3](x))
    assert torch.equal(model(x), twin(x))


def test_a_forward_may_wait_for_a_layer_on_another_thread(device):
    model, twin, x = make_stack(device)
    offload_to_minimum(model, device)
    with ThreadPoolExecutor(1) as helper:
        block = model.blocks[2]
        block.forward = lambda x: helper.submit(type(block).forward, block, x).result(timeout=60)
        assert torch.equal(model(x), twin(x))


READS = {
    "arithmetic": lambda weight: weight * 2,
    "slice": lambda weight: weight[3:9, 1:],
    "data": lambda weight: weight.data.clone(),
    "cast": lambda weight: weight.to(torch.float64),
    "same type": lambda weight: weight.to(weight.dtype).contiguous().float() + 0,
    "host": lambda weight: torch.from_numpy(weight.cpu().numpy()),
    "list": lambda weight: torch.tensor(weight.tolist()),
    "dlpack": lambda weight: torch.from_dlpack(weight).clone(),
    "deepcopy": copy.deepcopy,
    "pickle": lambda weight: pickle.loads(pickle.dumps(weight)),
    "parameter": lambda weight: torch.nn.Parameter(weight, requires_grad=False).sum(0),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_reading_a_weight_gives_its_values_at_any_time(device, read, mode):
    model, twin, x = make_stack(device, depth=3)
    handle, seen = offload_to_minimum(model, device), []
    weight = model.blocks[1].up.weight
    model.blocks[0].register_forward_hook(lambda *_: seen.append(read(weight)))
    with mode():
        seen.append(read(weight))
        assert all(torch.equal(model(x), twin(x)) for _ in range(2))
        handle.release()
        seen.append(read(weight))
        assert [torch.equal(each, read(twin.blocks[1].up.weight)) for each in seen] == [True] * 4


def test_a_state_dict_loads_nothing_until_it_is_read(device):
    model, twin, _ = make_stack(device)
    handle = offload(model, device)
    state = model.state_dict()
    assert handle.report().held_bytes == 0
    assert state["blocks.0.up.weight"].device == device
    assert all(torch.equal(state[key].cpu(), value.cpu()) for key, value in twin.state_dict().items())


def test_moving_the_module_to_its_own_device_changes_nothing(device):
    model, twin, x = make_stack(device)
    handle = offload(model, device, vram=size_of(model) // 2)
    assert torch.equal(model.to(device)(x), twin(x))
    assert handle.report().streamed_bytes_per_step > 0
