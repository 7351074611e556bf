"""A resource that several modules share."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from core_support import CancelledError, cancelling_at, make_stack

from spillway.offload_core import SharedResource, never_runs, offload, preload, weights_may_move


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
    logged(events).add_owner(owner)
    handle = offload(owner, device, priority="low")
    monkeypatch.setenv("SPILLWAY_VRAM_LIMIT", f"{offload(other, device).report().minimum_bytes / 1024} KB")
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
    parts = offload({"first": model, "second": twin, "third": (third := make_stack(device)[0])}, device)
    twin(x), model(x), third(x)
    with pytest.raises(ZeroDivisionError):
        parts.release()
    assert not any(map(weights_may_move, (model, twin, third)))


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


def test_a_failure_keeps_what_was_held_before_and_an_owner_that_was_swapped_out_lets_go(device):
    (model, _, x), events = make_stack(device), []
    resource, owner = logged(events), model.blocks[0]
    resource.get(owner)
    model.blocks[1].failing = torch.nn.GELU()
    SharedResource(lambda _: 1 / 0).add_owner(model.blocks[1].failing)
    with pytest.raises(ZeroDivisionError):
        preload(model)
    assert events == ["prepare"]
    del model.blocks[1].failing
    with offload(model, device):
        model(x)
        model.blocks[0] = torch.nn.Identity()
    assert events == ["prepare", "release"]


def test_a_preparation_that_calls_its_owner_is_told_so(device):
    (model, _, x), events = make_stack(device), []
    SharedResource(lambda _: model(x), lambda: events.append("release")).add_owner(model)
    offload(model, device)
    with pytest.raises(RuntimeError, match="has called one of the resource's own owners"):
        model(x)
    assert events == ["release"]


def test_an_owner_can_be_pickled_and_comes_back_unprepared():
    owner = torch.nn.GELU()
    owner.resource = SharedResource(repr)
    value, again = owner.resource.get(owner), pickle.loads(pickle.dumps(owner))
    assert not again.resource.is_prepared
    preload(again)
    assert again.resource.is_prepared
    assert again.resource.get(again) == value
