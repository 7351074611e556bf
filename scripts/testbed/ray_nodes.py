"""A real Ray cluster on loopback, with usage statistics, the dashboard and cloud detection off."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import psutil

_STORE_BYTES = 512 << 20
_LONGEST_START_SECONDS = 120


class Cluster(NamedTuple):
    address: str
    nodes: list[psutil.Process]
    environment: dict[str, str]  # For a driver that joins it.

    def node_of(self, pid: int) -> int:
        ancestors = psutil.Process(pid).parents()
        return next(index for index, node in enumerate(self.nodes) if node in ancestors)


@contextlib.contextmanager
def ray_cluster(node_count: int, environment: Mapping[str, str], gpus_each: int = 0) -> Iterator[Cluster]:
    from spillway.batch.ray_cluster import private_environment

    with contextlib.ExitStack() as stack:
        # Short, since the paths of its sockets are limited to about 100 bytes.
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True)))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        cluster = Cluster(f"127.0.0.1:{port}", [], private_environment(home) | {"RAY_TMPDIR": str(home)})
        shared = ["--block", "--num-cpus=1", f"--num-gpus={gpus_each}", f"--object-store-memory={_STORE_BYTES}"]
        shared += ["--node-ip-address=127.0.0.1", "--min-worker-port=0", "--max-worker-port=0"]
        for index in range(node_count):
            head = ["--head", f"--port={port}", "--include-dashboard=false", "--disable-usage-stats"]
            role = [f"--address={cluster.address}"] if index else head
            log = home / f"node{index}.log"
            with log.open("wb") as file:
                node = psutil.Popen(
                    [sys.executable, "-um", "ray.scripts.scripts", "start", *role, *shared],
                    env={**os.environ, **environment, **cluster.environment},
                    cwd=home,
                    stdout=file,
                    stderr=subprocess.STDOUT,
                )
            stack.callback(_kill_with_children, node)
            cluster.nodes.append(node)
            _wait_until_started(node, log)
        yield cluster


def _wait_until_started(node: psutil.Popen, log: Path) -> None:
    deadline = time.monotonic() + _LONGEST_START_SECONDS
    while b"Ray runtime started" not in log.read_bytes():
        if node.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"Ray did not start:\n{log.read_text(errors='replace')[-3000:]}")
        time.sleep(0.1)


def _kill_with_children(node: psutil.Popen) -> None:
    for process in (node, *(node.children(recursive=True) if node.poll() is None else ())):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    node.wait()
