"""A real Ray cluster on loopback, with usage statistics, the dashboard and cloud detection off."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import psutil

_STORE_BYTES = 512 << 20
_READY = "ready "


class Cluster(NamedTuple):
    address: str
    raylets: list[int]
    environment: dict[str, str]  # For a driver that joins it.

    def node_of(self, pid: int) -> int:
        return next(self.raylets.index(each.pid) for each in psutil.Process(pid).parents() if each.pid in self.raylets)


@contextlib.contextmanager
def ray_cluster(node_count: int, environment: Mapping[str, str], gpus_each: int = 0) -> Iterator[Cluster]:
    """A process of its own holds it, since Ray reads its variables as it is imported."""
    from spillway.batch.ray_cluster import private_environment

    # Short, since the paths of its sockets are limited to about 100 bytes.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        private = private_environment(Path(home)) | {"RAY_TMPDIR": home}
        command = [sys.executable, __file__, str(node_count), str(gpus_each)]
        variables = {**os.environ, **environment, **private}
        pipe = subprocess.PIPE
        with subprocess.Popen(command, env=variables, cwd=home, stdin=pipe, stdout=pipe, text=True) as holder:
            ready = next((line for line in holder.stdout or () if line.startswith(_READY)), None)
            if ready is None:
                raise RuntimeError("Ray did not start, with the error above.")
            address, raylets = json.loads(ready.removeprefix(_READY))
            yield Cluster(address, raylets, private)


def _hold_until_input_ends(node_count: int, gpus_each: int) -> None:
    import ray.cluster_utils  # `ray start` adds no node to a cluster that is bound to loopback.

    cluster = ray.cluster_utils.Cluster()
    settings = {"num_cpus": 1, "num_gpus": gpus_each, "object_store_memory": _STORE_BYTES, "include_dashboard": False}
    nodes = [cluster.add_node(**settings) for _ in range(node_count)]
    raylets = [node.all_processes["raylet"][0].process.pid for node in nodes]
    print(_READY + json.dumps([cluster.address, raylets]), flush=True)
    sys.stdin.read()
    cluster.shutdown()


if __name__ == "__main__":
    del sys.path[0]  # Ray hands it to the workers, where this folder's `server` would shadow ComfyUI's.
    _hold_until_input_ends(*map(int, sys.argv[1:]))
