"""An encoding is one class and one row. This file adds one, and changes nothing else."""

import copy

import pytest
import torch
from core_support import make_stack

from spillway.offload_core import offload
from spillway.offload_core.encodings.choices import ENCODINGS, Choice


class Signs:
    """Keeps each weight's sign, and each row's mean size."""

    name = "signs"
    cache_key = "signs 1"
    encoded = 0

    def encoded_bytes(self, shape):
        return shape[0] * (shape[1] + 4)

    def encode(self, read_rows, shape):
        self.encoded += 1
        rows = read_rows(0, shape[0]).cpu()
        return {"signs": rows.sign().to(torch.int8), "sizes": rows.abs().mean(1, keepdim=True)}

    def scratch_bytes(self, shape, dtype, device):
        return shape[0] * shape[1] * dtype.itemsize

    def decode(self, parts, shape, dtype):
        return (parts["signs"] * parts["sizes"]).to(dtype)


@pytest.mark.parametrize("route", ["direct", "pinned", "staged"])
def test_it_is_cached_streamed_and_budgeted_like_any_other(device, monkeypatch, route):
    monkeypatch.setitem(ENCODINGS, "signs", Choice(quantizing=(signs := Signs())))
    monkeypatch.setenv("SPILLWAY_HOST_ROUTE", route)
    model, twin, x = make_stack(device)
    with offload(copy.deepcopy(model), device) as dense:
        dense_bytes = dense.report().weight_bytes
    with offload(model, device, weights="signs") as handle:
        for ours, plain in zip(model.modules(), twin.modules(), strict=True):
            if isinstance(plain, torch.nn.Linear):
                plain.weight.data = ours.weight.clone()
        assert twin.blocks[0].up.weight[0].abs().unique().numel() == 1
        assert torch.equal(model(x), twin(x))
        handle.rebudget(budget := handle.report().minimum_bytes)
        assert torch.equal(model(x), twin(x))
        report, layers = handle.report(), signs.encoded
        assert 0 < report.streamed_bytes_per_step <= report.weight_bytes < 0.6 * dense_bytes
        assert report.held_bytes <= budget
    with offload(model, device, weights="signs"):
        assert torch.equal(model(x), twin(x))
    assert signs.encoded == layers > 0
