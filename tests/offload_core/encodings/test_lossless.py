"""`offload(weights="lossless")`."""

import copy
import logging
import threading
import weakref

import pytest
import safetensors.torch
import torch
from core_support import Stack, count_copies, delay_compute_at_random, needs_gpu, size_of

from spillway.offload_core import CheckpointError, MarlinLinear, Scope, offload
from spillway.offload_core.encodings.lossless import LosslessPacking
from spillway.offload_core.files.checkpoint import open_checkpoint
from spillway.offload_core.files.file_map import locate


def stack(device, depth=4, seed=0):
    torch.manual_seed(seed)
    model = Stack(1024 if device.type == "cuda" else 128, depth).bfloat16().eval().requires_grad_(False)
    return model, copy.deepcopy(model).to(device), torch.randn(5, model.width).bfloat16().to(device)


def bits(tensor):
    return tensor.detach().to("cpu", copy=True).contiguous().view(torch.uint8)


@pytest.fixture
def packed(monkeypatch):
    """Gets an entry for each weight that is packed, and not taken from the cache."""
    calls, encode = [], LosslessPacking.encode
    monkeypatch.setattr(LosslessPacking, "encode", lambda *job: calls.append(None) or encode(*job))
    return calls


@pytest.mark.parametrize("route", ["direct", "pinned", "staged"])
def test_it_is_exact_at_any_budget_and_smaller_in_vram_and_on_the_link(device, route, monkeypatch):
    monkeypatch.setenv("SPILLWAY_HOST_ROUTE", route)
    model, twin, x = stack(device, depth=8)
    delay_compute_at_random(model, device)
    with offload(model, device, weights="lossless") as handle:
        size, least = handle.report().weight_bytes, handle.report().minimum_bytes
        assert 0.68 < size / size_of(twin) < 0.72
        for budget in (least, least + size // 2, least + size + size // 10):
            handle.rebudget(vram=budget)
            for _ in range(3):
                assert torch.equal(model(x), twin(x))
            report = handle.report()
            assert report.peak_vram_bytes <= budget
            assert report.resident_bytes + report.streamed_bytes_per_step == size
            assert torch.equal(model.blocks[5].up.weight.T, twin.blocks[5].up.weight.T)
        assert report.streamed_bytes_per_step == 0
    torch.testing.assert_close(model.state_dict(), twin.cpu().state_dict(), rtol=0, atol=0)


def test_a_weight_crosses_in_one_copy(monkeypatch):
    model, twin, x = stack(torch.device("cpu"), depth=1)
    sizes = count_copies(monkeypatch, x.device)
    with offload(model, "cpu", weights="lossless"):
        model(x)
    assert len(sizes) == 3
    assert sum(sizes) < 0.72 * size_of(twin)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_autocast_keeps_no_decoded_weight(device, mode):
    layer, served = torch.nn.Linear(128, 128), []
    layer.forward = lambda x: served.append(weakref.ref(layer.weight)) or torch.nn.Linear.forward(layer, x)
    with offload(layer, device, weights="lossless"), mode(), torch.autocast(device.type, torch.bfloat16):
        layer(torch.ones(128, device=device))
        layer(torch.ones(128, device=device))
        assert torch.is_autocast_cache_enabled()
        assert [each() for each in served] == [None, None]


@needs_gpu
def test_packing_and_decoding_take_no_more_than_the_budget_counts():
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, dtype=torch.bfloat16) for _ in range(8)))
    x, decoded = torch.ones(1, 4096, device="cuda").bfloat16(), model[0].weight.nbytes
    torch.nn.functional.linear(x, x, x[0, :1])  # cuBLAS takes its workspace.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with offload(model, "cuda", weights="lossless") as handle, torch.inference_mode():
        assert 0 < torch.cuda.max_memory_allocated() - before <= decoded < handle.report().minimum_bytes
        model(x)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        model(x)
        assert torch.cuda.max_memory_allocated() - before < 1.1 * decoded
        assert handle.report().peak_vram_bytes >= handle.report().held_bytes + decoded


def test_tables_convolutions_tied_weights_and_gradients(device):
    class Mixed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = torch.nn.Embedding(999, 64), torch.nn.Linear(64, 999, bias=False)
            self.convolution = torch.nn.Conv2d(64, 64, 3).to(memory_format=torch.channels_last)
            self.head.weight = self.table.weight

        def forward(self, tokens, shift):
            return self.head(self.convolution((self.table(tokens) + shift).permute(0, 3, 1, 2)).mean((2, 3)))

    torch.manual_seed(0)
    model = Mixed()
    twin, tokens = copy.deepcopy(model).to(device), torch.randint(999, (2, 5, 5), device=device)
    shifts = [torch.ones(64, device=device, requires_grad=True) for _ in range(2)]
    with offload(model, device, weights="lossless") as handle:
        assert handle.report().weight_bytes < 0.87 * sum(each.nbytes for each in twin.parameters())
        with torch.inference_mode():
            assert torch.equal(model(tokens, 1), twin(tokens, 1))
        for module, shift in zip((model, twin), shifts, strict=True):
            module(tokens, shift).square().sum().backward()
    torch.testing.assert_close(shifts[0].grad, shifts[1].grad)


def test_what_would_not_shrink_stays_as_stored_and_the_log_says_what_was_saved(device, caplog):
    model, _, _ = stack(device, depth=2)
    noise, odd = model.blocks[0].up.weight, model.blocks[1].up.weight
    noise.view(torch.uint8).random_(256)
    odd.view(torch.int16)[3, :4] = torch.tensor([0x7FC1, -0x80, 1, -0x8000])
    model.blocks[1].mix = MarlinLinear.from_linear(model.blocks[1].mix)
    expected = bits(noise), bits(odd)
    with caplog.at_level(logging.INFO), offload(model, device, weights="lossless"):
        assert all(torch.equal(bits(block.up.weight), each) for block, each in zip(model.blocks, expected, strict=True))
    assert "lossless packing saves" in caplog.text
    assert "2 of its 6 large weights would not shrink" in caplog.text


@pytest.mark.parametrize(
    "spoil", [lambda layer: layer.double(), lambda layer: layer.weight.view(torch.uint8).random_()]
)
def test_a_model_with_nothing_to_pack_says_so(caplog, spoil):
    layer = torch.nn.Linear(128, 128).requires_grad_(False)
    spoil(layer)
    expected = bits(layer.weight)
    with offload(layer, "cpu", weights="lossless"):
        assert torch.equal(bits(layer.weight), expected)
    assert "stays as stored" in caplog.text


def test_it_is_cached_mended_and_notices_a_changed_source(tmp_path, spill_folder, packed):
    cpu, path = torch.device("cpu"), tmp_path / "model.safetensors"
    model, twin, x = stack(cpu)
    safetensors.torch.save_file(model.state_dict(), path)
    model.load_state_dict(open_checkpoint(path).tensors, assign=True)
    for times_packed in (12, 12, 24):
        if times_packed == 24:
            (cached,) = spill_folder.parent.glob("weights/*.safetensors")
            cached.write_bytes(cached.read_bytes()[:-99] + b"\xff" * 99)
        with offload(model, cpu, weights="lossless"):
            assert torch.equal(model(x), twin(x))
        assert len(packed) == times_packed
    offload(model, cpu, weights="lossless")
    safetensors.torch.save_file(stack(cpu, seed=1)[0].state_dict(), tmp_path / "other")
    path.rename(tmp_path / "old")  # Windows replaces no file that is open.
    (tmp_path / "other").replace(path)
    with pytest.raises(CheckpointError, match="changed or replaced"):
        model(x)


def test_originals_in_ram_count_against_the_budget(device):
    model, twin, x = stack(device)
    with offload(model, device, weights="lossless") as handle:
        assert handle.report().private_ram_bytes > 0.9 * size_of(twin)
        handle.rebudget(ram=size_of(twin) // 2)
        assert handle.report().private_ram_bytes == 0
        assert torch.equal(model(x), twin(x))
        assert handle.report().resident_bytes < 0.72 * size_of(twin)
    assert locate(model.blocks[0].up.weight) is not None


def test_progress_and_cancel_come_on_the_callers_thread(device, spill_folder):
    (model, twin, x), seen = stack(device), []

    def cancel_half_way(*progress):
        seen.append((threading.get_ident(), *progress))
        if len(seen) == 6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        offload(model, device, weights="lossless", scope=Scope(progress=cancel_half_way))
    assert seen == sorted(set(seen))
    assert {each[0] for each in seen} == {threading.get_ident()}
    assert not [thread for thread in threading.enumerate() if "encode" in thread.name]
    assert [path.suffix for path in spill_folder.parent.glob("weights/*")] in ([".lock"], [])
    assert torch.equal(model.to(device)(x), twin(x))
