"""Batches on real Ray clusters on loopback, with usage statistics, the dashboard and cloud detection off."""

import os
import sys
from collections import defaultdict

import psutil
import pytest
from batch_support import SEEDS, finish, pixels_by_seed, seeded_rows
from comfy_support import DEVICE

from spillway.batch.ray_actors import MOST_ATTEMPTS
from testbed.batches import manifest, printed
from testbed.jobs import node
from testbed.ray_nodes import ray_cluster

# It does what Ray relies on: it runs the command that follows its options.
STAND_IN_NSYS = """#!/bin/sh
echo "$$ $*" >> "$0.calls"
while [ "${1#*python}" = "$1" ] || [ "${1%worker_process*}" != "$1" ]; do shift; done
exec "$@"
"""


@pytest.mark.thorough
def test_two_nodes_lose_no_row_to_a_killed_worker_and_give_the_same_pictures(batches, tmp_path):
    expected, out = pixels_by_seed(batches.in_process), tmp_path / "out"
    with ray_cluster(2, batches.environment, gpus_each=int(DEVICE.type == "cuda")) as cluster:
        rows = seeded_rows({3: "hold once"}) + "9,absent.png,\n"
        process = batches.begin(rows, out, "--ray", cluster.address, environment=cluster.environment)
        victim = batches.wait_for_note("hold once", process, out)["pid"]
        while not (others := {each["pid"] for each in batches.sightings()} - {victim}):
            batches.wait_for_note("", process, out)
        assert {cluster.node_of(pid) for pid in (victim, *others)} == {0, 1}
        psutil.Process(victim).kill()
        finish(process, out, status=1)

    assert pixels_by_seed(out) == expected
    assert sorted(entry["row"] for entry in manifest(out)) == list(range(2, len(SEEDS) + 3))
    assert "Row 10 failed. 3.image: 'absent.png' cannot be read" in printed(out)
    models = defaultdict(set)
    for each in batches.sightings():
        models[each["pid"]].add((each["model"], each["device"]))
    assert len(models) <= 3
    assert [[device for _, device in loaded] for loaded in models.values()] == [[DEVICE.type]] * len(models)


@pytest.mark.skipif(sys.platform != "linux", reason="Ray profiles only on Linux")
@pytest.mark.thorough
def test_profiled_on_this_machine_a_row_that_kills_its_workers_fails_alone(batches, tmp_path):
    nsys, out = tmp_path / "nsys", tmp_path / "out"
    nsys.write_text(STAND_IN_NSYS)
    nsys.chmod(0o755)
    workflow = {
        "1": node("EmptyImage", width=8, height=8, batch_size=2, color=0),
        "2": node("Probe", images=["1", 0], note="", seconds=0.0),
        "3": node("SaveImage", images=["2", 0], filename_prefix=["4", 0]),
        "4": node("PrimitiveString", value="wired"),
    }
    search = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    rows = "2.note\nfirst\ndie\nlast\n"
    batches.run(rows, out, "--ray", "--profile", workflow=workflow, environment=search, piped=True, status=1)

    assert sorted((entry["row"], len(entry["files"])) for entry in manifest(out)) == [(2, 2), (3, 0), (4, 2)]
    assert len(list(out.glob("*_wired_*.png"))) == 4
    assert f"Row 3 failed. Its worker died {MOST_ATTEMPTS} times" in printed(out)
    profiled = {int(line.split()[0]): line for line in nsys.with_suffix(".calls").read_text().splitlines()}
    for each in batches.sightings():
        assert "profile -t cuda,cudnn,cublas,nvtx" in profiled[each["pid"]]
