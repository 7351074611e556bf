import errno
import io
import os
import shutil
import subprocess
import sys
import weakref

import psutil
import pytest
import torch
from comfy.quant_ops import QuantizedTensor
from core_support import CancelledError, make_stack, needs_gpu, size_of
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from spillway.offload_core import Scope, SpillError, model_to_mmap, offload, to_mmap
from spillway.offload_core.base.layout import plain_parts
from spillway.offload_core.base.sizes import MIB
from spillway.offload_core.files import spill_file
from spillway.offload_core.files.checkpoint import DTYPES
from spillway.offload_core.files.file_map import locate
from testbed.paths import copy_pack

VIEWS = {
    "contiguous": lambda base: base,
    "transposed": lambda base: base.transpose(0, 2),
    "sliced": lambda base: base[1:, ::2, 3:5],
    "expanded": lambda base: base[2, :1].expand(9, -1),
    "scalar": lambda base: base[3, 4, 5],
    "empty": lambda base: base[:, :0],
    "channels last": lambda base: base[None].permute(0, 3, 1, 2),
}


def assert_same(copy, original):
    assert (copy.device.type, copy.dtype, copy.shape) == ("cpu", original.dtype, original.shape)
    assert copy.stride() == original.stride()
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[original.element_size()]
    assert torch.equal(copy.view(bits), original.view(bits).cpu())


@pytest.mark.parametrize("view", VIEWS)
def test_any_type_and_strides(device, view, monkeypatch):
    monkeypatch.setattr(spill_file, "_CHUNK", 100)
    for dtype in DTYPES.values():
        noise = torch.randint(2 if dtype == torch.bool else 256, (4, 5, 6 * dtype.itemsize), dtype=torch.uint8)
        original = VIEWS[view](noise.to(device).view(dtype))
        moved = to_mmap(original)
        assert_same(moved, original)
        assert (locate(moved) is not None) == (view != "empty")


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
def test_lazy_conjugates_and_torchs_own_quantized_tensors():
    values = torch.randn(3, 4, dtype=torch.complex128)
    for original in (
        values.conj(),
        values.conj().imag,
        torch.quantize_per_tensor(values.real.float(), 0.1, 3, torch.qint8),
    ):
        moved = to_mmap(original)
        assert torch.equal(moved, original)
        assert locate(moved) is not None
        assert locate(original) is None


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.integers(0, 900), st.integers(0, 300), st.integers(1, 3)), min_size=1, max_size=6))
def test_views_of_one_tensor_share_exactly_what_they_shared(slices):
    modules = []
    for _ in range(2):
        module, base = torch.nn.Module(), torch.arange(1000)
        for index, (start, length, step) in enumerate(slices):
            module.register_buffer(f"view{index}", base[start : start + length : step])
        modules.append(module)
    model_to_mmap(modules[0])
    for module in modules:
        for view in module.buffers():
            view.mul_(3)
    assert all(map(torch.equal, modules[0].buffers(), modules[1].buffers()))


def test_a_slice_takes_only_its_own_bytes_and_can_be_saved():
    moved, saved = to_mmap(torch.arange(MIB)[500_000:500_100]), io.BytesIO()
    assert len(locate(moved).file_map) < 2048
    torch.save(moved, saved)
    assert torch.load(io.BytesIO(saved.getvalue())).tolist() == list(range(500_000, 500_100))


@pytest.mark.parametrize("made_in_inference_mode", [False, True])
@pytest.mark.parametrize("moved_in_inference_mode", [False, True])
def test_a_module_moves_in_place_and_back(device, made_in_inference_mode, moved_in_inference_mode):
    with torch.inference_mode(made_in_inference_mode):
        model, twin, x = make_stack(device, depth=2)
        for each in (model.to(device), twin):
            each.blocks[1].mix.weight = each.blocks[0].mix.weight
            each.register_buffer("nothing", None)
            each.register_buffer("unsaved", torch.ones(3, device=device), persistent=False)
    parameters = list(model.parameters())
    with torch.inference_mode(moved_in_inference_mode):
        assert model_to_mmap(model) is model
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert len({locate(tensor).file_map for tensor in (*model.parameters(), *model.buffers())}) == 1
    assert model.state_dict().keys() == twin.state_dict().keys()
    with torch.inference_mode(made_in_inference_mode):
        assert torch.equal(model.to(device)(x), twin(x))


def test_a_module_in_training_keeps_its_gradients_and_can_go_on(device):
    layer = torch.nn.Linear(4, 4, device=device)
    layer(torch.ones(4, device=device)).sum().backward()
    weight = layer.weight.detach().cpu().clone()
    model_to_mmap(layer)(torch.ones(4)).sum().backward()
    torch.optim.SGD(layer.parameters(), lr=1).step()
    assert torch.equal(layer.weight, weight - 2)
    assert locate(layer.weight) and locate(layer.weight.grad)


def test_quantized_tensors_keep_their_class_and_scales(device):
    packed = QuantizedTensor.from_float(torch.randn(64, 256, device=device), "TensorWiseINT8Layout", per_channel=True)
    module = torch.nn.Module()
    module.weight = module.tied = torch.nn.Parameter(packed, requires_grad=False)
    model_to_mmap(module)
    assert module.weight is module.tied
    assert isinstance(module.weight, torch.nn.Parameter)
    for moved in (to_mmap(packed), module.weight):
        assert (type(moved), moved.device.type, moved.shape) == (QuantizedTensor, "cpu", packed.shape)
        assert all(locate(part) for part in plain_parts(moved))
        assert torch.equal(moved.to(device).dequantize(), packed.dequantize())


class Labelled(torch.Tensor):
    pass


def test_a_plain_subclass_keeps_its_class_and_attributes():
    original = torch.arange(5.0).as_subclass(Labelled)
    original.block_size = 32
    moved = to_mmap(original)
    assert (type(moved), moved.block_size, moved.tolist()) == (Labelled, 32, original.tolist())
    assert type(to_mmap(torch.nn.Parameter(torch.ones(2)))) is torch.nn.Parameter


def test_the_file_goes_with_its_last_view(spill_folder):
    def handles():
        return psutil.Process().num_handles() if sys.platform == "win32" else psutil.Process().num_fds()

    before, moved = handles(), to_mmap(torch.arange(1000))
    file_map, view = weakref.ref(locate(moved).file_map), to_mmap(moved)[10:]
    del moved
    assert (view[0], locate(view).file_map) == (10, file_map())
    del view
    assert (file_map(), handles(), list(spill_folder.iterdir())) == (None, before, [])


def test_more_tensors_than_the_usual_limit_on_open_files_and_then_a_crash(tmp_path, spill_folder):
    copy_pack(tmp_path / "spillway")
    limit = "import resource as r; r.setrlimit(r.RLIMIT_NOFILE, (64, r.getrlimit(r.RLIMIT_NOFILE)[1]));"
    program = (limit if sys.platform == "linux" else "") + (
        "import os, torch; from spillway.offload_core import to_mmap;"
        "kept = [to_mmap(torch.tensor(n)) for n in range(100)]; print(int(sum(kept)), flush=True); os._exit(9)"
    )
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout.strip(), list(spill_folder.iterdir())) == (9, "4950", [])


def test_what_a_power_cut_left_is_swept_and_nothing_else(spill_folder):
    spill_folder.mkdir(parents=True)
    for name, age in (("old.spill", 60), ("notes.txt", 60), ("in use.spill", -1)):
        (spill_folder / name).touch()
        os.utime(spill_folder / name, (psutil.boot_time() - age,) * 2 if age > 0 else None)
    to_mmap(torch.ones(1))
    assert {path.name for path in spill_folder.iterdir()} == {"notes.txt", "in use.spill"}


@pytest.mark.parametrize("typed", ["{}", '"{}"', " {} "])
def test_the_folder_as_users_type_it(monkeypatch, tmp_path, typed):
    monkeypatch.setenv("SPILLWAY_CACHE_DIR", typed.format(tmp_path / "my cache (日本語)"))
    to_mmap(torch.ones(1))
    assert (tmp_path / "my cache (日本語)" / "spill").is_dir()
    monkeypatch.setenv("SPILLWAY_CACHE_DIR", "")
    assert spill_file.spill_folder().is_relative_to(spill_file.Path.home())


@pytest.mark.parametrize("cause", ["full at the start", "fills midway", "read-only", "cancel"])
def test_a_spill_that_stops_leaves_the_model_whole(device, monkeypatch, spill_folder, request, cause):
    _, model, x = make_stack(device)
    expected, addresses = model(x), [each.data_ptr() for each in model.parameters()]
    error, message, scope = SpillError, "SPILLWAY_CACHE_DIR", Scope()

    def raising(error):
        def call(*args, **kwargs):
            raise error

        return call

    if cause == "full at the start":
        usage, message = shutil.disk_usage(".")._replace(free=MIB), "only 1.0 MB free"
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    elif cause == "fills midway":
        resource, message = pytest.importorskip("resource"), "File too large"
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        request.addfinalizer(lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limits))
        resource.setrlimit(resource.RLIMIT_FSIZE, (size_of(model) // 2, limits[1]))
    elif cause == "read-only":
        message = "Read-only file system"  # Permissions would not stop a test that runs as root.
        monkeypatch.setattr(spill_file, "unnamed_file", raising(OSError(errno.EROFS, message)))
    else:
        error, message, scope = CancelledError, None, Scope(check=raising(CancelledError))
    with pytest.raises(error, match=message):
        model_to_mmap(model, scope=scope)
    assert [each.data_ptr() for each in model.parameters()] == addresses
    assert torch.equal(model(x), expected)
    assert list(spill_folder.iterdir()) == []


def test_progress_reaches_the_total():
    seen = []
    to_mmap(torch.ones(MIB), scope=Scope(progress=lambda done, total: seen.append((done, total))))
    assert seen[-1] == (4 * MIB, 4 * MIB)


def test_what_has_no_plain_values_is_refused_by_name():
    offloaded = torch.nn.Linear(64, 64)
    offload(offloaded, "cpu")
    for call, value, error, message in (
        (to_mmap, [1.0], TypeError, "not list"),
        (model_to_mmap, torch.ones(1), TypeError, "not Tensor"),
        (to_mmap, torch.eye(3).to_sparse(), ValueError, "sparse"),
        (model_to_mmap, torch.nn.Linear(2, 2, device="meta"), ValueError, "weight is on the meta device"),
        (model_to_mmap, offloaded, ValueError, "weight is offloaded already"),
    ):
        with pytest.raises(error, match=message):
            call(value)


@needs_gpu
def test_spilling_from_the_gpu_frees_it_and_takes_no_ram():
    model = torch.nn.Sequential(*(torch.nn.Linear(8192, 4096, device="cuda") for _ in range(4)))
    reserved, resident = torch.cuda.memory_reserved(), psutil.Process().memory_info().rss
    model_to_mmap(model)
    assert reserved - torch.cuda.memory_reserved() >= 448 * MIB
    assert psutil.Process().memory_info().rss - resident < 128 * MIB
