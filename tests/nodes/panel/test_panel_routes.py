"""What the panel asks of the real server, and what the server sends to it."""

import time
import urllib.error
import urllib.parse

import filelock
import pytest
import torch
from comfy_support import SERVED_FLUX

from spillway.offload_core.base.sizes import format_size
from testbed.jobs import node, with_node_after
from testbed.listener import listening
from testbed.paths import CHECKOUT
from testbed.server import JobError
from testbed.workflows import headless_example, inputs_of, with_stock_loader

SNAPSHOT, OUTCOME = "spillway.snapshot", "spillway.outcome"


@pytest.fixture
def server(running_server):
    running_server.forget_models()
    return running_server


@pytest.fixture
def page(server):
    with listening(server) as listener:
        yield listener


@pytest.fixture
def workflow(models):
    return headless_example(SERVED_FLUX, vram=format_size(models.flux().stat().st_size * 3 // 4), pixels=32, steps=2)


def free(server, model, memory):
    return server.request("/spillway/free", {"id": model["id"], "memory": memory})["models"][0]


def refusal(server, route, body=None):
    with pytest.raises(urllib.error.HTTPError) as raised:
        server.request(f"/spillway/{route}", body)
    with raised.value as response:
        return response.code, response.read().decode()


def test_updates_go_to_an_open_panel_alone_and_are_throttled(server, page, workflow):
    with listening(server) as other:
        assert page.watch()["models"] == []
        started = time.monotonic()
        server.run(workflow)
        updates = page.received[SNAPSHOT]
        server.wait_for(
            lambda: updates and any(model["outlook"] and not model["running"] for model in updates[-1]["models"])
        )
        assert len(updates) <= (time.monotonic() - started) / 2 + 1
        page.watch(False)
        assert SNAPSHOT not in other.received
        other.watch()
        server.wait_for(lambda: other.received[SNAPSHOT])
        count = len(updates)
        server.wait_for(lambda: len(other.received[SNAPSHOT]) > 1)
    assert len(updates) == count
    (model,), (device, ram) = updates[-1]["models"], updates[-1]["pools"]
    assert (model["name"], model["encoding"], model["priority"]) == (SERVED_FLUX, "as stored", "high")
    assert device["model_bytes"] == {str(model["id"]): model["held_bytes"]}
    assert ram["model_bytes"][str(model["id"])] >= model["locked_ram_bytes"] > 0
    assert sum(nbytes for _, nbytes, place in model["layers"] if place != "vram") == model["streamed_bytes_per_step"]
    for pool in (device, ram):
        shares = [*pool["model_bytes"].values(), *(pool[f"{each}_bytes"] for each in ("comfyui", "others", "free"))]
        assert (sum(shares), min(shares) >= 0) == (pool["total_bytes"], True)
    assert model["outlook"]["current"] in model["outlook"]["curve"]
    assert model["outlook"]["current"]["budget_bytes"] == model["budget_bytes"]


def test_an_idle_model_frees_at_once_and_a_running_one_when_its_run_ends(server, workflow):
    server.run(workflow)
    (model,) = server.models()
    without_vram = free(server, model, "vram")
    assert (without_vram["held_bytes"], without_vram["locked_ram_bytes"] > 0) == (0, True)
    assert free(server, model, "ram")["locked_ram_bytes"] == 0
    inputs_of(workflow, "KSampler")["steps"] = 10000
    job = server.queue(workflow)
    server.wait_for(lambda: server.models()[0]["steps"] > 2)
    running = free(server, model, "vram")
    assert (running["freeing"], running["held_bytes"] > 0) == (["vram"], True)
    server.request("/interrupt", {})
    with pytest.raises(JobError, match="interrupted"):
        server.finished(job)
    assert (server.models()[0]["held_bytes"], server.models()[0]["locked_ram_bytes"] > 0) == (0, True)


def test_freeing_at_any_moment_changes_no_result(server, page, workflow):
    jobs = [{**workflow, "8": node("KSampler", **workflow["8"]["inputs"] | {"seed": seed})} for seed in range(4)]
    server.run(jobs[0])
    (model,), pressed = server.models(), 0
    page.watch()
    queued = [server.queue(job) for job in jobs[1:]]
    while not server.request(f"/history/{queued[-1]}"):
        pressed += 1
        free(server, model, ("vram", "ram")[pressed % 2])
        time.sleep(0.01)
    results = map(server.result, queued)
    assert pressed > 2
    assert all(
        torch.equal(result, server.run(with_stock_loader(job))) for result, job in zip(results, jobs[1:], strict=True)
    )


def test_the_cache_is_listed_and_cleared_but_for_what_is_in_use(server, workflow):
    def listed(route):
        return [(each["label"], each["in_use"]) for each in server.request(f"/spillway/cache/{route}", {})["files"]]

    folder, label = server.base_directory / "cache" / "weights", f"{SERVED_FLUX}, int8"
    inputs_of(workflow, "SpillwayLoadWithOffload")["weights"] = "int8"
    server.run(workflow)
    (folder / "mine.safetensors").write_text("not Spillway's")
    assert listed("list")[0] == (label, True)
    assert listed("clear") == [(label, True)]
    server.forget_models()
    with filelock.FileLock(folder / "writer.lock"):
        assert refusal(server, "cache/clear", {})[0] == 409
    assert listed("list") == [(label, False)]
    assert listed("clear") == []
    assert {path.name for path in folder.iterdir()} - {"writer.lock"} == {"mine.safetensors"}
    (folder / "mine.safetensors").unlink()


def test_scripts_help_and_examples_are_served_whatever_the_packs_folder_is_called(running_server):
    (script,) = (each for each in running_server.request("/extensions") if each.endswith("/spillway.js"))
    assert running_server.read(script) == (CHECKOUT / "web" / "spillway.js").read_bytes()
    pack, help_page = script.split("/")[2], "docs/SpillwaySetVRAMBudget.md"
    assert running_server.read(f"/extensions/{pack}/{help_page}") == (CHECKOUT / "web" / help_page).read_bytes()
    example = f"{running_server.request('/workflow_templates')[urllib.parse.unquote(pack)][0]}.json"
    served = running_server.read(f"/api/workflow_templates/{pack}/{urllib.parse.quote(example)}")
    assert served == (CHECKOUT / "example_workflows" / example).read_bytes()
    for other in (f"{pack}/..%2Fpyproject.toml", "another%20pack/spillway.js"):
        with pytest.raises(urllib.error.HTTPError, match="404"):
            running_server.read(f"/extensions/{other}")


def test_the_routes_are_post_only_and_name_what_is_wrong(running_server):
    outcomes = "outcomes/list", "outcomes/claim", "outcomes/copy"
    for route in ("watch", "free", "cache/list", "cache/clear", "doctor", *outcomes):
        assert refusal(running_server, route)[0] in (404, 405)  # ComfyUI looks for a static file of that name.
    for body in ([], "text", {"memory": "ram"}, {"id": "../1", "memory": "ram"}, {"id": True, "memory": "ram"}):
        assert refusal(running_server, "free", body) == (400, "The body must be a JSON object whose id is of type int.")
    assert refusal(running_server, "free", {"id": 1, "memory": "disk"}) == (400, "memory must be vram or ram.")
    assert refusal(running_server, "free", {"id": 0, "memory": "ram"}) == (404, "That model is no longer loaded.")


def test_an_outcome_goes_to_the_nodes_that_supplied_the_model_also_when_they_are_cached(server, page, workflow):
    loader = node("SpillwayLoadWithOffload", model_name=SERVED_FLUX, weights="as stored")
    beside = node("SpillwaySetVRAMBudget", model=["1", 0], vram="auto", keep_free="auto", ram="auto")
    workflow = with_node_after(
        workflow, ["2", 0], "LoraLoaderModelOnly", lora_name="lora.safetensors", strength_model=0
    )
    workflow |= {"beside": beside}
    inputs_of(workflow, "RandomConditioning")["model"] = ["beside", 0]
    server.finished(server.queue(workflow, page.client_id))
    renumbered = {
        **workflow,
        "moved": loader,
        "2": node(beside["class_type"], **workflow["2"]["inputs"] | {"model": ["moved", 0]}),
    }
    inputs_of(renumbered, "KSampler")["seed"] = 1
    server.finished(server.queue(renumbered, page.client_id))
    first, second = server.wait_for(lambda: len(page.received[OUTCOME]) == 2 and page.received[OUTCOME])
    assert ({*first["nodes"]}, {*second["nodes"]}) == ({"1", "2", "3"}, {"moved", "2", "3"})
    resident, streamed = (format_size(server.models()[0][key]) for key in ("resident_bytes", "streamed_bytes_per_step"))
    assert second["text"] == f"{resident} resident, {streamed} streamed"

    def nodes_of(name):
        return {line["node"] for line in server.request("/spillway/outcomes/list", {"workflow": name})["lines"]}

    for name in ("own", "later"):
        server.request("/spillway/outcomes/claim", {"client_id": page.client_id, "workflow": name})
    assert (nodes_of("own"), nodes_of("later")) == ({"moved", "2", "3"}, set())
    assert refusal(server, "outcomes/claim", {"client_id": page.client_id, "workflow": "w" * 1025})[0] == 400

    def copy(name, to, keep):
        server.request("/spillway/outcomes/copy", {"workflow": name, "to": to, "keep": keep})
        return [bool(nodes_of(each)) for each in ("own", "renamed", "saved as")], page.watch()["job"]["workflows"]

    assert copy("own", "renamed", keep=False) == ([False, True, False], ["renamed"])
    assert copy("renamed", "saved as", keep=True) == ([False, True, True], ["renamed", "saved as"])
    assert copy("never run", "renamed", keep=False) == ([False, False, True], ["saved as"])
    assert refusal(server, "outcomes/copy", {"workflow": "own", "to": "w" * 1025, "keep": True})[0] == 400


@pytest.mark.parametrize("setting", ["vram", "keep_free", "ram"])
def test_a_mistyped_size_is_refused_when_queued(running_server, workflow, setting):
    inputs_of(workflow, "SpillwaySetVRAMBudget")[setting] = "6 gigs"
    with pytest.raises(JobError, match=f'"node_errors": {{"2": .* {setting}: \'6 gigs\' is not a size') as error:
        running_server.queue(workflow)
    assert str(error.value).count("is not a size") == 1


def test_a_linked_in_size_is_checked_when_its_node_runs(running_server, workflow):
    inputs_of(workflow, "SpillwaySetVRAMBudget")["vram"] = ["size", 0]
    job = running_server.queue(workflow | {"size": node("PrimitiveString", value="6 gigs")})
    with pytest.raises(JobError, match="vram: '6 gigs' is not a size"):
        running_server.finished(job)
