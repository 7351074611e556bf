"""What `read_model_file` refuses, and how it follows ComfyUI's flags about maps."""

import json
import os
import shutil
import sys
import zipfile

import comfy.utils
import psutil
import pytest
import safetensors.torch
import torch
from comfy_support import at_residency, load_ours, load_stock, sample

from spillway.nodes.comfyui.loading.files import read_model_file
from spillway.offload_core import CheckpointError
from spillway.offload_core.files import unmapped
from spillway.offload_core.files.file_map import locate
from testbed import checkpoints

SHARED = torch.arange(40_000.0).view(200, 200)
TENSORS = {
    "matrix": SHARED,
    "view": SHARED[3:, 5:].T,
    "half": torch.ones(3).half(),
    "scalar": torch.tensor(2),
    "empty": torch.empty(0, 4),
}


@pytest.mark.parametrize("stored_as", ["float8_e4m3fn", "int8_tensorwise", "nvfp4"])
def test_fault_c6_scales_without_marks_are_refused_by_the_files_name(models, tmp_path, stored_as):
    tensors = read_model_file(str(models.flux(stored_as))).tensors
    unmarked = [(name, tensor) for name, tensor in tensors.items() if not name.endswith("comfy_quant")]
    one_unmarked = [each for each in tensors.items() if each[0] != "single_blocks.1.linear2.comfy_quant"]
    for contents in (unmarked, one_unmarked):
        with pytest.raises(CheckpointError, match=r"bare\.safetensors is quantized, but does not say how"):
            load_ours(checkpoints.write(tmp_path / "bare.safetensors", contents))


@pytest.mark.parametrize(
    ("dtype", "scale", "others", "metadata", "is_refused"),
    [
        (torch.float8_e4m3fn, ("scale_weight", 2.0), [], None, True),
        (torch.float8_e4m3fn, ("weight_scale_inv", 2.0), [], None, True),
        (torch.float8_e4m3fn, ("scale_weight", 2.0), ["model.scaled_fp8"], None, False),
        (torch.float8_e4m3fn, ("scale_weight", 2.0), ["other.scaled_fp8"], None, True),
        (torch.float8_e4m3fn, ("weight_scale", 1.0), [], None, False),
        (torch.bfloat16, ("weight_scale", 2.0), [], None, False),
        (torch.uint8, ("weight_scale", 2.0), [], {"layers": {"up": {}}}, False),
        (torch.uint8, ("weight_scale", 2.0), [], {"layers": {"down": {}}}, True),
        (torch.uint8, ("weight_scale", 2.0), [], [], True),
    ],
)
def test_fault_c6_other_marks_and_idle_scales_pass(tmp_path, dtype, scale, others, metadata, is_refused):
    tensors = {"model.up.weight": torch.ones(4, 4).to(dtype), f"model.up.{scale[0]}": torch.tensor(scale[1])}
    tensors |= {name: torch.empty(0) for name in others}
    path = str(tmp_path / "model.safetensors")
    safetensors.torch.save_file(
        tensors, path, None if metadata is None else {"_quantization_metadata": json.dumps(metadata)}
    )
    if is_refused:
        with pytest.raises(CheckpointError, match=r"model\.safetensors is"):
            read_model_file(path)
    else:
        assert read_model_file(path).tensors.keys() == tensors.keys()


def saved(folder, form):
    dense = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in TENSORS.items()}
    if form == "shards":
        return checkpoints.write_shards(folder, "model", dense, 2)
    if form == "safetensors":
        return checkpoints.write(folder / "model.safetensors", dense.items())
    torch.save({"state_dict": TENSORS, "epoch": 3}, folder / "model.ckpt")
    return folder / "model.ckpt"


def read_back(path):
    """Returns the path of the file that the tensors lie in, or `RAM`, or `spill`."""
    tensors = read_model_file(str(path)).tensors
    torch.testing.assert_close(tensors, TENSORS, rtol=0, atol=0)
    span = locate(tensors["view"])
    if sys.platform == "linux":
        mapped = [each.path for each in psutil.Process().memory_maps() if each.path.startswith(f"{path.parent}/model")]
        assert bool(mapped) == bool(span and span.file_map.path)
    return "RAM" if span is None else span.file_map.path or "spill"


@pytest.mark.parametrize("place", ["RAM", "spill"])
@pytest.mark.parametrize("form", ["safetensors", "shards", "ckpt"])
def test_fault_c7_disable_mmap_never_maps_the_file(tmp_path, monkeypatch, container, form, place):
    path, load = saved(tmp_path, form), torch.load
    monkeypatch.setattr(comfy.utils, "DISABLE_MMAP", True)
    monkeypatch.setattr(comfy.utils, "MMAP_TORCH_FILES", True)
    monkeypatch.setattr(torch, "load", lambda *args, **options: load(*args, mmap=False, **options))
    if place == "spill":
        container.leave_for_weights(1000)
    assert read_back(path) == place


def test_fault_c7_mmap_torch_files_streams_from_the_checkpoint_itself(tmp_path, monkeypatch):
    path = saved(tmp_path, "ckpt")
    assert read_back(path) == "RAM"
    monkeypatch.setattr(comfy.utils, "MMAP_TORCH_FILES", True)
    assert read_back(path) == path
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(again := tmp_path / "again.ckpt", "w") as new:
        for member in old.namelist():
            new.writestr(member, old.read(member))
    assert read_back(again) == "RAM"
    torch.save({"bias": SHARED, "nested": {"matrix": SHARED}}, again)
    assert torch.equal(read_model_file(str(again)).tensors["nested"]["matrix"], SHARED)


@pytest.mark.parametrize("flag", ["DISABLE_MMAP", "MMAP_TORCH_FILES"])
def test_fault_c7_the_picture_is_stocks(models, tmp_path, monkeypatch, flag):
    path = models.flux()
    expected = sample(load_stock(path))
    if flag == "MMAP_TORCH_FILES":
        torch.save(safetensors.torch.load_file(path), path := tmp_path / "flux.ckpt")
    monkeypatch.setattr(comfy.utils, flag, True)
    assert torch.equal(sample(at_residency(load_ours(path), 0.5)), expected)


@pytest.mark.parametrize("change", ["cut short", "overwritten"])
@pytest.mark.parametrize("form", ["safetensors", "shards", "ckpt"])
def test_fault_c3_a_file_that_changes_while_it_is_spilled(tmp_path, monkeypatch, container, form, change):
    path, read_at, reads = saved(tmp_path, form), unmapped.read_at, []
    first = min(tmp_path.glob("model*"))

    def read_and_change(*read, cached):
        reads.append(read_at(*read, cached))
        if len(reads) == 3:  # By now the first shard has been read.
            shutil.copy(first, tmp_path / "copy")
            os.truncate(first, 100)
            if change == "overwritten":
                shutil.copy(tmp_path / "copy", first)
        return reads[-1]

    monkeypatch.setattr(comfy.utils, "DISABLE_MMAP", True)
    monkeypatch.setattr(unmapped, "read_at", read_and_change)
    container.leave_for_weights(1000)
    with pytest.raises(CheckpointError, match=f"{first.name} has been changed"):
        read_model_file(str(path))
