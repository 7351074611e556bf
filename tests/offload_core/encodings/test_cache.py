"""The cache of encoded models: telling files apart, finding and mending damage, and making room."""

import errno
import gc
import os
import shutil
import weakref
from pathlib import Path

import pytest
import safetensors.torch
import torch
from core_support import Stack
from hypothesis import given, settings
from hypothesis import strategies as st
from ram_support import settle, watch_reads

from spillway.offload_core import CheckpointError, SpillError, offload, to_mmap
from spillway.offload_core.base.scope import UNWATCHED
from spillway.offload_core.encodings import cache_file
from spillway.offload_core.encodings.base import decoded_product
from spillway.offload_core.encodings.lossless import LosslessPacking
from spillway.offload_core.encodings.marlin import MarlinEncoding
from spillway.offload_core.files import checksums, file_versions
from spillway.offload_core.files.checkpoint import open_checkpoint
from spillway.offload_core.files.file_map import locate
from spillway.offload_core.files.file_reads import SECTOR
from spillway.offload_core.model.quantizing import encoded_layers
from spillway.offload_core.ram import staging_slot

CPU = torch.device("cpu")


def stack(device=CPU, seed=0):
    torch.manual_seed(seed)
    return Stack(2048 if device.type == "cuda" else 128, 3).bfloat16().eval().requires_grad_(False)


def on_file(path, device=CPU):
    model = stack(device)
    if not path.exists():
        safetensors.torch.save_file(model.state_dict(), path)
    model.load_state_dict(open_checkpoint(path).tensors, assign=True)
    model.gain = model.gain.clone()
    return model


def input_of(model, device=CPU):
    return torch.linspace(-1, 1, 2 * model.width).view(2, -1).bfloat16().to(device)


def result_of(model, weights="lossless", device=CPU):
    with offload(model, device, weights=weights):
        return model(input_of(model, device))


def write_keeping_dates(path, offset, data):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def flip_a_bit_of_every_tensor(path):
    """Returns what the file held."""
    sound, tensors = path.read_bytes(), open_checkpoint(path).tensors
    offsets = [locate(each).offset + each.nbytes // 3 for name, each in tensors.items() if "." in name]
    del tensors
    for offset in offsets:
        write_keeping_dates(path, offset, bytes([sound[offset] ^ 0x40]))
    return sound


def entries(folder):
    return sorted(folder.glob("*.safetensors"))


@pytest.fixture
def folder(spill_folder):
    return spill_folder.parent / "weights"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("how", ["beside it", "in place", "in place, where no time of change is kept"])
def test_fault_c1_two_files_of_one_size_and_date_that_differ_in_one_late_value(path, monkeypatch, how):
    if "no time of change" in how:
        monkeypatch.setattr(file_versions, "changed_ns", lambda *_: 0)
    first, tuned = result_of(on_file(path)), stack()
    tuned.blocks[2].mix.weight[-1, -1] = 9
    other = path if how != "beside it" else shutil.copy2(path, path.with_name("tuned.safetensors"))
    write_keeping_dates(other, 0, safetensors.torch.save(tuned.state_dict()))
    assert torch.equal(result_of(on_file(other)), tuned(input_of(tuned)))
    assert not torch.equal(first, tuned(input_of(tuned)))


def test_fault_c1_a_later_load_reads_neither_file_and_a_copy_shares_the_entry(path, folder, monkeypatch):
    result_of(on_file(path))
    reads = watch_reads(monkeypatch)
    with offload(on_file(path), CPU, weights="lossless"):
        assert 0 < sum(nbytes for _, nbytes, _ in reads) < path.stat().st_size // 20
    result_of(on_file(shutil.copy(path, path.with_name("copy.safetensors"))))
    assert len(entries(folder)) == 1


def test_files_of_version_1_are_deleted_and_those_of_a_later_one_kept(folder):
    folder.mkdir(parents=True)
    for name in ("v1.safetensors", "v1.checked", "v1.label", "v3.safetensors"):
        (folder / f"{'0' * 32}-{name}").write_bytes(b"bytes")
    result_of(stack())
    assert sorted(each.name[33:] for each in folder.glob("*-v*")) == ["v2.label", "v2.safetensors", "v3.safetensors"]


@pytest.mark.parametrize(
    ("weights", "route"),
    [("lossless", route) for route in ("direct", "pinned", "staged", "no ring", "no slots", "private")]
    + [("int4", "direct")],
)
def test_fault_c2_changed_bytes_are_mended_in_the_very_run(path, folder, device, monkeypatch, caplog, weights, route):
    def no_memory(nbytes):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    expected = result_of(on_file(path, device), weights, device)
    sound = flip_a_bit_of_every_tensor(*entries(folder))
    monkeypatch.setenv("SPILLWAY_HOST_ROUTE", route if route in ("direct", "pinned") else "staged")
    if route == "no slots":
        monkeypatch.setattr(staging_slot, "anonymous_pages", no_memory)
    model = on_file(path, device)
    with offload(model, device, weights=weights, ram="100 KB" if route == "no ring" else "auto") as handle:
        handle.rebudget(vram=handle.report().minimum_bytes)
        if route == "private":
            assert torch.equal(model.blocks[1].up.weight.cpu(), stack(device).blocks[1].up.weight)
        elif route in ("direct", "pinned"):  # The lockers get there first.
            host = handle._engine.host
            assert all(host._locks.lock(weight.form.sources[0]) for weight in handle._engine.parameters.large)
            assert entries(folder)[0].read_bytes() == sound
        settle(handle, model, lambda _: expected, input_of(model, device), steps=2)
    assert entries(folder)[0].read_bytes() == sound
    assert "has been mended" in caplog.text


def test_fault_c2_a_weight_that_is_decoded_where_it_lies(path, folder):
    def decoded():
        layers = encoded_layers(on_file(path), MarlinEncoding(4, 64), decoded_product, CPU, "stack", UNWATCHED)
        return torch.cat([weight.decoded().flatten() for weight in layers.values()])

    expected = decoded()
    flip_a_bit_of_every_tensor(*entries(folder))
    assert torch.equal(decoded(), expected)


@pytest.mark.parametrize("is_deletable", [True, False])
def test_fault_c2_what_cannot_be_mended_fails_one_job_and_is_made_anew(path, folder, monkeypatch, is_deletable):
    def keep(path, missing_ok=False):
        raise PermissionError(errno.EACCES, "in use")

    expected, encode = result_of(on_file(path)), LosslessPacking.encode
    (entry,) = entries(folder)
    sound, model = flip_a_bit_of_every_tensor(entry), on_file(path)
    with monkeypatch.context() as patched, offload(model, CPU, weights="lossless"):
        patched.setattr(LosslessPacking, "encode", lambda self, values, *job: encode(self, -values, *job))
        if not is_deletable:
            patched.setattr(Path, "unlink", keep)
        for _ in range(2):
            with pytest.raises(CheckpointError, match=rf"{entry.name} is damaged.*other bytes.*queue the job again"):
                model(input_of(model))
    with offload(on_file(path), CPU, weights="lossless"):
        assert entry.read_bytes() == sound
    assert torch.equal(result_of(on_file(path)), expected)


def test_fault_c2_each_sector_is_checked_by_its_first_reader_and_never_again(path, folder, monkeypatch):
    result_of(on_file(path))
    monkeypatch.setenv("SPILLWAY_HOST_ROUTE", "staged")
    model, checked, sums = on_file(path), [], checksums.sector_sums
    monkeypatch.setattr(checksums, "sector_sums", lambda data: checked.append(len(data)) or sums(data))
    with offload(model, CPU, weights="lossless") as handle:
        handle.rebudget(vram=handle.report().minimum_bytes)
        assert sum(checked) == 0
        settle(handle, model, stack(), input_of(model), steps=3)
        assert 0.9 < sum(checked) / entries(folder)[0].stat().st_size < 1.25


@settings(max_examples=40)
@given(
    sizes=st.lists(st.integers(1, 3 * SECTOR), min_size=1, max_size=4),
    fractions=st.tuples(*[st.floats(0, 1, exclude_max=True)] * 3),
)
def test_fault_c2_no_changed_byte_reaches_any_read(tmp_path_factory, sizes, fractions):
    def refuse(file_map, damaged):
        raise CheckpointError("damaged")

    path, generator = tmp_path_factory.mktemp("entry") / "entry", torch.Generator().manual_seed(0)
    tensors = {f"{index}.part": torch.randint(256, (n,), generator=generator).byte() for index, n in enumerate(sizes)}
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(os, "fsync", lambda _: None)
        cache_file.write(path, list(tensors), tensors.items())
    whole, start = bytes(torch.cat([*tensors.values()]).numpy()), cache_file.read(path, lambda _: refuse).data.offset
    first, changed, last = sorted(int(fraction * len(whole)) for fraction in fractions)
    target = memoryview(bytearray(last + 1 - first))
    cache_file.read(path, lambda _: refuse).file_map.read_into(start + first, target, len(target))
    assert target == whole[first : last + 1]
    write_keeping_dates(path, start + changed, bytes([whole[changed] ^ 0x80]))
    with pytest.raises(CheckpointError):
        cache_file.read(path, lambda _: refuse).file_map.read_into(start + first, target, len(target))


def test_sources_in_ram_are_not_kept_for_mending():
    model = stack()
    source = weakref.ref(model.blocks[0].up.weight.untyped_storage())
    weights = [*encoded_layers(model, MarlinEncoding(4, 64), decoded_product, CPU, "stack", UNWATCHED).values()]
    del model
    gc.collect()
    assert weights and source() is None


@pytest.fixture
def small_disk(folder, monkeypatch):
    """Three entries, the oldest first, on a disk that has room for half of another."""
    made = []
    for seed in range(3):
        result_of(stack(seed=seed))
        made += set(entries(folder)).difference(made)
        os.utime(made[-1].with_suffix(".label"), (seed + 1, seed + 1))
    usage, total = shutil.disk_usage(folder), made[0].stat().st_size * 7 // 2
    monkeypatch.setattr(
        shutil,
        "disk_usage",
        lambda _: usage._replace(free=total - sum(each.stat().st_size for each in folder.iterdir())),
    )
    return made


@pytest.mark.parametrize("need", ["an entry", "an entry larger than expected", "a spill file"])
def test_fault_c4_the_oldest_entry_not_in_use_makes_room_on_a_short_disk(small_disk, monkeypatch, need):
    in_use = open_checkpoint(small_disk[0])
    if need == "an entry larger than expected":
        monkeypatch.setattr(LosslessPacking, "expected_bytes", lambda *_: 1)
    if need == "a spill file":
        to_mmap(torch.ones(small_disk[0].stat().st_size, dtype=torch.uint8))
    else:
        result_of(stack(seed=3))
    assert [each.exists() for each in small_disk] == [bool(in_use), False, True]


def test_fault_c4_nothing_is_deleted_if_that_would_not_be_enough(small_disk):
    with pytest.raises(SpillError, match="its disk has only"):
        to_mmap(torch.ones(small_disk[0].stat().st_size * 4, dtype=torch.uint8))
    assert all(each.exists() for each in small_disk)
