"""Jobs of several models that memory cannot hold, with the system's real file cache and disk counters."""

import mmap
import os
import sys

import psutil
import pytest
import torch
from core_support import size_of
from ram_support import stack_on_file

from spillway.offload_core import offload
from spillway.offload_core.engine import disk_rates
from spillway.offload_core.engine.job import Expected, share_out
from spillway.offload_core.files.file_map import locate
from spillway.offload_core.ram import read_ahead, share
from spillway.offload_core.vram.arbiter import LIMIT_VARIABLE

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's file cache and disk counters")


class Model:
    def __init__(self, path, device, passes):
        self.module, twin, self.x = stack_on_file(path, device, cpu_width=768)
        self.path, self.passes, self.size, self.expected = path, passes, size_of(twin), twin(self.x)
        self.file_map = locate(self.module.blocks[0].up.weight).file_map
        self.handle = offload(self.module, device, keep_free=0)
        self.engine = self.handle._engine
        with path.open("rb") as file:
            os.fsync(file.fileno())
        self.file_map.drop_from_cache(0, len(self.file_map))
        if self.cached_bytes() > self.size // 10:
            pytest.skip("this file system keeps its files in RAM")

    def cached_bytes(self):
        pages = range(0, len(self.file_map), 8 * mmap.PAGESIZE)
        return 8 * mmap.PAGESIZE * sum(map(self.file_map.is_cached, pages))

    def run(self, others, files=(), after_step=lambda: None):
        with self.handle.run():
            share_out(self.engine, [Expected(each.engine, each.passes) for each in (self, *others)], files)
            for _ in range(self.passes):
                assert torch.equal(self.module(self.x), self.expected)
                self.engine.host._locker.finish_locking()
                read_ahead.finish()
                after_step()
        self.engine.host._locker.finish_unlocking()


@pytest.fixture
def job(tmp_path, device, monkeypatch):
    """Gives models with these passes. `vram` and `ram` are in models."""

    def make(passes, vram, ram, hides_the_disk=False):
        models = [Model(tmp_path / f"{index}.safetensors", device, each) for index, each in enumerate(passes)]
        size, staging = models[0].size, 1 << 20
        monkeypatch.setenv(LIMIT_VARIABLE, f"{int(vram * size) >> 10} KB")
        monkeypatch.setattr(share, "_LARGEST_STAGING", staging)
        monkeypatch.setattr(share.RamShare, "of_all_models", lambda _: (int(ram * size) + staging * len(models),) * 2)
        monkeypatch.setattr(disk_rates, "_bytes_per_second", {})
        if not hides_the_disk:  # How much a step hides depends on this machine.
            monkeypatch.setattr(disk_rates, "hidden_bytes", lambda _: 0)
        return models, size

    return make


def bytes_read_by_job(models, **watching):
    before = psutil.Process().io_counters().read_bytes
    for index, model in enumerate(models):
        model.run([*models[index + 1 :], *models[:index]], **watching)
    return psutil.Process().io_counters().read_bytes - before


@pytest.mark.parametrize("route", ["direct", pytest.param("staged", marks=pytest.mark.thorough)])
def test_a_job_reads_only_what_vram_and_ram_together_cannot_keep(job, monkeypatch, route):
    monkeypatch.setenv("SPILLWAY_HOST_ROUTE", route)
    (encoder, model), size = job(passes=(1, 4), vram=0.7, ram=1.0)
    reads = [bytes_read_by_job([encoder, model]) for _ in range(3)]
    assert reads[0] > 1.9 * size
    assert 0.3 * size < reads[2] < 0.8 * size
    assert encoder.cached_bytes() + model.cached_bytes() < 1.15 * size
    assert encoder.handle.report().resident_bytes < 0.1 * size
    assert model.handle.report().disk_bytes_per_step == 0


def test_steps_with_time_to_spare_read_from_disk_once_its_rate_is_known(job, monkeypatch):
    (encoder, model), size = job(passes=(1, 4), vram=0.7, ram=1.0, hides_the_disk=True)
    monkeypatch.setattr(model.engine.tracer, "seconds_to_spare", lambda _: 1000.0)
    monkeypatch.setattr(encoder.engine.tracer, "seconds_to_spare", lambda _: 0.0)  # On a busy machine it has some.
    monkeypatch.setattr(disk_rates, "_SMALLEST_WAIT", 2.0)  # No step teaches it.
    for _ in range(2):
        bytes_read_by_job([encoder, model])
    assert model.handle.report().disk_bytes_per_step == 0
    assert encoder.handle.report().disk_bytes_per_step > 0.2 * size
    monkeypatch.setattr(disk_rates, "_SMALLEST_WAIT", 0.0)
    for _ in range(2):
        bytes_read_by_job([encoder, model])
    assert model.handle.report().disk_bytes_per_step > 0.2 * size
    assert encoder.handle.report().disk_bytes_per_step < 0.1 * size


def test_two_experts_each_have_all_their_weights_in_ram_while_they_run(job):
    experts, size = job(passes=(4, 4), vram=0.25, ram=1.3)
    cached = []
    reads = [bytes_read_by_job(experts) for _ in range(2)]
    reads.append(bytes_read_by_job(experts, after_step=lambda: cached.append(sum(map(Model.cached_bytes, experts)))))
    assert reads[2] < 1.6 * size
    assert max(cached) < 1.45 * size
    assert [each.handle.report().disk_bytes_per_step for each in experts] == [0, 0]
    before = psutil.Process().io_counters().read_bytes
    experts[1].run(experts[:1])  # As in a second pass at a larger size.
    assert psutil.Process().io_counters().read_bytes - before < 0.1 * size


def test_later_models_and_files_are_read_while_the_first_runs_if_they_fit(job):
    (first, second, *queued), size = job(passes=(3, 3, 3, 3), vram=0.5, ram=3.5)
    first.run([second], files=[each.path for each in queued])
    assert [round(each.cached_bytes() / size) for each in (second, *queued)] == [1, 1, 0]
