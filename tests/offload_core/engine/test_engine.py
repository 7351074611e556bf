"""Leases of whole blocks, and models that share a device from several threads."""

import contextlib
import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from core_support import CancelledError, make_stack, size_of

from spillway.offload_core import (
    VBAR,
    BudgetTooSmallError,
    Scope,
    SharedResource,
    expert_bank,
    is_resident,
    look_up_on_cpu,
    offload,
    preload,
    store_block_state,
)
from spillway.offload_core.api.controls import Controls
from spillway.offload_core.base import interrupts
from spillway.offload_core.vram.arbiter import LIMIT_VARIABLE

SECONDS_TO_GIVE_UP = 20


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


class Pause:
    """Stops another thread where it first calls this."""

    def __init__(self):
        self._reached, self._may_go_on = threading.Event(), threading.Event()

    def __call__(self, *_):
        self._reached.set()
        assert self._may_go_on.wait(SECONDS_TO_GIVE_UP)

    @contextlib.contextmanager
    def during(self, function, *args, **kwargs):
        with ThreadPoolExecutor(1) as thread:
            result = thread.submit(function, *args, **kwargs)
            try:
                assert self._reached.wait(SECONDS_TO_GIVE_UP)
                yield
            finally:
                self._may_go_on.set()
            result.result()


def set_limit(monkeypatch, nbytes):
    monkeypatch.setenv(LIMIT_VARIABLE, f"{nbytes / 2**20} MB")
    return nbytes


def held_by(*handles):
    return sum(handle.report().held_bytes for handle in handles)


def test_the_limit_holds_when_one_model_plans_while_another_has_yet_to_load(device, monkeypatch):
    models, pause = [make_stack(device)[0] for _ in range(3)], Pause()
    limit = set_limit(monkeypatch, size_of(models[0]) * 5 // 2)
    handles = [offload(model, device) for model in models]
    preload(models[0])
    with pause.during(preload, models[1], scope=Scope(pause)):
        preload(models[2])
    assert held_by(*handles) <= limit


def test_the_limit_holds_when_a_model_goes_on_loading_after_another_has_run(device, monkeypatch):
    (first, _, x), (second, _, _) = make_stack(device), make_stack(device)
    limit = set_limit(monkeypatch, size_of(first) * 3 // 2)
    handles = offload(first, device), offload(second, device)
    first.blocks[0](x)
    second(x)
    for block in first.blocks:
        block(x)
    assert held_by(*handles) <= limit


def test_a_component_that_is_loading_keeps_its_scratch_in_the_shared_budget(device):
    def left_for_second(while_first_loads):
        models, pause = {name: make_stack(device)[0].bfloat16() for name in ("first", "second")}, Pause()
        with offload(models, device, vram=size_of(models["first"]) * 3 // 2, weights="lossless") as parts:
            if while_first_loads:
                SharedResource(pause).add_owner(models["first"])
            else:
                models["first"].blocks[0].register_forward_pre_hook(pause)
            with pause.during(models["first"], make_stack(device)[2].bfloat16()):
                preload(models["second"])
                return parts["second"].report().held_bytes

    assert left_for_second(while_first_loads=True) == left_for_second(while_first_loads=False)


def test_emptying_one_owner_does_not_wait_for_a_resource_that_another_prepares(device):
    (first, _, _), (second, _, _), pause = make_stack(device), make_stack(device), Pause()
    resource = SharedResource(pause)
    for model in (first, second):
        resource.add_owner(model)
        offload(model, device)
    # It would wait with the arbiter's lock, which every layer needs, and so does a `prepare` that makes a VBAR.
    with pause.during(preload, first):
        VBAR(1024, device).arbiter.shed(1)
    assert resource.is_prepared


def test_a_budget_can_be_raised_for_assigned_state_that_did_not_fit(device):
    model, twin, x = make_stack(device)
    store_block_state(model.blocks[0], "prefix", torch.zeros(8, device=device))
    handle = offload(model, device, vram=size_of(model) // 2)
    model.blocks[0].prefix = torch.zeros(size_of(twin), dtype=torch.uint8, device=device)
    with pytest.raises(BudgetTooSmallError):
        model(x)
    handle.rebudget(3 * size_of(twin))
    assert torch.equal(model(x), twin(x))


def test_a_table_that_replaces_another_counts_in_its_place(device):
    model = torch.nn.Sequential(torch.nn.Embedding(1024, 64), torch.nn.Linear(64, 64))
    look_up_on_cpu(model[0])
    handle, indices = offload(model, device), torch.arange(4, device=device)
    before = handle.report()
    model[0].weight = torch.nn.Parameter(torch.randn(4096, 64))
    model(indices)
    after = handle.report()
    assert after.private_ram_bytes - before.private_ram_bytes == after.table_bytes - before.table_bytes > 0


def test_a_run_ends_even_if_cancelled_while_it_waits_for_another_threads_step(device, monkeypatch):
    def cancel():
        raise CancelledError

    (model, _, x), pause = make_stack(device), Pause()
    model.blocks[0].register_forward_hook(pause)
    handle = offload(model, device)
    with contextlib.ExitStack() as step, pytest.raises(CancelledError), handle.run():
        step.enter_context(pause.during(model, x))
        monkeypatch.setattr(interrupts, "pending", [cancel])
    with handle.run():
        assert handle.report().steps == 0


def test_storing_state_leaves_packed_residents_where_they_are(device):
    model, _, x = make_stack(device)
    model, x = model.bfloat16(), x.bfloat16()
    handle = offload(model, device, weights="lossless")
    store_block_state(model.blocks[0], "prefix", torch.zeros(8, device=device))
    order = [*handle._engine.residents.by_rank]
    model(x)
    assert handle._engine.residents.by_rank[:-1] == order


def test_a_layer_that_leaves_its_bank_is_no_longer_an_expert(device):
    model = torch.nn.ModuleDict({"bank": torch.nn.ModuleList(torch.nn.Linear(64, 64) for _ in range(3))})
    expert_bank(model["bank"])
    handle = offload(model, device)
    model["shared"] = model["bank"].pop(2)
    preload(model)
    assert [weight.name for weight in handle._engine.residents.scheduled] == ["shared.weight"]


def test_a_model_gives_way_after_losing_blocks_that_were_timed(device):
    model, twin, x = make_stack(device)
    handle = offload(model, device, vram=size_of(model) // 2)
    with handle.run():
        for _ in range(20):
            model(x)
    del model.blocks[5:], twin.blocks[5:]
    controls = Controls(handle)
    controls.take_up_changes()
    assert controls.give_way()
    assert torch.equal(model(x), twin(x))


def test_the_same_layer_of_a_later_step_counts_as_progress(device):
    (model, _, x), seen = make_stack(device), set()
    turn = offload(model, device)._engine.turn
    model.blocks[3].register_forward_hook(lambda *_: seen.add(turn.progress()))
    for _ in range(20):
        model(x)
    assert len(seen) == 20


def on_another_thread(function, *args):
    results = []
    thread = threading.Thread(target=lambda: results.append(function(*args)), daemon=True)
    thread.start()
    thread.join(SECONDS_TO_GIVE_UP)
    return results[0]


@pytest.mark.parametrize("evictor", ["another model", "a VBAR", "free_vram"])
def test_a_release_may_wait_for_a_thread_that_runs_another_model(device, monkeypatch, evictor):
    (owner, _, x), (rival, _, _), (bystander, twin, _) = (make_stack(device) for _ in range(3))
    results = []

    def release():
        monkeypatch.delenv(LIMIT_VARIABLE, raising=False)
        results.append(on_another_thread(bystander, x))

    resource = SharedResource(lambda _: None, release)
    resource.add_owner(owner)
    handle = offload(owner, device, priority="low")
    offload(rival, device, priority="high")
    offload(bystander, device, priority="high")
    owner(x)
    if evictor == "another model":
        set_limit(monkeypatch, handle.report().held_bytes)
        rival(x)
    elif evictor == "a VBAR":
        limit = set_limit(monkeypatch, 32 * 2**20)
        vbar = VBAR(limit, device)
        assert vbar.fault(vbar.allocate(limit))
    else:
        handle.free_vram()
    assert torch.equal(results[0], twin(x))


class Asking(torch.nn.Linear):
    """Halves its weight, and has another thread call it."""

    def forward(self, x, asks=True):
        if asks:
            self.weight.data.mul_(0.5)
            x = x + on_another_thread(self, x, False)
            self.weight.data.add_(0.25)
        return torch.nn.functional.linear(x, self.weight.detach())


def test_a_layer_may_wait_for_a_thread_that_calls_it(device):
    model = torch.nn.Sequential(Asking(512, 512, bias=False), torch.nn.Linear(512, 512))
    twin, x = copy.deepcopy(model).to(device), torch.randn(2, 512, device=device)
    offload(model, device)
    for _ in range(2):
        assert torch.equal(model(x), twin(x))
    assert torch.equal(model[0].weight, twin[0].weight)


def test_a_forward_may_wait_for_a_thread_that_preloads_its_model(device):
    model, twin, x = make_stack(device)
    offload(model, device)
    model.blocks[0].register_forward_pre_hook(lambda *_: on_another_thread(preload, model.blocks[1]))
    assert torch.equal(model(x), twin(x))
