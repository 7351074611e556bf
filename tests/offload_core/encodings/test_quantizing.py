"""`offload(weights=...)`: which layers are quantized, and the cache that keeps them."""

import copy
import errno
import logging
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import filelock
import pytest
import safetensors.torch
import torch
from core_support import CancelledError, Stack, delay_compute_at_random, needs_gpu, size_of

from spillway.kernels.marlin.work_split import MOST_FUSED_ROWS
from spillway.offload_core import BudgetTooSmallError, CheckpointError, MarlinLinear, Scope, SpillError, offload
from spillway.offload_core.base.variables import from_settings
from spillway.offload_core.encodings.marlin import MarlinEncoding
from spillway.offload_core.encodings.selection import trunk_linears
from spillway.offload_core.files.checkpoint import open_checkpoint
from spillway.offload_core.files.file_map import FileMap
from testbed.paths import copy_pack


def stack(width=256, depth=3, seed=0):
    torch.manual_seed(seed)
    return Stack(width, depth).bfloat16().eval().requires_grad_(False)


def result_of(model, weights="int4", **options):
    with offload(model, "cpu", weights=weights, **options):
        return model(torch.linspace(-1, 1, 2 * model.width).view(2, -1).bfloat16())


def on_file(path, model=None):
    if model is not None:
        safetensors.torch.save_file(model.state_dict(), path)
    loaded = stack()
    loaded.load_state_dict(open_checkpoint(path).tensors, assign=True)
    return loaded


@pytest.fixture
def folder(spill_folder):
    return spill_folder.parent / "weights"


@pytest.fixture
def encoded(monkeypatch):
    """Gets an entry for each layer that is quantized, and not taken from the cache."""
    calls, encode = [], MarlinEncoding.encode
    monkeypatch.setattr(MarlinEncoding, "encode", lambda *job: calls.append(job[-1]) or encode(*job))
    return calls


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("route", ["direct", "pinned", "staged"])
def test_it_equals_marlin_linears_at_any_budget_and_release_undoes_it(device, bits, route, monkeypatch):
    monkeypatch.setenv("SPILLWAY_HOST_ROUTE", route)
    model = stack(1024, depth=8) if device.type == "cuda" else stack(256, depth=4)
    before, twin = copy.deepcopy(model.state_dict()), copy.deepcopy(model).to(device)
    for block in twin.blocks:
        block.up, block.down, block.mix = (
            MarlinLinear.from_linear(each, bits) for each in (block.up, block.down, block.mix)
        )
    delay_compute_at_random(model, device)
    with offload(model, device, weights=f"int{bits}") as handle:
        report = handle.report()
        assert report.weight_bytes == size_of(twin)
        for budget in (report.minimum_bytes, report.minimum_bytes + size_of(twin) // 2, 4 * size_of(twin)):
            handle.rebudget(vram=budget)
            for rows in (1, MOST_FUSED_ROWS + 1, 1):
                x = torch.randn(rows, model.width, device=device).bfloat16()
                assert torch.equal(model(x), twin(x))
            assert handle.report().peak_vram_bytes <= budget
            assert torch.equal(model.blocks[-3].up.weight.T.cpu(), twin.blocks[-3].up.weight.T.cpu())
        assert handle.report().streamed_bytes_per_step == 0
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@needs_gpu
def test_quantizing_and_decoding_take_no_more_than_the_budget_counts():
    model = stack(2048, depth=2)
    x = torch.randn(MOST_FUSED_ROWS + 1, 2048, device="cuda").bfloat16()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with offload(model, "cuda", weights="int4") as handle:
        scratch = handle._engine.placement.needs.scratch_bytes
        assert 0 < torch.cuda.max_memory_allocated() - before <= scratch < handle.report().minimum_bytes
        model.blocks[0].up(x)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        y = model.blocks[0].up(x)
        assert torch.cuda.max_memory_allocated() - before - y.nbytes < 1.1 * scratch


def test_a_model_without_blocks_keeps_its_first_last_small_and_tied_layers():
    widths = [256, 256, 256, 256, 256, 16, 256, 256]
    model = torch.nn.Sequential(*map(torch.nn.Linear, widths, widths[1:]))
    model[3].weight = model[2].weight
    assert list(trunk_linears(model)) == ["1"]


def test_a_model_with_nothing_to_quantize_says_so(caplog):
    model = stack(width=32)
    assert torch.equal(result_of(model), result_of(model, "as stored"))
    assert "stays as stored" in caplog.text


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_weight_that_is_not_finite_is_refused_by_its_layers_name(device, folder, value):
    model = stack()
    model.blocks[1].up.weight[300, 7] = value
    with pytest.raises(CheckpointError, match=r"blocks\.1\.up has NaN or infinite weights"):
        offload(model, device, weights="int4")
    assert not [path for path in folder.iterdir() if path.suffix != ".lock"]


def test_progress_and_cancel(folder):
    model, seen = stack(), []

    def cancel_half_way():
        if len(seen) == 4:
            raise CancelledError

    with pytest.raises(CancelledError):
        result_of(model, scope=Scope(cancel_half_way, lambda *progress: seen.append(progress)))
    assert not [path for path in folder.iterdir() if path.suffix != ".lock"]
    assert seen == sorted(set(seen))
    assert torch.equal(result_of(model), result_of(stack()))


def test_a_refused_budget_leaves_the_model_as_it_was():
    model = stack()
    with pytest.raises(BudgetTooSmallError):
        result_of(model, vram=1000)
    torch.testing.assert_close(model.state_dict(), stack().state_dict(), rtol=0, atol=0)


def test_the_cache_is_keyed_by_source_and_settings(tmp_path, folder, encoded):
    path = tmp_path / "model.safetensors"
    first = result_of(on_file(path, stack()))
    assert len(encoded) == 9
    moved = path.rename(tmp_path / "moved.safetensors")
    assert torch.equal(result_of(on_file(moved)), first)
    assert len(encoded) == 9
    result_of(on_file(moved), "int8")
    assert len(encoded) == 18
    safetensors.torch.save_file(stack(seed=1).state_dict(), path)
    shutil.copystat(moved, path)  # Other weights, with the same size and date.
    assert torch.equal(result_of(on_file(path)), result_of(stack(seed=1)))
    assert all(len(safetensors.torch.load_file(each)) == 19 for each in folder.glob("*.safetensors"))


def test_one_changed_value_in_memory_is_another_model():
    model = stack()
    first = result_of(model)
    model.blocks[2].mix.weight[-1, -1] = 9
    assert not torch.equal(result_of(model), first)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[:-9000] + bytes([data[-9000] ^ 1]) + data[-8999:],
        lambda data: data[:-20] + bytes([data[-20] ^ 1]) + data[-19:],
        lambda data: data.replace(b"blocks.0.up.codes", b"blocks.7.up.codes"),
        lambda data: data.replace(b'"spillway_version": "2"', b'"spillway_version": "9"'),
    ],
    ids=["empty", "cut short", "one bit", "a checksum", "a name", "another version"],
)
def test_a_damaged_file_is_rebuilt(folder, caplog, damage):
    expected = result_of(stack())
    (path,) = folder.glob("*.safetensors")
    sound = path.read_bytes()
    path.write_bytes(damage(sound))
    with caplog.at_level(logging.WARNING):
        assert torch.equal(result_of(stack()), expected)
    assert path.read_bytes() == sound
    assert "rebuilding" in caplog.text


def test_a_sound_file_that_cannot_be_mapped_is_kept(folder, monkeypatch, encoded):
    def no_addresses(*_):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    expected = result_of(stack())
    with monkeypatch.context() as patched, pytest.raises(CheckpointError, match="could not be mapped"):
        patched.setattr(FileMap, "of", no_addresses)
        result_of(stack())
    assert torch.equal(result_of(stack()), expected)
    assert len(encoded) == 9


def test_files_that_another_program_holds_on_windows(folder, monkeypatch, caplog):
    def refuse(path, target):
        raise PermissionError(errno.EACCES, "in use")

    result_of(stack())
    (first,) = folder.glob("*.safetensors")
    monkeypatch.setattr(Path, "rename", refuse)
    monkeypatch.setenv("SPILLWAY_CACHE_LIMIT", f"{first.stat().st_size * 3 // 2048} KB")
    result_of(stack(seed=1))
    assert "its files are in use" in caplog.text
    first.write_bytes(first.read_bytes()[:-1])
    with pytest.raises(SpillError, match=r"cut short.*It is in use"):
        result_of(stack())


def test_an_entry_dropped_while_its_model_runs_can_be_made_again(folder, monkeypatch):
    model, x = stack(), torch.ones(256).bfloat16()
    with offload(model, "cpu", weights="int4") as handle:
        expected, (first,) = model(x), folder.glob("*.safetensors")
        monkeypatch.setenv("SPILLWAY_CACHE_LIMIT", f"{first.stat().st_size * 3 // 2048} KB")
        result_of(stack(seed=1))
        assert not first.exists()
        result_of(stack())
        handle.free_vram()
        assert first.exists() and torch.equal(model(x), expected)


def test_the_cap_drops_the_least_recently_used_and_only_our_own_files(folder, monkeypatch, encoded):
    result_of(stack(seed=0))
    (first,) = folder.glob("*.safetensors")
    monkeypatch.setenv("SPILLWAY_CACHE_LIMIT", f"{first.stat().st_size * 5 // 2048} KB")
    (folder / "mine.safetensors").write_bytes(bytes(2 << 20))
    (leftover := folder / f"{'0' * 32}-v2.partial").touch()
    for seed in (1, 0, 2):
        time.sleep(0.02)
        result_of(stack(seed=seed))
    assert (len([*folder.glob("*-v2.safetensors")]), first.exists(), leftover.exists()) == (2, True, False)
    assert (folder / "mine.safetensors").exists()
    assert len(encoded) == 27
    monkeypatch.setenv("SPILLWAY_CACHE_LIMIT", "100 KB")
    with pytest.raises(ValueError, match="Set SPILLWAY_CACHE_LIMIT to"):
        result_of(stack(seed=3))
    monkeypatch.delenv("SPILLWAY_CACHE_LIMIT")
    monkeypatch.setitem(from_settings, "SPILLWAY_CACHE_LIMIT", "100 KB")
    with pytest.raises(ValueError, match="Set Cache limit in Spillway's settings to"):
        result_of(stack(seed=3))
    assert first.exists()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows keeps a file that is mapped")
def test_a_loaded_model_outlives_its_file(folder):
    model, x = stack(), torch.ones(256).bfloat16()
    with offload(model, "cpu", weights="int4") as handle:
        expected = model(x)
        shutil.rmtree(folder)
        result_of(stack())
        handle.free_vram()
        assert torch.equal(model(x), expected)


def test_a_full_disk_and_an_unusable_folder(folder, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patched, pytest.raises(SpillError, match=r"No space left.*SPILLWAY_CACHE_DIR"):
        patched.setattr(os, "fsync", full)
        result_of(stack())
    assert not [*folder.glob("*.partial"), *folder.glob("*.safetensors")]
    (folder / "file").touch()
    monkeypatch.setenv("SPILLWAY_CACHE_DIR", str(folder / "file"))
    with pytest.raises(SpillError, match="Could not write"):
        result_of(stack())


def test_waiting_for_another_writer_can_be_cancelled(folder):
    deadline = time.monotonic() + 0.5

    def cancel_soon():
        if time.monotonic() > deadline:
            raise CancelledError

    folder.mkdir(parents=True)
    with filelock.FileLock(folder / "writer.lock"), pytest.raises(CancelledError):
        result_of(stack(), scope=Scope(cancel_soon))


@pytest.mark.thorough
def test_two_processes_quantize_one_model_once(tmp_path, folder):
    copy_pack(tmp_path / "spillway")
    program = """
import logging, sys, torch
from spillway.offload_core import offload
logging.basicConfig(level=logging.INFO, stream=sys.stdout)
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(24)))
print(flush=True), input()
offload(model, "cpu", weights="int4")
print(model(torch.ones(512)).sum().item())
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, **pipes) for _ in range(2)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    first, second = (process.communicate()[0] for process in processes)
    assert float(first.split()[-1]) == float(second.split()[-1])
    assert (first + second).count("quantizing") == len([*folder.glob("*.safetensors")]) == 1
