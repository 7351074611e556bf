"""MarlinLinear, on the torch reference and on the kernels."""

import copy
import io

import pytest
import safetensors.torch
import torch
from core_support import needs_gpu

from spillway.offload_core import MarlinLinear, model_to_mmap, offload

HALVES = [torch.float16, torch.bfloat16]


def quantized(inputs, outputs, device, dtype=torch.bfloat16, bias=True, seed=0, **settings):
    torch.manual_seed(seed)
    return MarlinLinear.from_linear(torch.nn.Linear(inputs, outputs, bias, device, dtype), **settings)


def random_rows(layer, *leading):
    return torch.randn(*leading, layer.in_features, device=layer.weight.device).to(layer.weight.dtype)


def assert_is_decode_then_multiply(layer, x, y):
    """Every element is within one rounding of the exact product. A norm would hide one wrong row among thousands."""
    exact = x.double() @ layer.weight.to(x.dtype).double().T + (0 if layer.bias is None else layer.bias.double())
    rounding = torch.finfo(x.dtype).eps
    assert y.dtype == x.dtype
    torch.testing.assert_close(y.double(), exact, rtol=rounding, atol=max(rounding, 1e-5))


def relative_error(values, exact):
    return float((values.float() - exact.detach().float()).norm() / exact.detach().float().norm())


@pytest.mark.parametrize("rows", [1, 33, 65, 4097, 75600])
@pytest.mark.parametrize(("inputs", "outputs"), [(256, 64), (200, 75), (1, 1), (129, 130)])
@pytest.mark.parametrize("bits", [4, 8])
def test_any_row_count_and_widths_off_the_tile(device, rows, inputs, outputs, bits):
    layer = quantized(inputs, outputs, device, bits=bits)
    x = random_rows(layer, rows if device.type == "cuda" else min(rows, 5000))  # The largest is for the kernels' grid.
    assert_is_decode_then_multiply(layer, x, layer(x))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("group_size", [32, 64, 128, None])
@pytest.mark.parametrize("bits", [4, 8])
def test_every_format(device, bits, group_size, dtype):
    torch.manual_seed(0)
    linear = torch.nn.Linear(1408, 176, device=device, dtype=dtype)
    linear.weight.data.normal_().mul_(torch.rand_like(linear.bias)[:, None] / 20 + 0.01)
    layer = MarlinLinear.from_linear(linear, bits, group_size)
    assert relative_error(layer.weight, linear.weight) < (0.11 if bits == 4 else 0.009)
    for rows in (1, 5, 16, 24, 64, 100, 1000):
        x = random_rows(layer, rows)
        assert_is_decode_then_multiply(layer, x, layer(x))


@pytest.mark.parametrize("leading", [(), (0,), (3, 0), (2, 3), (2, 1, 5)])
def test_any_leading_shape(device, leading):
    layer = quantized(128, 48, device, bias=False)
    x = random_rows(layer, *leading)
    assert_is_decode_then_multiply(layer, x, layer(x))


def test_strided_and_unaligned_inputs(device):
    layer = quantized(128, 48, device)
    flat = torch.randn(4096, device=device).bfloat16()
    for x in (flat[1:513].view(4, 128), flat[:1024].view(4, 256)[:, 64:192], flat[:512].view(128, 4).T):
        assert_is_decode_then_multiply(layer, x, layer(x))


def test_a_nan_stays_in_its_own_row(device):
    layer = quantized(200, 48, device)
    x = random_rows(layer, 9)
    clean = layer(x)
    x[4, 0] = torch.nan
    assert torch.equal(layer(x)[:4], clean[:4])
    assert torch.equal(layer(x)[5:], clean[5:])
    assert layer(x)[4].isnan().all()


def test_the_scale_search_beats_plain_rounding(device):
    torch.manual_seed(0)
    linear = torch.nn.Linear(1024, 64, device=device)
    groups = linear.weight.data.normal_().view(64, -1, 64)
    step = groups.abs().amax(2, keepdim=True) / 7
    plain = relative_error((groups / step).round() * step, groups)
    assert relative_error(MarlinLinear.from_linear(linear).weight, linear.weight) < 0.86 * plain


def test_zero_and_constant_groups_are_exact(device):
    linear = torch.nn.Linear(128, 16, device=device)
    linear.weight.data[:, :64], linear.weight.data[:, 64:] = 0, 0.25
    assert relative_error(MarlinLinear.from_linear(linear).weight, linear.weight) < 0.004
    assert not MarlinLinear.from_linear(linear).weight[:, :64].any()


@pytest.mark.parametrize("given", ["importance", "group_index"])
def test_activation_order_groups_like_with_like(device, given):
    torch.manual_seed(0)
    linear = torch.nn.Linear(200, 48, device=device, dtype=torch.bfloat16)
    rank = torch.randperm(200)
    is_small = (rank >= 64).to(device)
    linear.weight.data[:, is_small] /= 100
    layer = MarlinLinear.from_linear(linear, **{given: -rank.float() if given == "importance" else rank // 64})
    assert relative_error(layer.weight[:, is_small], linear.weight[:, is_small]) < 0.1
    assert relative_error(MarlinLinear.from_linear(linear).weight[:, is_small], linear.weight[:, is_small]) > 0.5
    for rows in (3, 2000):
        x = random_rows(layer, rows)
        assert_is_decode_then_multiply(layer, x, layer(x))


@pytest.mark.parametrize("cap", [1, 3, 20, 10_000])
@pytest.mark.parametrize("rows", [1, 20, 2000])
def test_a_cap_on_multiprocessors(device, cap, rows):
    layer = quantized(1024, 272, device, max_multiprocessors=cap)
    x = random_rows(layer, rows)
    assert_is_decode_then_multiply(layer, x, layer(x))


@pytest.mark.parametrize("rows", [1, 12, 150, 2000])
def test_rows_past_the_count_are_zeros_whatever_they_hold(device, rows):
    layer = quantized(1024, 80, device)
    whole = layer(x := random_rows(layer, rows))
    for count in (rows + 5, rows, rows // 3, 0, -1):
        live = max(0, count)
        x[live:] = torch.nan
        y = layer(x, torch.tensor(count, dtype=torch.int32, device=device))
        assert torch.equal(y[:live], whole[:live])
        assert not y[live:].any()


@needs_gpu
@pytest.mark.parametrize("rows", [7, 48, 2000])
def test_one_graph_serves_smaller_batches_and_new_weights(rows):
    layer, other = (quantized(2176, 96, "cuda", torch.float16, seed=seed) for seed in (0, 1))
    x, count = random_rows(layer, rows), torch.tensor([rows], dtype=torch.int32, device="cuda")
    torch.nn.functional.linear(x, other.weight.clone(), other.bias)  # cuBLAS cannot start inside a capture. Ours can.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x, count)
    layer.load_state_dict(other.state_dict())
    for live in (rows, 3, rows - 1):
        x.normal_()
        count.fill_(live)
        graph.replay()
        assert_is_decode_then_multiply(other, x[:live], y[:live])
        assert not y[live:].any()


@needs_gpu
def test_a_chain_of_layers_repeats_to_the_bit_on_two_streams_at_once():
    layers = torch.nn.Sequential(*(quantized(1024, 1024, "cuda", seed=seed) for seed in range(6)))
    expected = x = random_rows(layers[0], 24)
    for layer in layers:
        expected = layer(expected)
        torch.cuda.synchronize()
    graphs = []
    for _ in range(2):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            graphs.append((graph, layers(x), torch.cuda.Stream()))
    for _ in range(50):
        for graph, _, stream in graphs:
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        assert all(torch.equal(y, expected) for _, y, _ in graphs)


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("assign", [False, True])
def test_the_state_dict_round_trips_through_safetensors(device, ordered, assign):
    layer = quantized(200, 75, device, bits=8, group_size=32, importance=torch.rand(200) if ordered else None)
    saved = safetensors.torch.load(safetensors.torch.save(torch.nn.Sequential(layer).state_dict()))
    fresh = MarlinLinear(200, 75, bits=8, group_size=32, device="meta" if assign else device, dtype=torch.bfloat16)
    torch.nn.Sequential(fresh).load_state_dict(saved, assign=assign)
    x = random_rows(layer, 3)
    assert torch.equal(fresh.to(device)(x), layer(x))


def test_a_state_dict_of_other_settings_is_refused_and_changes_nothing():
    layer = quantized(256, 32, "cpu")
    before = copy.deepcopy(layer.state_dict())
    others = (quantized(256, 32, "cpu", seed=1, **each).state_dict() for each in ({"bits": 8}, {"group_size": 32}))
    for state in others:
        with pytest.raises(RuntimeError, match="Check bits and group_size"):
            layer.load_state_dict(state)
    with pytest.raises(RuntimeError, match="each input once"):
        layer.load_state_dict({**before, "order": torch.zeros(256, dtype=torch.int32)})
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match=r'(?s)Missing.*"codes".*Unexpected.*"weight"'):
        layer.load_state_dict(torch.nn.Linear(256, 32).state_dict())


def test_it_stays_packed_when_copied_moved_cast_spilled_and_pickled(device):
    layer = quantized(256, 64, device, torch.float32, importance=torch.rand(256)).half()
    x = random_rows(layer, 3)
    torch.save(layer, saved := io.BytesIO())
    saved.seek(0)
    twins = [copy.deepcopy(layer).cpu(), model_to_mmap(copy.deepcopy(layer)), torch.load(saved, weights_only=False)]
    for twin in twins:
        assert torch.equal(twin.to(device)(x), layer(x))
        assert twin.state_dict()["scales"].dtype == torch.bfloat16
        assert twin.weight.dtype == torch.float16


def test_it_can_be_offloaded(device):
    width = 2048 if device.type == "cuda" else 256
    model = torch.nn.Sequential(*(quantized(width, width, device, seed=seed) for seed in range(12)))
    expected = model(x := random_rows(model[0], 4))
    with offload(model, device) as handle:
        handle.rebudget(vram=handle.report().minimum_bytes)
        assert all(torch.equal(model(x), expected) for _ in range(3))
        assert 0 < handle.report().streamed_bytes_per_step < 12 * width * width * 0.6


def test_gradients_reach_the_input_and_autocast_is_followed(device):
    layer = quantized(128, 32, device, torch.float32)
    x = random_rows(layer, 2).requires_grad_()
    layer(x).sum().backward()
    torch.testing.assert_close(x.grad, layer.weight.sum(0).expand_as(x))
    with torch.autocast(device.type, torch.bfloat16), torch.no_grad():
        assert torch.equal(layer(x), layer(x.bfloat16()))


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"bits": 3}, "bits: 3"),
        ({"group_size": 48}, "group_size: 48"),
        ({"group_size": "64"}, "group_size: '64'"),
        ({"max_multiprocessors": 0}, "max_multiprocessors: 0"),
        ({"importance": torch.ones(5)}, "each of the 128 inputs"),
        ({"importance": torch.full((128,), torch.nan)}, "no NaN"),
        ({"group_index": torch.zeros(128)}, "every group but the last 64 inputs"),
        ({"importance": torch.ones(128), "group_index": torch.ones(128)}, "not both"),
    ],
)
def test_bad_settings(settings, complaint):
    with pytest.raises(ValueError, match=complaint):
        quantized(128, 16, "cpu", **settings)


def test_bad_calls(device):
    layer = quantized(128, 16, device)
    with pytest.raises(ValueError, match=r"takes 128 inputs.*\(2, 64\)"):
        layer(torch.ones(2, 64, device=device))
    with pytest.raises(TypeError, match="takes floats"):
        layer(torch.ones(128, dtype=torch.int32, device=device))
    with pytest.raises(ValueError, match="its input on meta"):
        layer(torch.ones(128, device="meta"))
    with pytest.raises(ValueError, match="one int32"):
        layer(random_rows(layer, 2), torch.tensor(1, device=device))
    with pytest.raises(RuntimeError, match="cannot be changed in place"):
        layer.weight.mul_(2)
