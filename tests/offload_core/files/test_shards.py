"""Sharded folders, and the layouts that are refused."""

import json

import pytest
import torch
from comfy_support import load_ours, load_stock, report, sample
from hypothesis import given
from hypothesis import strategies as st

from spillway.offload_core import CheckpointError
from spillway.offload_core.files.checkpoint import open_checkpoint
from spillway.offload_core.files.shards import open_shards
from testbed import checkpoints

FIRST, SECOND = (f"diffusion_pytorch_model-0000{number}-of-00002.safetensors" for number in (1, 2))


@pytest.fixture
def index(models, tmp_path):
    return checkpoints.write_shards(tmp_path, "diffusion_pytorch_model", open_checkpoint(models.flux()).tensors, 2)


def test_the_index_or_any_shard_opens_the_whole_model_in_place(models, index):
    expected = sample(load_stock(models.flux()))
    for chosen in (index, index.with_name(SECOND)):
        ours = load_ours(chosen)
        assert torch.equal(sample(ours), expected)
        assert report(ours).private_ram_bytes == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_as_windows_editors_save_it(models, index, encoding):
    index.write_bytes(json.dumps(json.loads(index.read_bytes()), indent=2).replace("\n", "\r\n").encode(encoding))
    assert open_shards(index).tensors.keys() == open_checkpoint(models.flux()).tensors.keys()


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ("<!doctype html>", "is not JSON"),
        ('{"metadata": {}}', "no weight_map"),
        ({"a": "../elsewhere.safetensors"}, "must be a file in the index's own folder"),
        ({"a": "C:elsewhere.safetensors"}, "must be a file in the index's own folder"),
        ({"a": FIRST, "b": "third.safetensors"}, r"folder lacks third\.safetensors"),
        ({"stranger": FIRST}, "puts 'stranger' in .*, which lacks it"),
    ],
)
def test_a_bad_index_names_its_cause(index, contents, cause):
    index.write_text(contents if isinstance(contents, str) else json.dumps({"weight_map": contents}))
    with pytest.raises(CheckpointError, match=rf"index\.json .*{cause}"):
        load_ours(index)


def test_a_short_shard_and_a_shard_with_no_index(index):
    shard = index.with_name(SECOND)
    shard.write_bytes(shard.read_bytes()[:-1024])
    with pytest.raises(CheckpointError, match=f"{SECOND} is cut short"):
        load_ours(index)
    index.unlink()
    with pytest.raises(CheckpointError, match=f"{FIRST} is one of 2 shards"):
        load_ours(index.with_name(FIRST))


def test_any_weight_map_opens_or_is_refused_clearly(tmp_path):
    checkpoints.write(tmp_path / "shard", [("a", torch.ones(2))])
    names = (
        st.sampled_from(["shard", "..", ".", "", "x" * 300])
        | st.text("a/\\:.\0\ud800é", max_size=6)
        | st.none()
        | st.lists(st.none())
    )

    @given(st.dictionaries(st.sampled_from(["a", "b"]), names) | names)
    def check(weight_map):
        (tmp_path / "model.index.json").write_text(json.dumps({"weight_map": weight_map}))
        if weight_map == {"a": "shard"}:
            assert open_shards(tmp_path / "model.index.json").tensors["a"].tolist() == [1, 1]
        else:
            with pytest.raises(CheckpointError):
                open_shards(tmp_path / "model.index.json")

    check()


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("flux-Q4_K.GGUF", b"GGUF\x03\0\0\0" + bytes(64), "is not a diffusion model"),
        ("renamed.safetensors", b"GGUF\x03\0\0\0" + bytes(64), "is a GGUF file"),
        ("page.ckpt", b"<!doctype html>", "is not a torch checkpoint"),
        ("nf4.safetensors", "img_in.weight.absmax", "layout of bitsandbytes"),
        ("svdq.safetensors", "blocks.0.qkv.wscales", "layout of Nunchaku"),
        ("other.safetensors", "layer.weight", "is not a diffusion model"),
    ],
)
def test_other_layouts_are_refused_by_name(tmp_path, name, contents, cause):
    if isinstance(contents, bytes):
        (tmp_path / name).write_bytes(contents)
    else:
        checkpoints.write(tmp_path / name, [(contents, torch.ones(2))])
    with pytest.raises(CheckpointError, match=f"{name} .*{cause}"):
        load_ours(tmp_path / name)
