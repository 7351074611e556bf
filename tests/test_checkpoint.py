import json

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from spillway.offload_core import CheckpointError
from spillway.offload_core.checkpoint import open_checkpoint
from spillway.offload_core.file_map import locate

TENSORS = {
    "matrix": torch.arange(2048.0).view(32, 64).bfloat16(),
    "fp8": torch.linspace(-4, 4, 7).to(torch.float8_e4m3fn),
    "scalar": torch.tensor(3.0),
    "empty": torch.empty(0, 4),
    "重み": torch.tensor([True, False]),
}
SAVED = safetensors.torch.save(TENSORS, {"note": "kept"})


def with_header(header, data=b"\0" * 16):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def test_it_reads_what_safetensors_wrote_without_copying(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(SAVED)
    tensors, metadata = open_checkpoint(tmp_path / "model.safetensors")
    assert safetensors.torch.save(tensors, metadata) == SAVED
    span = locate(tensors["matrix"][1])
    assert SAVED[span.offset : span.offset + 128] == bytes(TENSORS["matrix"][1].view(torch.uint8))
    assert locate(tensors["matrix"].clone()) is None


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (SAVED[:-1024], "cut short.*1,024 more"),
        (SAVED[:20], "cut short"),
        (b"", "cut short"),
        (b"<!DOCTYPE html><html>Sign in</html>", "web page"),
        (b"\xef\xbb\xbf\r\n  <html>Not found</html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "LFS pointer"),
        (b"GGUF\x03\0\0\0" + b"\0" * 64, "GGUF"),
        ((1 << 60).to_bytes(8, "little") + b"{}", "header claims"),
        (b"\0" * 4096, "not a JSON object"),
        (with_header([]), "not a JSON object"),
        (with_header({"w": {"dtype": "F32", "shape": [3], "data_offsets": [0, 16]}}), "entry for 'w'"),
        (with_header({"w": {"dtype": "F32", "shape": [-2, -2], "data_offsets": [0, 16]}}), "entry for 'w'"),
        (with_header({"w": {"dtype": "F32", "shape": [4], "data_offsets": [-8, 8]}}), "entry for 'w'"),
        (with_header({"w": {"dtype": "Q4", "shape": [4], "data_offsets": [0, 16]}}), "'Q4'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_fault_9_a_bad_file_is_refused_by_name_and_cause(tmp_path, content, cause):
    (tmp_path / "bad.safetensors").write_bytes(content)
    with pytest.raises(CheckpointError, match=rf"bad\.safetensors .*{cause}"):
        open_checkpoint(tmp_path / "bad.safetensors")


@given(st.integers(0, 8 + int.from_bytes(SAVED[:8], "little")), st.sampled_from(b'\0\xff"{[-09e,'))
def test_a_damaged_header_never_points_outside_the_file(tmp_path_factory, position, byte):
    path = tmp_path_factory.mktemp("damaged") / "model.safetensors"
    path.write_bytes(SAVED[:position] + bytes([byte]) + SAVED[position + 1 :])
    try:
        tensors = open_checkpoint(path).tensors
    except CheckpointError as refusal:
        assert path.name in str(refusal)
    else:
        assert all(locate(each).offset + each.nbytes <= len(SAVED) for each in tensors.values() if each.numel())
