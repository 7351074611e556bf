"""MiniMax H3 runs some linears in float32, some before the first step, and some without calling their forward."""

import pytest
import torch
from comfy.cli_args import args
from comfy_support import DEVICE, STEPS, at_residency, load_ours, load_stock, report, with_lora

pytest.importorskip("comfy.ldm.minimax.model", reason="this ComfyUI has no MiniMax H3")

from testbed import minimax

# On a GPU the model must span many 2 MiB pages for a budget to mean anything.
SIZE = {"width": 1024} if DEVICE.type == "cuda" else {}


@pytest.mark.parametrize("has_lora", [False, True], ids=["plain", "lora"])
@pytest.mark.parametrize("curves", [False, True], ids=["embedder", "curves"])
@pytest.mark.parametrize("stored_as", ["float8_e4m3fn", "int8_tensorwise"])
def test_a_quantized_file_gives_stocks_result(models, stored_as, curves, has_lora):
    shapes = minimax.shapes(curves, **SIZE)
    path = models.write(f"minimax-{stored_as}-{curves}-{has_lora}", minimax.weights(stored_as, shapes))
    stock, ours = load_stock(path), load_ours(path)
    unpatched = minimax.sample(stock, STEPS)
    if has_lora:
        stock, ours = (with_lora(model, minimax.lora(shapes)) for model in (stock, ours))
        # Dynamic VRAM rounds a weight that it has patched in float32 only from its second use on.
        assert not torch.equal(minimax.sample(stock, STEPS), unpatched)
    expected = minimax.sample(stock, STEPS)
    result = minimax.sample(at_residency(ours, 0), STEPS)
    assert report(ours).streamed_bytes_per_step > 0
    error = (result - expected).norm() / expected.norm()
    if has_lora and DEVICE.type == "cuda" and args.disable_dynamic_vram:
        assert error < 0.05  # Stock then merges resident float weights in another precision than streamed ones.
    else:
        assert torch.equal(result, expected), f"{error:.1e} off"
