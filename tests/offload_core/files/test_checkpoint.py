import json
import time
import tracemalloc

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from spillway.offload_core import CheckpointError, offload
from spillway.offload_core.base.scope import UNWATCHED
from spillway.offload_core.files.checkpoint import open_checkpoint, read_checkpoint
from spillway.offload_core.files.file_map import locate

TENSORS = {
    "matrix": torch.arange(2048.0).view(32, 64).bfloat16(),
    "fp8": torch.linspace(-4, 4, 7).to(torch.float8_e4m3fn),
    "scalar": torch.tensor(3.0),
    "empty": torch.empty(0, 4),
    "重み": torch.tensor([True, False]),
}
SAVED = safetensors.torch.save(TENSORS, {"note": "kept"})


def with_header(header, data=b"\0" * 16):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def test_it_reads_what_safetensors_wrote_without_copying(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(SAVED)
    tensors, metadata = open_checkpoint(tmp_path / "model.safetensors")
    assert safetensors.torch.save(tensors, metadata) == SAVED
    span = locate(tensors["matrix"][1])
    assert SAVED[span.offset : span.offset + 128] == bytes(TENSORS["matrix"][1].view(torch.uint8))
    assert locate(tensors["matrix"].clone()) is None


@pytest.mark.parametrize("dtype", [torch.float4_e2m1fn_x2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz])
@pytest.mark.parametrize("opener", [open_checkpoint, lambda path: read_checkpoint(path, UNWATCHED)])
def test_f4_and_fnuz_open_as_safetensors_opens_them_and_stream(tmp_path, opener, dtype):
    path, data = tmp_path / "model.safetensors", torch.arange(512 * 96).view(512, 96).to(torch.uint8)
    safetensors.torch.save_file({"weight": data.view(dtype)}, path)
    ours, theirs = opener(path).tensors["weight"], safetensors.torch.load_file(path)["weight"]
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape) == (dtype, data.shape)
    layer = torch.nn.Module()
    layer.weight = torch.nn.Parameter(ours, requires_grad=False)
    layer.forward = lambda: layer.weight.view(torch.uint8) + 0
    with offload(layer, "cpu"):
        assert torch.equal(layer(), data)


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
        (with_header({"w": {"dtype": "F4", "shape": [2, 3], "data_offsets": [0, 3]}}), "F4 with an odd length"),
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


def entry(shape, offsets=(0, 0), dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


ABSURD_HEADERS = {
    "many dimensions": lambda: {"w": entry([1 << 47] * 400_000)},
    "many dimensions of one": lambda: {"w": entry([1] * 1000, (0, 1))},
    "an empty tensor that overflows": lambda: {"w": entry([0, 1 << 47, 1 << 47])},
    "an empty tensor that would size a huge model": lambda: {"w": entry([0, 1 << 40])},
    "a long number": lambda: {"w": entry([1], (10**4299, 10**4299 + 1))},
    "far more than the file": lambda: {"w": entry([1 << 46], (0, 1 << 46))},
    "the same bytes again and again": lambda: {str(index): entry([16], (0, 16)) for index in range(1000)},
    "a long name": lambda: {"w" * 1_000_000: entry([1])},
    "a long type": lambda: {"w": entry([0], dtype="F" * 1_000_000)},
    "metadata that is a list": lambda: {"__metadata__": [1]},
    "millions of values": lambda: b'{"w": [' + b"[]," * 2_500_000 + b"[]]}",
    "deep nesting": lambda: b'{"w": ' + b"[" * 1_000_000,
}


@pytest.mark.parametrize("kind", ABSURD_HEADERS)
def test_fault_c5_an_absurd_header_is_refused_at_once_and_in_little_memory(tmp_path, kind):
    (tmp_path / "bad.safetensors").write_bytes(with_header(ABSURD_HEADERS[kind]()))
    started = time.process_time()
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match=r"bad\.safetensors") as refusal:
            open_checkpoint(tmp_path / "bad.safetensors")
        assert tracemalloc.get_traced_memory()[1] < 50 << 20
    finally:
        tracemalloc.stop()
    assert time.process_time() - started < 5
    assert len(str(refusal.value)) < 1000
