"""MiniMax H3 runs some linears in float32, some before the first step, and some without calling their forward."""

import pytest
import torch
from comfy.cli_args import args
from comfy_support import DEVICE, STEPS, at_residency, load_ours, load_stock, report, streaming_everything, with_lora

from testbed import minimax

# On a GPU the model must span many 2 MiB pages for a budget to mean anything.
SIZE = {"width": 1024} if DEVICE.type == "cuda" else {}


@pytest.mark.parametrize("curves", [False, True], ids=["embedder", "curves"])
@pytest.mark.parametrize("stored_as", ["float8_e4m3fn", "int8_tensorwise"])
def test_fault_d3_a_quantized_file_with_a_lora_gives_stocks_result(models, stored_as, curves):
    shapes = minimax.shapes(curves, **SIZE)
    path = models.write(f"minimax-{stored_as}-{curves}", minimax.weights(stored_as, shapes))
    stock, ours, everywhere = load_stock(path), load_ours(path), minimax.lora(shapes)
    unpatched = minimax.sample(stock, STEPS)
    assert torch.equal(minimax.sample(at_residency(ours, 0), STEPS), unpatched)
    # Where a layer computes in float32, stock's own result depends on whether that layer is resident.
    in_bf16 = {key: value for key, value in everywhere.items() if "blocks." in key and "adaln" not in key}
    for lora, limit in ((in_bf16, None), (everywhere, streaming_everything if stock.is_dynamic() else None)):
        patched = with_lora(stock, lora)
        expected = minimax.sample(limit(patched) if limit else patched, STEPS)
        assert not torch.equal(expected, unpatched)
        for share in (0, 2):
            result = minimax.sample(at_residency(with_lora(ours, lora), share), STEPS)
            assert (report(ours).streamed_bytes_per_step > 0) == (share == 0)
            error = (result - expected).norm() / expected.norm()
            if DEVICE.type == "cuda" and args.disable_dynamic_vram:
                assert error < 0.05  # Stock then merges resident float weights in another precision than streamed ones.
            else:
                assert torch.equal(result, expected), f"{error:.1e} off"
