"""Runs the rows on Ray Data. Only the driver writes, so the cluster need not share the output folder."""

import itertools
import logging
import math
import os
from collections.abc import Callable, Iterable
from typing import Any

import ray
import ray.data
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from .ray_actors import THREADS_VARIABLE, Attempts, Reader, Worker, as_block, encode_block, rows_of
from .stages import Setup
from .work import BatchError, Row

_ROWS_A_CHUNK = 256
_WORKERS_A_READER = 4
# One running and one at hand. More would wait behind a slow row while another GPU is idle.
_ROWS_IN_FLIGHT = 2
# Small enough that every stage fits beside the others on a node with one core.
_CPU_SHARE = 0.2
_ROW_BY_ROW: dict[str, Any] = {"batch_size": 1, "batch_format": "pyarrow", "num_cpus": _CPU_SHARE}


def run_on_ray(setup: Setup, rows: Iterable[Row], record: Callable[[Row], None], profile: bool) -> None:
    """Call while connected. One worker for each GPU or, in a cluster that has none, for each node."""
    _configure()
    gpus = 0 if "--cpu" in setup.flags else int(ray.cluster_resources().get("GPU", 0))
    workers = gpus or sum(node["Alive"] and "CPU" in node["Resources"] for node in ray.nodes())
    if not workers:
        raise BatchError("The Ray cluster has no node with a GPU or a CPU to give.")
    beside_driver = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
    attempts = ray.remote(Attempts).options(num_cpus=0, max_restarts=-1, scheduling_strategy=beside_driver).remote()

    stream = _one_row_blocks(rows)
    if setup.picture_columns:
        readers = _pool(math.ceil(workers / _WORKERS_A_READER))
        stream = stream.map_batches(Reader, fn_constructor_args=[setup], compute=readers, **_ROW_BY_ROW)
    stream = stream.map_batches(
        Worker,
        fn_constructor_args=[setup, attempts, os.environ.get(THREADS_VARIABLE)],
        compute=_pool(workers),
        num_gpus=1 if gpus else 0,
        runtime_env={"nsight": "default"} if profile else None,
        **_ROW_BY_ROW,
    )
    stream = stream.map_batches(encode_block, compute=ray.data.TaskPoolStrategy(2 * workers), **_ROW_BY_ROW)
    try:
        for block in stream.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for row in rows_of(block):
                record(row)
    except ray.exceptions.RayError as error:
        raise BatchError(f"Ray stopped the batch: {error}") from None


def _configure() -> None:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.target_max_block_size = 1  # In bytes, so that rows are never joined into one block.
    context.execution_no_progress_timeout_s = -1  # A row of video may take hours.
    logging.getLogger("ray.data").setLevel(logging.ERROR)


def _one_row_blocks(rows: Iterable[Row]) -> ray.data.Dataset:
    remaining = iter(rows)
    chunks = iter(lambda: list(itertools.islice(remaining, _ROWS_A_CHUNK)), [])
    stored = ray.data.from_arrow_refs([ray.put(as_block(chunk)) for chunk in chunks])
    # `repartition` would wait for a node with a whole core free. With no core, this is not fused with the next stage.
    one_task = {"compute": ray.data.TaskPoolStrategy(1), "num_cpus": 0}
    return stored.map_batches(lambda row: row, **(_ROW_BY_ROW | one_task))


def _pool(size: int) -> ray.data.ActorPoolStrategy:
    return ray.data.ActorPoolStrategy(size=size, max_tasks_in_flight_per_actor=_ROWS_IN_FLIGHT)
