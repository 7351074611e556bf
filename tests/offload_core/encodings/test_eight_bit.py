"""One linear in 8 bits, from each kind of storage."""

import pytest
import torch

from spillway.kernels.marlin.quantizing import NotFiniteError
from spillway.offload_core.encodings import eight_bit
from spillway.offload_core.encodings.eight_bit import (
    FEWEST_ROWS,
    PRODUCT_VARIABLE,
    EightBitProduct,
    eight_bit_for,
    few_rows_product,
)
from spillway.offload_core.encodings.gguf import GgufBlocks
from spillway.offload_core.encodings.marlin import MarlinEncoding, marlin_product, marlin_product_in_bf16
from testbed.gguf_blocks import random_blocks

SHAPE = 48, 512
TOLERANCES = {"int8": 0.016, "fp8": 0.045}


@pytest.fixture(params=TOLERANCES)
def operands(request, monkeypatch, device):
    monkeypatch.setenv(PRODUCT_VARIABLE, request.param)
    if request.param == "fp8" and device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a card with fp8")
    torch.manual_seed(0)
    return eight_bit_for(device)


def encoded(encoding, weight):
    parts = encoding.encode(lambda start, stop: weight[start:stop], tuple(weight.shape))
    return {name: part.to(weight.device) for name, part in parts.items()}


def distance(values, exact):
    return (values.double() - exact.double()).norm() / exact.double().norm()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_outliers_zeros_and_fp16s_range_keep_the_result_near(operands, device, dtype):
    weight, bias = torch.randn(SHAPE, device=device) * 0.005, torch.randn(SHAPE[0], device=device).to(dtype)
    x = torch.randn(FEWEST_ROWS, SHAPE[1], device=device).to(dtype)
    x[:, 7], x[0], x[1], weight[3] = 200, 0, x[1].sign() * 65504, 0
    parts, exact = encoded(operands, weight), torch.nn.functional.linear(x.double(), weight.double(), bias.double())
    product = EightBitProduct(operands, few_rows_product)
    many, few = (product(operands, x[:rows], parts, SHAPE, bias) for rows in (FEWEST_ROWS, 4))
    assert many.dtype == few.dtype == dtype
    assert max(distance(many[2:], exact[2:]), distance(many[1], exact[1])) < TOLERANCES[operands.product]
    assert distance(many[0], bias) < 0.004
    decoded = operands.decode(parts, SHAPE, torch.float32)
    assert distance(few, torch.nn.functional.linear(x[:4].float(), decoded, bias.float())) < 0.005


@pytest.mark.parametrize("storage", ["int4", "Q4_K"])
def test_a_packed_weight_gives_what_its_decoded_values_give(operands, device, storage):
    if storage == "int4":
        encoding, own = MarlinEncoding(4, 64), marlin_product
        parts = encoded(encoding, torch.randn(SHAPE, device=device))
    else:
        encoding, own = GgufBlocks(storage), EightBitProduct(operands).otherwise
        parts = {"blocks": random_blocks("a", storage, SHAPE[0] * SHAPE[1], 0.02, device)}
    x, product = torch.randn(FEWEST_ROWS, SHAPE[1], device=device).bfloat16(), EightBitProduct(operands, own)
    dense = encoded(operands, encoding.decode(parts, SHAPE, torch.float32))
    assert torch.equal(product(encoding, x, parts, SHAPE, None), product(operands, x, dense, SHAPE, None))
    assert torch.equal(product(encoding, x[1:], parts, SHAPE, None), own(encoding, x[1:], parts, SHAPE, None))


def test_many_rows_are_multiplied_in_slices_to_the_same_bits(operands, device, monkeypatch):
    x, parts = (
        torch.randn(3 * FEWEST_ROWS + 5, SHAPE[1], device=device),
        encoded(operands, torch.randn(SHAPE, device=device)),
    )
    whole = EightBitProduct(operands)(operands, x, parts, SHAPE, None)
    monkeypatch.setattr(eight_bit, "_MOST_SUMS", 1)
    if kernels := eight_bit.kernels_for(device):
        monkeypatch.setattr(kernels, "multiplies", False)  # As on an RTX 20 card.
    assert torch.equal(EightBitProduct(operands)(operands, x, parts, SHAPE, None), whole)


def test_an_infinite_weight_is_refused(operands, device):
    with pytest.raises(NotFiniteError):
        encoded(operands, torch.full(SHAPE, torch.inf, device=device))


@pytest.mark.parametrize(
    ("capability", "asked", "outcome"),
    [
        *(((major, minor), "", "int8") for major, minor in ((7, 5), (8, 6), (8, 9), (12, 0))),
        ((9, 0), "", "fp8"),
        ((8, 9), " FP8 ", "fp8"),
        ((8, 6), "fp8", "needs an NVIDIA RTX 40 card or newer .* this is A card"),
        ((6, 1), "", "needs an NVIDIA RTX 20 card or newer .* Choose 'as stock'"),
        ((8, 9), "int4", "must be int8 or fp8"),
    ],
)
def test_the_product_follows_the_card(monkeypatch, capability, asked, outcome):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A card")
    monkeypatch.setenv(PRODUCT_VARIABLE, asked)
    if outcome in TOLERANCES:
        assert eight_bit_for(torch.device("cuda", 0)).product == outcome
    else:
        with pytest.raises(ValueError, match=outcome):
            eight_bit_for(torch.device("cuda", 0))


def test_a_text_encoders_float32_rows_beyond_fp16s_range(device):
    torch.manual_seed(0)
    encoding, x, bias = (
        MarlinEncoding(8, 64),
        1e6 * torch.randn(77, SHAPE[1], device=device),
        torch.randn(SHAPE[0], device=device),
    )
    parts = encoded(encoding, torch.randn(SHAPE, device=device))
    ours, exact = (product(encoding, x, parts, SHAPE, bias) for product in (marlin_product_in_bf16, marlin_product))
    assert ours.dtype == torch.float32
    assert distance(ours, exact) < 0.005
    assert torch.equal(ours, exact) == (device.type == "cpu")
