"""Leases of whole blocks, and models that share a device from several threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from core_support import delay_copies, make_stack, size_of

from spillway.offload_core import is_resident, offload, preload
from spillway.offload_core.api.marking import lease_whole
from spillway.offload_core.weights.placeholder import Placeholder

SECONDS_TO_GIVE_UP = 20


@pytest.mark.parametrize("weights", ["as stored", "lossless"])
@pytest.mark.parametrize("share", [0, 0.5, 2])
def test_a_block_that_is_leased_whole_has_real_tensors_throughout(device, monkeypatch, share, weights):
    model, twin, x = make_stack(device)
    model, twin, x, seen = model.bfloat16(), twin.bfloat16(), x.bfloat16(), set()
    for block in model.blocks:
        lease_whole(block)
        block.mix.register_forward_hook(lambda *_, block=block: seen.update(map(type, block.parameters())))
    size, handle = size_of(model), offload(model, device, weights=weights)
    handle.rebudget(budget := handle.report().minimum_bytes + int(share * size))
    delay_copies(monkeypatch, device)
    with torch.no_grad(), handle.run():
        assert all(torch.equal(model(x), twin(x)) for _ in range(3))
    report = handle.report()
    assert seen and Placeholder not in seen
    assert isinstance(model.blocks[0].up.weight, Placeholder)
    assert (report.streamed_bytes_per_step > 0, report.pinned_bytes) == (share < 1, 0)
    assert report.peak_vram_bytes <= budget


def test_one_model_loads_and_runs_while_another_is_inside_its_forward(device):
    (first, first_twin, x), (second, second_twin, _) = make_stack(device), make_stack(device, seed=1)
    inside, may_go_on = threading.Event(), threading.Event()

    def wait_there(*_):
        inside.set()
        assert may_go_on.wait(SECONDS_TO_GIVE_UP)

    first.blocks[4].register_forward_hook(wait_there)
    handle = offload(first, device)
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(first, x)
        assert inside.wait(SECONDS_TO_GIVE_UP)
        held = handle.report().held_bytes
        offload(second, device, priority="high")
        preload(second)
        assert is_resident(second)
        assert torch.equal(second(x), second_twin(x))
        assert (result.done(), handle.report().held_bytes) == (False, held)
        may_go_on.set()
        assert torch.equal(result.result(), first_twin(x))
