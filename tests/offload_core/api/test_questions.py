"""What a model's own code may ask, and loading it ahead."""

import gc
import itertools
import weakref

import pytest
import torch
from core_support import CancelledError, cancelling_at, make_stack, size_of

from spillway.offload_core import (
    Scope,
    block_runs,
    execution_device,
    has_automatic_residency,
    is_resident,
    offload,
    preload,
    weights_may_move,
)


def answers(module):
    return execution_device(module), is_resident(module), has_automatic_residency(module), weights_may_move(module)


def test_a_plain_module_and_a_released_one(device):
    model, twin, x = make_stack(device)
    assert answers(twin) == (device, True, False, False)
    assert block_runs(twin.blocks) == [(0, 8, True)]
    assert block_runs([]) == []
    assert execution_device(torch.nn.GELU()) == torch.device("cpu")
    assert execution_device(torch.nn.Linear(2, 2, device="meta")) == torch.device("meta")
    preload(twin)
    with offload(model, device):
        model(x)
    assert answers(model) == (torch.device("cpu"), True, False, False)


def test_the_answers_follow_the_engine(device):
    model, _, x = make_stack(device)
    model.activation, model.only_buffers = torch.nn.GELU(), torch.nn.BatchNorm1d(4, affine=False)
    handle = offload(model, device)
    for module in (model, model.blocks[2], model.blocks[2].norm, model.only_buffers, torch.nn.Sequential(model)):
        assert answers(module) == (device, False, True, True)
    assert answers(model.activation) == (device, True, True, False)
    model(x)
    assert answers(model) == (device, True, True, True)
    handle.rebudget(vram=size_of(model) // 2)
    model(x)
    assert answers(model) == (device, False, False, True)
    assert is_resident(model.blocks[0].norm)
    handle.free_vram()
    assert not is_resident(model.blocks[0].norm)


def test_block_runs_say_inside_the_first_forward_what_will_stream(device):
    model, _, x = make_stack(device, depth=24)
    seen = []
    model.blocks[0].register_forward_pre_hook(lambda *_: seen.append(block_runs(model.blocks)))
    offload(model, device, vram=size_of(model) * 19 // 20)
    assert block_runs(model.blocks) == [(0, 24, False)]
    model(x)
    (runs,) = seen
    assert [run.resident for run in runs for _ in model.blocks[run.start : run.stop]] == [
        *map(is_resident, model.blocks)
    ]
    assert {run.resident for run in runs} == {True, False}
    assert all(first.resident != second.resident for first, second in itertools.pairwise(runs))


def test_after_preload_a_method_that_bypasses_forward_finds_its_buffers_and_weights(device):
    model, twin, x = make_stack(device)
    handle, progress = offload(model, device, vram=size_of(model) // 2), []
    preload(model, scope=Scope(progress=lambda *counts: progress.append(counts)))
    report = handle.report()
    assert size_of(model) // 4 < report.resident_bytes <= report.held_bytes <= size_of(model) // 2
    assert report.pinned_bytes == 0
    assert progress[0][0] < progress[-1][0] == progress[-1][1]
    assert torch.equal(model.blocks[3](x * model.gain), twin.blocks[3](x * twin.gain))
    assert torch.equal(model(x), twin(x))
    assert handle.report().loaded_bytes == report.loaded_bytes


def test_preloading_one_block_loads_no_other_and_inside_the_forward_nothing(device):
    model, twin, x = make_stack(device)
    offload(model, device)
    preload(model.blocks[5])
    assert [index for index, block in enumerate(model.blocks) if is_resident(block)] == [5]
    model.blocks[1].register_forward_pre_hook(lambda *_: preload(model))
    assert torch.equal(model(x, only=[0, 1, 2]), twin(x, only=[0, 1, 2]))
    assert [index for index, block in enumerate(model.blocks) if is_resident(block)] == [0, 1, 2, 5]


@pytest.mark.parametrize("checks", [0, 5, 50])
def test_a_cancelled_preload_leaves_nothing_pinned(device, checks):
    model, twin, x = make_stack(device)
    handle = offload(model, device)
    with pytest.raises(CancelledError):
        preload(model, scope=cancelling_at(checks))
    assert not is_resident(model)
    assert handle.report().pinned_bytes == 0
    assert torch.equal(model(x), twin(x))


@pytest.mark.parametrize("settings", [{"ram": "1 MB"}, {"weights": "lossless"}, {"weights": "int8"}], ids=str)
@pytest.mark.parametrize("starts_on_device", [False, True])
def test_the_scope_cancels_a_spill_or_an_encoding_and_the_module_is_whole(device, settings, starts_on_device):
    model, twin, x = make_stack(device)
    model.to(device if starts_on_device else "cpu")
    with pytest.raises(CancelledError):
        offload(model, device, **settings, scope=cancelling_at(1))
    assert not weights_may_move(model)
    assert torch.equal(model.to(device)(x), twin(x))


def test_the_scope_cancels_the_spill_of_a_new_budget(device):
    model, twin, x = make_stack(device)
    handle = offload(model, device)
    with pytest.raises(CancelledError):
        handle.rebudget(ram="1 MB", scope=cancelling_at(1))
    assert handle.report().private_ram_bytes > size_of(model) // 2
    assert torch.equal(model(x), twin(x))


def test_asking_holds_no_model_alive(device):
    model, _, _ = make_stack(device)
    offload(model, device)
    preload(model)
    kept, reference = (answers(model), block_runs(model.blocks)), weakref.ref(model)
    gc.disable()
    try:
        del model
        assert reference() is None
    finally:
        gc.enable()
    assert kept[1] == [(0, 8, True)]


@pytest.mark.parametrize("service", [execution_device, is_resident, has_automatic_residency, weights_may_move, preload])
def test_what_is_no_module_is_refused_by_name(service):
    with pytest.raises(TypeError, match=rf"{service.__name__}\(\) takes a torch.nn.Module, not Tensor"):
        service(torch.ones(1))
