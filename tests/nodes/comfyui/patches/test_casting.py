"""A linear skips ComfyUI's casting only where that would change nothing."""

import functools

import comfy.model_management
import comfy.ops
import pytest
import torch

import spillway.nodes.comfyui.running.model  # noqa: F401
from spillway.offload_core import offload


def linear(bias_dtype=torch.float32):
    layer = comfy.ops.manual_cast.Linear(128, 128)
    layer.weight = torch.nn.Parameter(torch.randn(128, 128), requires_grad=False)
    layer.bias = torch.nn.Parameter(torch.randn(128, dtype=bias_dtype), requires_grad=False)
    return layer


@pytest.mark.parametrize("unlike", [None, "input", "bias", "function"])
def test_a_linear_casts_only_what_differs(device, monkeypatch, unlike):
    bias_dtype, dtype = (torch.bfloat16 if unlike == each else torch.float32 for each in ("bias", "input"))
    layer, casts, cast = linear(bias_dtype), [], comfy.model_management.cast_to
    layer.weight_function = [torch.neg] if unlike == "function" else []
    expected = layer(x := torch.randn(4, 128, dtype=dtype, device=device))
    monkeypatch.setattr(
        comfy.model_management, "cast_to", lambda *given, **named: casts.append(1) or cast(*given, **named)
    )
    with offload(model := torch.nn.Sequential(layer), device), torch.no_grad():
        assert torch.equal(model(x), expected)
    assert bool(casts) == (unlike is not None)
    assert layer.comfy_cast_weights


@pytest.mark.parametrize("replaced", ["the layer's forward", "the class's forward", "the function"])
def test_casting_that_another_pack_has_replaced_still_runs(device, monkeypatch, replaced):
    layer, x = linear(), torch.randn(4, 128, device=device)
    plain = layer(x)
    owner, name, change = {
        "the layer's forward": (layer, "forward_comfy_cast_weights", torch.neg),
        "the class's forward": (comfy.ops.disable_weight_init.Linear, "forward_comfy_cast_weights", torch.neg),
        "the function": (comfy.ops, "cast_bias_weight", lambda cast: (-cast[0], *cast[1:])),
    }[replaced]
    stock = getattr(owner, name)
    monkeypatch.setattr(owner, name, functools.wraps(stock)(lambda *given, **named: change(stock(*given, **named))))
    expected = layer(x)
    assert not torch.equal(expected, plain)
    with offload(model := torch.nn.Sequential(layer), device), torch.no_grad():
        assert torch.equal(model(x), expected)
