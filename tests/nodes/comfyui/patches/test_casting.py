"""A linear skips ComfyUI's casting only where that would change nothing."""

import comfy.ops
import pytest
import torch

import spillway.nodes.comfyui.running.model  # noqa: F401
from spillway.offload_core import offload


@pytest.mark.parametrize("unlike", [None, "input", "bias", "function"])
def test_a_linear_casts_only_what_differs(device, monkeypatch, unlike):
    layer, casts, cast = comfy.ops.manual_cast.Linear(128, 128), [], comfy.ops.cast_bias_weight
    bias_dtype, dtype = (torch.bfloat16 if unlike == each else torch.float32 for each in ("bias", "input"))
    layer.weight = torch.nn.Parameter(torch.randn(128, 128), requires_grad=False)
    layer.bias = torch.nn.Parameter(torch.randn(128, dtype=bias_dtype), requires_grad=False)
    layer.weight_function = [torch.neg] if unlike == "function" else []
    expected = layer(x := torch.randn(4, 128, dtype=dtype, device=device))
    monkeypatch.setattr(comfy.ops, "cast_bias_weight", lambda *given, **named: casts.append(1) or cast(*given, **named))
    with offload(model := torch.nn.Sequential(layer), device), torch.no_grad():
        assert torch.equal(model(x), expected)
    assert bool(casts) == (unlike is not None)
    assert layer.comfy_cast_weights
