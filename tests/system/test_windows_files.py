"""Files as Windows treats them: held by others, refused, and at long or foreign paths. Most of it runs anywhere."""

import errno
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch
from core_support import make_stack, needs_nvrtc
from ram_support import settle
from windows_support import scanner_holds_new_files

from spillway.batch.folder import output_folder
from spillway.batch.work import Output, Row
from spillway.kernels.marlin import launcher, packing
from spillway.kernels.runtime import nvrtc
from spillway.offload_core import SpillError, offload, to_mmap
from spillway.offload_core.encodings import cache_listing
from spillway.offload_core.files.checkpoint import open_checkpoint
from spillway.offload_core.files.shards import open_shards, whole_of
from spillway.system import files
from spillway.system.files import open_shared, patiently, reachable
from testbed import wine
from testbed.paths import CHECKOUT

CPU = torch.device("cpu")
only_windows = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows or Wine")


def small_stack():
    model, twin, x = make_stack(CPU, depth=2)
    return model.bfloat16(), twin.bfloat16(), x.bfloat16()


def record_a_row(folder):
    row = Row(1, {})
    row.key, row.outputs = "0123456789", [Output("x" * 200, ".png", b"picture")]
    with output_folder(folder) as out:
        out.record(row)
    (written,) = reachable(folder, adding=150).glob("*.png")
    return written.read_bytes()


def test_the_cache_and_a_batch_outlast_a_virus_scanner(monkeypatch, tmp_path):
    (model, twin, x), refused = small_stack(), scanner_holds_new_files(monkeypatch)
    with offload(model, CPU, weights="lossless"):
        assert torch.equal(model(x), twin(x))
    assert record_a_row(tmp_path / "out") == b"picture"
    assert [Path(each).suffix for each in refused] == [".partial", ".partial", ".part", ".part"]


@needs_nvrtc
def test_the_kernel_cache_outlasts_it_and_leaves_nothing_if_it_cannot(monkeypatch, tmp_path):
    job = "decode.cu", launcher.decode_constants(packing.Format(4, 64), torch.bfloat16), 86
    scanner_holds_new_files(monkeypatch)
    cubin = nvrtc.cubin_for(*job, tmp_path / "patient")
    monkeypatch.setattr(files, "PATIENCE_SECONDS", -1)
    assert nvrtc.cubin_for(*job, tmp_path / "impatient") == cubin
    assert [path.parent.name for path in tmp_path.glob("*/*")] == ["patient"]


def test_other_errors_are_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", pytest.fail)
    with pytest.raises(FileNotFoundError):
        patiently(os.replace, tmp_path / "absent", tmp_path / "new")


@only_windows
def test_a_rename_waits_for_a_real_handle(tmp_path):
    held = (tmp_path / "old").open("wb")
    with pytest.raises(PermissionError):
        (tmp_path / "old").replace(tmp_path / "new")
    threading.Timer(0.3, held.close).start()
    patiently(os.replace, tmp_path / "old", tmp_path / "new")
    assert [path.name for path in tmp_path.iterdir()] == ["new"]


@pytest.mark.parametrize("writer", ["spill", "cache", "clearing", "batch"])
def test_a_folder_that_denies_writing_is_named_after_a_try_or_two(monkeypatch, tmp_path, spill_folder, writer):
    """Permissions would not stop a test that runs as root."""
    model, tries, open_now = small_stack()[0], [], os.open

    def deny(path, flags, *others, **options):
        if flags & (os.O_WRONLY | os.O_RDWR) and "cache" in Path(path).parts:
            tries.append(path)
            assert len(tries) < 3
            raise PermissionError(errno.EACCES, "Access is denied", str(path))
        return open_now(path, flags, *others, **options)

    (spill_folder.parent / "weights").mkdir(parents=True)
    monkeypatch.setattr(os, "open", deny)
    write, error, name = {
        "spill": (lambda: to_mmap(torch.ones(8)), SpillError, "spill"),
        "cache": (lambda: offload(model, CPU, weights="lossless"), SpillError, "weights"),
        "clearing": (cache_listing.clear, PermissionError, "weights"),
        "batch": (lambda: record_a_row(spill_folder.parent / "out"), PermissionError, "out"),
    }[writer]
    with pytest.raises(error, match=rf"cache[\\/]+{name}\b") as refusal:
        write()
    assert "denied" in str(refusal.value)


@pytest.mark.parametrize("depth", [1, 12])
def test_paths_with_spaces_other_scripts_and_any_length(tmp_path, monkeypatch, depth):
    folder = tmp_path.joinpath(*["Мои модели 模型 نماذج 🌊"] * depth)
    (model, twin, x), name = small_stack(), "a model-00001-of-00002.safetensors"
    usable = reachable(folder, adding=100)
    usable.mkdir(parents=True)
    (usable / name).write_bytes(safetensors.torch.save(model.state_dict()))
    (usable / "a model.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(model.state_dict(), name)}))
    monkeypatch.setenv("SPILLWAY_CACHE_DIR", str(folder / "cache"))
    assert (len(str(folder)) > 260) == (depth > 1)
    model.load_state_dict(open_shards(whole_of(folder / name)).tensors, assign=True)
    model.gain = to_mmap(model.gain.clone())
    with offload(model, CPU, vram="400 KB", weights="lossless") as handle:
        settle(handle, model, twin, x, steps=2)
        assert [entry.in_use for entry in cache_listing.entries()] == [True]
    assert record_a_row(folder / "out") == b"picture"


@only_windows
def test_only_a_long_path_gets_the_form_that_has_no_limit():
    """Wine has no such limit, so only the form can be checked there."""
    long = "n" * 250
    assert reachable(Path("C:/short")) == Path("C:/short")
    assert str(reachable(Path("C:/short"), adding=250)) == "\\\\?\\C:\\short"
    assert str(reachable(Path(f"C:/up/../{long}"))) == f"\\\\?\\C:\\{long}"
    assert str(reachable(Path(f"//server/share/{long}"))) == f"\\\\?\\UNC\\server\\share\\{long}"
    assert reachable(reachable(Path(long))) == reachable(Path.cwd() / long)
    assert str(reachable(Path("C:/" + "🌊" * 130))).startswith("\\\\?\\")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        open_shared(tmp_path / "absent")


def test_a_damaged_entry_is_rebuilt_while_someone_has_it_mapped(spill_folder):
    model, twin, x = small_stack()
    offload(model, CPU, weights="lossless").release()
    (entry,) = (spill_folder.parent / "weights").glob("*.safetensors")
    with entry.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\xff")
    kept = open_checkpoint(entry, replaceable=True)
    with offload(model, CPU, weights="lossless"):
        assert torch.equal(model(x), twin(x))
    assert (kept.tensors["checksums"][-1], entry.read_bytes()[-1]) == (0xFF, 0)
    del kept
    cache_listing.clear()
    assert not list(entry.parent.glob("*.partial"))


# Windows' torch loads every library in its folder as it is imported. The package on PyPI has no NVRTC among them.
WITH_TORCHS_NVRTC = """
import ctypes, pathlib, sys, torch
from testbed.in_process import import_checkout
import_checkout()
folder, major, cache = sys.argv[1:]
libraries = [ctypes.CDLL(str(path)) for path in pathlib.Path(folder).rglob("*.dll") if ".alt" not in path.name]
torch.version.cuda = f"{major}.0"
from spillway.kernels.eight_bit import launcher as eight_bit
from spillway.kernels.gguf import launcher as gguf
from spillway.kernels.lossless import launcher as lossless
from spillway.kernels.low_rank import float32, launcher as low_rank
from spillway.kernels.marlin import launcher as marlin, work_split
from spillway.kernels.runtime import nvrtc
from cuda.bindings import driver
int4, bf16 = marlin.Format(4, 64), torch.bfloat16
jobs = {
    "decode.cu": marlin.decode_constants(int4, bf16),
    "fused.cu": marlin.fused_constants(int4, bf16, work_split.BLOCKS[0], False),
    "lossless.cu": lossless.constants(lossless.SCHEMES[bf16][0]),
    "gguf.cu": gguf.constants(gguf.FORMATS["Q4_K"], bf16),
    "operands.cu": eight_bit.constants(bf16, eight_bit.FP8, 3072),
    "sums.cu": eight_bit.sums_constants(bf16),
    "product.cu": eight_bit.product_constants(bf16),
    "few_rows.cu": eight_bit.few_rows_constants(bf16, eight_bit.INT8, 3072),
    "low_rank.cu": low_rank.constants(torch.float8_e4m3fn, bf16, 16),
    "float32.cu": float32.constants(bf16),
}
cubins = [nvrtc.cubin_for(*job, 89, pathlib.Path(cache)) for job in jobs.items()]
print(nvrtc.version().partition(".")[0], {cubin[1:4].decode() for cubin in cubins})
"""


@only_windows
@pytest.mark.parametrize("major", ["12", "13"])
def test_the_kernels_compile_with_the_nvrtc_of_either_portable_build(tmp_path, major):
    if not (folder := wine.FOLDER / f"nvrtc-{major}").exists():
        pytest.skip("only test-windows fetches both")
    command = [sys.executable, "-c", WITH_TORCHS_NVRTC, folder, major, tmp_path]
    done = subprocess.run(command, cwd=CHECKOUT / "scripts", capture_output=True, text=True)
    assert done.stdout.strip() == f"{major} {{'ELF'}}", done.stderr[-3000:]
