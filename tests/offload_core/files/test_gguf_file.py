"""Opening GGUF files: whatever the `gguf` package writes, and damaged ones."""

import struct
import tracemalloc

import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from spillway.offload_core import CheckpointError
from spillway.offload_core.base.scope import UNWATCHED
from spillway.offload_core.files.file_map import locate
from spillway.offload_core.files.gguf_file import GgufTensor, open_gguf
from testbed import gguf_files

NAMES = st.text("abc.0_é", min_size=1, max_size=8)
SCALARS = [st.text(min_size=1, max_size=5), st.integers(-(2**31), 2**31 - 1), st.booleans(), st.floats(-9, 9, width=32)]
FIELDS = st.dictionaries(NAMES, st.one_of(*SCALARS, *(st.lists(each, min_size=1, max_size=4) for each in SCALARS)))
TENSOR_COUNT, FIELD_COUNT = 8, 16  # Where they are in the header.


def stored(kind, shape):
    values, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return GgufTensor(kind, shape, torch.arange(torch.Size(shape).numel() // values * nbytes).to(torch.uint8))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("gguf")


@pytest.fixture(scope="module")
def sound(folder):
    tensors = {"first": stored("Q4_K", (2, 256)), "second": stored("Q8_0", (32, 8))}
    return gguf_files.write(folder / "sound.gguf", tensors.items(), "flux", {"words": ["a", "bc"]}).read_bytes()


@settings(max_examples=40)
@given(
    st.dictionaries(
        NAMES,
        st.builds(
            stored,
            st.sampled_from(["F32", "F16", "BF16", "Q8_0", "Q6_K", "IQ2_XS"]),
            st.sampled_from([(256,), (3, 512), (64, 4), (2, 1, 4, 4, 8)]),
        ),
        max_size=4,
    ),
    FIELDS,
    st.sampled_from([None, UNWATCHED]),
)
def test_what_the_package_writes_is_read_back(folder, tensors, fields, copying):
    file = open_gguf(gguf_files.write(folder / "any.gguf", tensors.items(), None, fields), True, copying)
    assert {key: file.field(key) for key in fields} == fields
    assert file.field("absent") is None
    assert list(file.tensors) == list(tensors)
    for ours, written in zip(file.tensors.values(), tensors.values(), strict=True):
        assert ours[:2] == written[:2]
        assert torch.equal(ours.data, written.data)
        assert (locate(ours.data) is None) == (copying is not None)


def opened(folder, contents):
    (path := folder / "bad.gguf").unlink(missing_ok=True)
    path.write_bytes(contents)
    return open_gguf(path, replaceable=True)


def changed(contents, at, layout, *numbers):
    return contents[:at] + struct.pack(layout, *numbers) + contents[at + struct.calcsize(layout) :]


def after(contents, text):
    return contents.index(text) + len(text)


def test_a_file_cut_anywhere_says_so(folder, sound):
    for length in [*range(0, 300, 7), len(sound) - 32]:
        with pytest.raises(CheckpointError, match=r"bad\.gguf is cut short"):
            opened(folder, sound[:length])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: changed(data, 4, "<I", 4), "is GGUF version 4"),
        (lambda data: changed(data, 4, ">I", 3), "is big-endian"),
        (lambda data: changed(data, TENSOR_COUNT, "<Q", 2**62), "tensors, and the limit is"),
        (lambda data: changed(data, FIELD_COUNT, "<Q", 2**62), "fields, and the limit is"),
        (lambda data: changed(data, FIELD_COUNT + 8, "<Q", 2**62), "its header claims more than"),
        (lambda data: changed(data, after(data, b"words") + 8, "<Q", 2**40), "entries in its lists"),
        (lambda data: changed(data, after(data, b"words") + 4, "<I", 9), "lists within lists"),
        (lambda data: changed(data, after(data, b"first") + 4, "<Q", 0), "'first' has an impossible shape"),
        (lambda data: changed(data, after(data, b"first") + 4, "<2Q", 2**32, 2**32), "is cut short"),
        (lambda data: changed(data, after(data, b"first") + 20, "<I", 999), "'first' as type 999, which is unknown"),
        (lambda data: changed(data, after(data, b"shape.second") + 16, "<i", 33), "original shape of 'second'"),
        (lambda _: b"<!doctype html>" + bytes(99), "is a web page"),
        (lambda _: struct.pack("<Q", 2) + b"{}" + bytes(99), "is not a GGUF file"),
    ],
)
def test_a_damaged_file_is_refused_by_name_and_cause_in_little_memory(folder, sound, damage, cause):
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match=rf"bad\.gguf .*{cause}"):
            opened(folder, damage(sound))
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(4, 280), st.sampled_from([0, 1, 2, 8, 9, 32, 127, 128, 255])), max_size=3))
def test_any_damage_to_the_header_opens_or_is_refused(folder, sound, changes):
    contents = bytearray(sound)
    for at, byte in changes:
        contents[at] = byte
    try:
        file = opened(folder, contents)
    except CheckpointError as error:
        assert "bad.gguf" in str(error)
        return
    file.field("words")
    for kind, shape, data in file.tensors.values():
        assert len(data) == len(stored(kind, shape).data)


def test_one_piece_of_a_split_file_is_refused(folder):
    path = gguf_files.write(folder / "a-00001-of-00002.gguf", [], "llama", {"split.count": 2})
    with pytest.raises(CheckpointError, match="is one of several pieces"):
        open_gguf(path)
