"""ComfyUI's launch flags about memory mean for our models what they mean for stock's."""

import shutil

import comfy.model_management
import comfy.sd
import pytest
import torch
from comfy.cli_args import args
from comfy_support import DEVICE, at_residency, load_ours, load_stock, report, sample, with_budget
from ram_support import Driver

from spillway.nodes.comfyui.loading.loaders import load_checkpoint_with_offload
from spillway.nodes.comfyui.origin import Kind
from spillway.offload_core.base.sizes import GIB
from spillway.offload_core.files.file_map import mapped_paths


@pytest.fixture(scope="module")
def expected(models):
    return sample(load_stock(models.flux()))


def test_fault_c7_disable_mmap_maps_no_file_of_a_stock_loader(models, expected, monkeypatch, tmp_path):
    monkeypatch.setattr(args, "disable_mmap", True)
    path = shutil.copy(models.flux(), tmp_path / "flux.safetensors")
    stock = load_stock(path)
    ours = at_residency(with_budget(stock), 0.5)
    assert torch.equal(sample(ours), expected)
    assert (path in mapped_paths()) == stock.is_dynamic()  # With dynamic VRAM, stock maps it all the same.


@pytest.mark.parametrize("flag", [None, "disable_pinned_memory", "disable_async_offload"])
def test_fault_c7_copies_are_restricted_as_stocks_are(models, expected, monkeypatch, flag):
    if flag:
        monkeypatch.setattr(args, flag, True)
    driver, ours = Driver(monkeypatch, DEVICE), at_residency(load_ours(models.flux()), 0.5)
    assert torch.equal(sample(ours), expected)
    assert (driver.peak_bytes == 0) == (flag == "disable_pinned_memory")
    assert ours.offloaded.handle._engine.host._overlaps == (flag != "disable_async_offload")


@pytest.mark.parametrize("route", ["pinned", "staged"])
def test_disable_pinned_memory_locks_nothing_on_the_other_routes(models, expected, monkeypatch, route):
    monkeypatch.setattr(args, "disable_pinned_memory", True)
    monkeypatch.setenv("SPILLWAY_HOST_ROUTE", route)
    driver = Driver(monkeypatch, DEVICE)
    assert torch.equal(sample(at_residency(load_ours(models.flux()), 0.5)), expected)
    assert driver.peak_bytes == 0


def test_fault_c7_novram_keeps_the_minimum_unless_a_node_says_otherwise(models, expected, monkeypatch):
    ours = load_ours(models.flux())
    monkeypatch.setattr(args, "novram", True)
    assert torch.equal(sample(ours), expected)
    assert report(ours).peak_vram_bytes == report(ours).minimum_bytes
    sample(with_budget(ours, vram="1 GB"))
    assert report(ours).resident_bytes == report(ours).weight_bytes


def test_fault_c7_reserved_vram_and_headroom_stay_free(models, monkeypatch):
    monkeypatch.setattr(args, "reserve_vram", 2.0)
    monkeypatch.setattr(args, "vram_headroom", 1.0, raising=False)
    monkeypatch.setattr(comfy.model_management, "EXTRA_RESERVED_VRAM", 2 * GIB)
    ours = at_residency(load_ours(models.flux()), 1)
    assert ours.offloaded.handle._engine.placement.allowance.keep_free == 3 * GIB


def test_fault_c7_force_channels_last_orders_convolutions_as_stock_does(models, monkeypatch):
    monkeypatch.setattr(args, "force_channels_last", True)
    with torch.inference_mode():
        stock = comfy.sd.load_checkpoint_guess_config(str(models.checkpoint), False, False)[0]
        ours = load_checkpoint_with_offload(str(models.checkpoint), parts=[Kind.MODEL])[0]
    strides = [[each.stride() for each in model.model.parameters() if each.dim() == 4] for model in (ours, stock)]
    assert strides[0] == strides[1] != []
