import copy

import numpy as np
import pytest
import torch
import transformers

from spillway.offload_core import MarlinLinear, offload


def vit(device):
    """On the CPU, only its first blocks."""
    model = transformers.ViTForImageClassification.from_pretrained(
        "google/vit-base-patch16-224", num_hidden_layers=12 if device.type == "cuda" else 3
    )
    return model.requires_grad_(False)


def test_vit_in_bf16_packs_to_72_percent_and_gives_the_same_logits(device):
    model = vit(device).bfloat16()
    stored, picture = sum(each.nbytes for each in model.parameters()), torch.randn(1, 3, 224, 224).to(device)
    with torch.no_grad():
        expected = copy.deepcopy(model).to(device)(picture).logits
        handle = offload(model, device, vram=stored // 3, weights="lossless")
        assert torch.equal(model(picture).logits, expected)
    assert handle.report().weight_bytes <= 0.72 * stored


@pytest.mark.parametrize(("bits", "of_all", "of_first_blocks"), [(4, 0.097, 0.101), (8, 0.007, 0.007)])
def test_the_weight_error_of_vit(device, bits, of_all, of_first_blocks):
    model = vit(device)
    linears = [module for module in model.to(device).modules() if isinstance(module, torch.nn.Linear)]
    decoded = (MarlinLinear.from_linear(linear, bits).bfloat16().weight for linear in linears)
    errors = [
        float((ours - linear.weight).norm() / linear.weight.norm())
        for ours, linear in zip(decoded, linears, strict=True)
    ]
    assert len(errors) == 6 * model.config.num_hidden_layers + 1
    assert np.mean(errors) <= (of_all if device.type == "cuda" else of_first_blocks)
