"""Whatever code does to an offloaded module has the effect that it has on the plain one."""

import copy
import functools
import io
import random
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from core_support import CancelledError, cancelling_at, make_stack, size_of

from spillway.offload_core import MarlinLinear, Scope, offload


@pytest.fixture
def pair(mapped, device):
    """A streaming model on a file that has run, its handle, its plain twin and an input."""
    model, twin, x = mapped
    handle = offload(model, device, vram=size_of(twin) // 2)
    model(x), model(x)
    return model, handle, twin, x


def assert_same(model, twin, x):
    assert torch.equal(model.to(x.device)(x), twin(x))
    ours, theirs = model.state_dict(), twin.state_dict()
    assert [key for key in theirs if not torch.equal(ours[key].cpu(), theirs[key].cpu())] == []


def saved_by_torch(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIES = {
    "safetensors": lambda model: safetensors.torch.load(safetensors.torch.save(model.state_dict())),
    "torch.save of the state": lambda model: saved_by_torch(model.state_dict()),
    "torch.save of the module": lambda model: saved_by_torch(model).state_dict(),
    "deepcopy": lambda model: copy.deepcopy(model).state_dict(),
}


@pytest.mark.parametrize("weights", ["as stored", "lossless"])
@pytest.mark.parametrize("way", COPIES)
def test_fault_b1_copies_and_saved_files_have_the_weights(device, way, weights):
    model, twin, x = make_stack(device, depth=12)
    handle = offload(model, device, vram=size_of(model) // 2, weights=weights)
    for prepare in (lambda: None, lambda: model(x), handle.free_vram):
        prepare()
        copied = COPIES[way](model)
        assert all(torch.equal(copied[key].cpu(), value.cpu()) for key, value in twin.state_dict().items())


def test_a_copy_is_a_plain_module_of_its_own(pair):
    model, handle, twin, x = pair
    layer = model.blocks[0].up
    layer.forward = functools.partial(lambda forward, x: forward(x), layer.forward)
    handle.free_vram()
    copied = copy.deepcopy(model)
    assert {type(each) for each in copied.parameters()} == {torch.nn.Parameter}
    for each in model.parameters():
        each.zero_()
    assert_same(copied, twin, x)


def swap_and_restore(model):
    weight = model.blocks[5].up.weight
    before, weight.data = weight.data, weight.data * 2
    model.blocks[5].down.weight[:4, :4] = weight[:4, :4] + before[:4, :4]
    weight.data = before


def other_state(model, device):
    return {key: value.to(device) for key, value in make_stack(device, seed=1)[0].state_dict().items()}


def replace_layer(model, device):
    torch.manual_seed(2)
    model.blocks[2].mix = torch.nn.Linear(model.width, model.width).to(device).requires_grad_(False)


def widen(model, device):
    block = model.blocks[3]
    block.up.weight.data, block.up.bias.data = block.up.weight.repeat(2, 1), block.up.bias.repeat(2)
    block.down.weight = torch.nn.Parameter(block.down.weight.repeat(1, 2), requires_grad=False)


WRITES = {
    "b2 through a view": lambda model, _: model.blocks[5].up.weight[:100].zero_(),
    "b2 through a transpose": lambda model, _: model.blocks[5].up.weight.t()[3:9, ::2].mul_(-2),
    "b2 as bits": lambda model, _: model.blocks[5].up.weight.view(torch.int32).bitwise_and_(-256),
    "b2 by index": lambda model, _: model.blocks[0].up.weight.__setitem__(([1, 5], slice(None)), 2.0),
    "b2 as an output": lambda model, _: torch.neg(model.blocks[1].mix.weight, out=model.blocks[7].mix.weight),
    "b2 data in place": lambda model, _: model.blocks[0].up.weight.data.mul_(2),
    "b2 data assigned": lambda model, _: setattr(model.blocks[5].up.weight, "data", model.blocks[5].up.weight * 3),
    "b2 data put aside": lambda model, _: swap_and_restore(model),
    "b3 a bias": lambda model, _: model.blocks[-1].mix.bias.add_(1),
    "b3 a bias's data": lambda model, _: model.blocks[-1].mix.bias.data[2:].add_(1),
    "b3 a bias assigned": lambda model, _: setattr(model.blocks[1].up.bias, "data", model.blocks[1].up.bias + 1),
    "b3 a buffer": lambda model, _: model.gain.mul_(2),
    "b4 load": lambda model, device: model.load_state_dict(other_state(model, device)),
    "b4 load and assign": lambda model, device: model.load_state_dict(other_state(model, device), assign=True),
    "tie": lambda model, _: setattr(model.blocks[1].mix, "weight", model.blocks[6].mix.weight),
    "new layer": replace_layer,
    "new shapes": widen,
    "parametrize": lambda model, _: torch.nn.utils.parametrize.register_parametrization(
        model.blocks[4].mix, "weight", torch.nn.Tanh()
    ),
}


@pytest.mark.parametrize("when", ["loaded", "unloaded", "in a step"])
@pytest.mark.parametrize("write", WRITES)
def test_fault_b2_to_b4_a_write_lasts_and_the_file_stays(pair, device, tmp_path, write, when):
    (model, handle, twin, x), file = pair, (tmp_path / "stack.safetensors").read_bytes()
    if when == "in a step":
        with model.blocks[0].register_forward_pre_hook(lambda *_: (WRITES[write](model, device), None)[1]):
            during = model(x)
    else:
        if when == "unloaded":
            handle.free_vram()
        WRITES[write](model, device)
        during = model(x)
    untouched, _ = twin(x), WRITES[write](twin, device)
    assert (torch.equal(during, twin(x)), torch.equal(during, untouched)) == (True, False)
    for then in (lambda: None, handle.free_vram, handle.release):
        then()
        assert_same(model, twin, x)
    assert (tmp_path / "stack.safetensors").read_bytes() == file


def test_a_written_weight_counts_against_ram_and_one_put_back_does_not(pair, device):
    model, handle, twin, x = pair
    weight = model.blocks[2].up.weight
    before, weight.data = weight.data, weight.data * 2
    assert handle.report().private_ram_bytes == weight.nbytes
    weight.data = before
    assert handle.report().private_ram_bytes == 0
    handle.rebudget(ram=size_of(twin) // 4)
    for each in (*model.parameters(), *twin.parameters()):
        each.mul_(0.5)
        assert handle.report().private_ram_bytes <= size_of(twin) // 4
    assert_same(model, twin, x)
    assert handle.report().peak_vram_bytes <= size_of(twin) // 2


@pytest.mark.parametrize("taken", ["before offloading", "unloaded", "loaded"])
@pytest.mark.parametrize("name", ["weight", "bias"])
def test_a_reference_that_was_kept_still_leads_to_the_weight(device, name, taken):
    model, twin, x = make_stack(device, depth=3)
    kept = getattr(model.blocks[1].up, name)
    handle = offload(model, device, vram=size_of(model) // 2)
    if taken == "loaded":
        model(x)
    kept = kept if taken == "before offloading" else getattr(model.blocks[1].up, name)
    for then in (lambda: None, handle.free_vram, lambda: None, handle.release):
        then()
        for each in (kept, getattr(twin.blocks[1].up, name)):
            each.data.add_(0.125)
        assert torch.equal(kept.cpu(), getattr(twin.blocks[1].up, name).cpu())
        assert_same(model, twin, x)


def test_a_state_dict_from_before_offloading_still_shares_its_memory():
    model, twin, x = make_stack(torch.device("cpu"), depth=3)
    state = model.state_dict()
    offload(model, "cpu")
    model(x)
    for each in (*state.values(), *twin.state_dict().values()):
        each.mul_(0.5)
    assert_same(model, twin, x)


class Masked(torch.nn.Linear):
    def forward(self, x):
        self.weight.data *= 0.5
        return super().forward(x)


@pytest.mark.parametrize("share", [0.6, 2])
def test_a_layer_that_writes_its_own_weight(device, share):
    layers = [torch.nn.Embedding(2048, 512, max_norm=1.0), *(Masked(512, 512) for _ in range(12))]
    model = torch.nn.Sequential(*layers).requires_grad_(False)
    twin, ids = copy.deepcopy(model).to(device), torch.arange(5, device=device)
    offload(model, device, vram=int(size_of(model) * share))
    for _ in range(2):
        assert_same(model, twin, ids)


def test_a_new_type_and_requires_grad_last(pair):
    model, handle, twin, x = pair
    for each in (model, twin):
        each.double().requires_grad_(True)
    with torch.no_grad():
        assert_same(model, twin, x.double())
    handle.release()
    assert {(each.dtype, each.requires_grad) for each in model.parameters()} == {(torch.float64, True)}


@pytest.mark.parametrize("made", ["before offloading", "unloaded", "loaded"])
def test_an_optimizer_trains_the_weights(made):
    device = torch.device("cpu")
    model, twin, x = (each.requires_grad_() for each in make_stack(device, depth=3))
    for each in (model, twin):
        each.blocks[0].up.forward = functools.partial(torch.nn.Linear.forward, each.blocks[0].up)
    parameters = list(model.parameters())
    handle = offload(model, device, vram=size_of(model) // 2)
    if made == "loaded":
        model(x)
    parameters = parameters if made == "before offloading" else list(model.parameters())
    for each, own in ((model, parameters), (twin, twin.parameters())):
        optimizer = torch.optim.SGD(own, lr=1e-3)
        for _ in range(2):
            optimizer.zero_grad()
            each(x).sum().backward()
            optimizer.step()
    assert_same(model, twin, x)
    handle.release()
    assert torch.equal(model.blocks[1].up.weight.grad, twin.blocks[1].up.weight.grad)


def test_what_cannot_be_done_raises(pair):
    weight = pair[0].blocks[0].up.weight
    with pytest.raises(RuntimeError, match=r"blocks\.0\.up\.weight is offloaded"):
        weight.t_()
    with pytest.raises(ValueError, match="read-only"):
        weight.numpy(force=True)[0] = 0
    with pytest.raises(RuntimeError, match="cannot be changed in place"):
        MarlinLinear(128, 16).weight.data = torch.ones(16, 128)


def test_fault_b5_gradients_through_layers_that_are_called_by_keyword(pair):
    model, _, twin, x = pair
    for block in (*model.blocks, *twin.blocks):
        block.forward = lambda x, block=block: block.down(input=block.up(input=x))
    x.requires_grad_()
    assert torch.equal(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (model, twin)))


def test_fault_b6_a_layers_own_forward_runs_on_a_helper_thread(device):
    model, twin, x = make_stack(device)
    with ThreadPoolExecutor(1) as helper:
        for block in (model.blocks[2], twin.blocks[2]):
            block.up.forward = lambda x, forward=block.up.forward: forward(x) * 2
            block.forward = lambda x, forward=block.forward: helper.submit(forward, x).result(timeout=60)
        offload(model, device, vram=size_of(model) // 2)
        assert torch.equal(model(x), twin(x))


@pytest.mark.parametrize("awaited", ["another model", "the same model"])
def test_fault_b7_a_forward_waits_for_a_thread_that_runs_an_offloaded_model(pair, device, monkeypatch, awaited):
    monkeypatch.setattr("spillway.offload_core.engine.turn._STALLED_SECONDS", 0.05)
    (model, _, twin, x), results = pair, []
    other, other_twin = (model, twin) if awaited == "the same model" else make_stack(device, seed=1)[:2]
    if other is not model:
        offload(other, device, vram=size_of(other) // 2)

    def wait_for_a_thread(*_):
        if threading.current_thread().name != "awaited":
            thread = threading.Thread(target=lambda: results.append(other(x)), name="awaited", daemon=True)
            thread.start()
            thread.join(20)

    model.blocks[3].register_forward_pre_hook(wait_for_a_thread)
    assert torch.equal(model(x), twin(x))
    assert [torch.equal(each, other_twin(x)) for each in results] == [True]


@pytest.mark.parametrize("inner", [Scope(), Scope(check=lambda: None)])
def test_fault_b8_a_run_inside_another_leaves_its_cancel_working(pair, inner):
    model, handle, twin, x = pair
    with handle.run(cancelling_at(0)):
        with handle.run(inner), pytest.raises(CancelledError):
            model(x)
        with pytest.raises(CancelledError):
            model(x)
    assert torch.equal(model(x), twin(x))


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer's signal")
@pytest.mark.timeout(120, method="thread")  # The usual method needs the same timer.
@pytest.mark.parametrize("route", ["direct", "staged"])
def test_fault_b9_an_interrupt_at_any_moment_leaves_the_next_call_right(mapped, device, monkeypatch, route):
    monkeypatch.setenv("SPILLWAY_HOST_ROUTE", route)
    model, twin, x = mapped
    handle, chance, expected = offload(model, device, vram=size_of(twin) // 2), random.Random(0), twin(x)
    earlier = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with ThreadPoolExecutor(1) as other_thread:
            for _ in range(100):
                with pytest.raises(KeyboardInterrupt):
                    signal.setitimer(signal.ITIMER_REAL, 0.0005 + chance.random() * 0.01)
                    for _ in range(1000):
                        model(x)
                        if chance.random() < 0.2:
                            handle.free_vram()
                assert torch.equal(other_thread.submit(model, x).result(timeout=20), expected)
                assert handle.report().pinned_bytes == 0
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)


def test_an_interrupt_in_the_models_own_code_acts_at_once(pair):
    model, _, twin, x = pair
    earlier, went_on = signal.signal(signal.SIGINT, signal.default_int_handler), []
    hook = model.blocks[2].register_forward_hook(lambda *_: went_on.append(signal.raise_signal(signal.SIGINT)))
    try:
        with hook, pytest.raises(KeyboardInterrupt):
            model(x)
        assert (went_on, signal.getsignal(signal.SIGINT)) == ([], signal.default_int_handler)
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert torch.equal(model(x), twin(x))


@pytest.mark.parametrize("weights", ["as stored", "lossless", "int4"])
def test_fault_b11_an_unloaded_model_holds_no_decoded_weight(device, weights):
    model, _, x = make_stack(device)
    handle = offload(model, device, weights=weights)
    model(x)
    exposed = weakref.ref(model.blocks[3].up.weight._exposed())
    assert exposed() is not None
    handle.free_vram()
    assert exposed() is None


def test_another_thread_never_gets_hold_of_lent_memory(pair):
    (model, _, twin, x), seen = pair, []
    layers = [layer for block in model.blocks for layer in (block.up, block.down)]

    class Looking(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.nn.functional.linear:
                seen.append(helper.submit(lambda: [layer.weight for layer in layers]).result(timeout=60))
            return func(*args, **(kwargs or {}))

    with ThreadPoolExecutor(1) as helper, Looking():
        model(x)
    expected = [layer.weight for block in twin.blocks for layer in (block.up, block.down)]
    assert [all(map(torch.equal, weights, expected)) for weights in seen] == [True] * 24
