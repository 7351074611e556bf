"""A resource that several modules share."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from core_support import CancelledError, cancelling_at, make_stack, size_of

from spillway.offload_core import SharedResource, is_resident, never_runs, offload, preload


def logged(events, name=""):
    def prepare(scope):
        events.append(f"prepare{name}")
        scope.checkpoint()
        return torch.ones(1)

    return SharedResource(prepare, lambda: events.append(f"release{name}"))


def test_it_is_prepared_before_the_first_owner_loads_and_released_after_the_last_unloads(device):
    (first, _, x), (second, _, _), events = make_stack(device), make_stack(device), []

    def note(event):
        events.append((event, *(handle.report().held_bytes for handle in handles)))

    resource = SharedResource(lambda _: note("prepare"), lambda: note("release"))
    for owner in (first.blocks[0], first.blocks[1], second):
        resource.add_owner(owner)
    handles = offload(first, device), offload(second, device)
    assert not resource.is_prepared
    first(x), second(x), first(x)
    handles[0].free_vram()
    assert events == [("prepare", 0, 0)]
    handles[1].release()
    assert events == [("prepare", 0, 0), ("release", 0, 0)]
    preload(first)
    assert resource.is_prepared


def test_an_owner_that_is_displaced_lets_go(device, monkeypatch):
    (owner, _, x), (other, _, _), events = make_stack(device), make_stack(device), []
    monkeypatch.setenv("SPILLWAY_VRAM_LIMIT", f"{size_of(owner) // 2048} KB")
    logged(events).add_owner(owner)
    handle = offload(owner, device, priority="low")
    offload(other, device)
    owner(x), other(x)
    assert (events, handle.report().held_bytes) == (["prepare", "release"], 0)


def test_an_interrupted_preparation_is_released_with_those_before_it_and_tried_again(device):
    (model, twin, x), events = make_stack(device), []
    resources = logged(events, " a"), logged(events, " b")
    for resource in resources:
        resource.add_owner(model)
    handle = offload(model, device)
    with pytest.raises(CancelledError), handle.run(cancelling_at(1)):
        model(x)
    assert events == ["prepare a", "prepare b", "release b", "release a"]
    assert not any([*(each.is_prepared for each in resources), handle.report().held_bytes])
    assert torch.equal(model(x), twin(x))
    assert events[4:] == ["prepare a", "prepare b"]


def test_a_release_that_raises_stops_neither_the_others_nor_the_unloading(device):
    (model, twin, x), events = make_stack(device), []
    logged(events).add_owner(model)
    SharedResource(lambda _: None, lambda: 1 / 0).add_owner(model)
    handle = offload(model, device)
    model(x)
    with pytest.raises(ZeroDivisionError):
        handle.free_vram()
    assert (events, handle.report().held_bytes) == (["prepare", "release"], 0)
    assert torch.equal(model(x), twin(x))
    with pytest.raises(ZeroDivisionError):
        handle.release()
    handle.release()
    assert is_resident(model)


def test_plain_owners_prepare_it_once_from_any_thread_and_release_it_when_dropped():
    events, owners = [], [torch.nn.GELU() for _ in range(8)]
    resource = logged(events)
    with ThreadPoolExecutor(8) as threads:
        assert len({id(value) for value in threads.map(resource.get, owners)}) == 1
    twin = copy.deepcopy(owners[0])
    preload(twin)
    owners.clear()
    assert events == ["prepare"]
    del twin
    assert events == ["prepare", "release"]


def test_it_holds_no_model_alive_even_if_the_model_prepares_it(device):
    (model, _, x), events = make_stack(device), []
    model.resource = SharedResource(lambda _, model=model: model.width, lambda: events.append("release"))
    model.resource.add_owner(model)
    model.spare = never_runs(torch.nn.GELU())
    logged(events, " unused").add_owner(model.spare)
    offload(model, device)
    model(x)
    assert model.resource.get(model) == model.width
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert (reference(), events) == (None, ["release"])
