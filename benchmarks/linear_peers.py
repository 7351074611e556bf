"""One linear's product by each contender, ready to be called on weights that are never in L2."""

import importlib.util
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch

from spillway.kernels.marlin.launcher import Marlin
from spillway.kernels.marlin.packing import Format
from spillway.kernels.runtime.launch import Card
from spillway.offload_core import MarlinLinear
from spillway.offload_core.base.cache_folder import cache_folder
from spillway.offload_core.encodings.marlin import MarlinEncoding

GROUP_SIZE = 64
Product = Callable[[torch.Tensor], torch.Tensor]
_FEWEST_ROUNDS = 7
# A card that was idle lowers its clock during the first rounds, which would favour the first contender.
_FEWEST_SECONDS = 0.25
_CYCLES_TO_LAUNCH = 1_000_000  # Half a millisecond, more than any contender takes of the host.


def rotating(make: Callable[[], Product], nbytes: int) -> list[Product]:
    """Enough separate weights to fill L2 four times."""
    l2_bytes = torch.cuda.get_device_properties(0).L2_cache_size
    return [make() for _ in range(max(4, -(-4 * l2_bytes // nbytes)))]


def dense(weight: torch.Tensor) -> list[Product]:
    def make() -> Product:
        own = weight.clone()
        return lambda x: torch.nn.functional.linear(x, own)

    return rotating(make, weight.nbytes)


def ours(weight: torch.Tensor, bits: int = 4) -> list[Product]:
    linear = torch.nn.Linear(1, 1, bias=False)
    linear.weight = torch.nn.Parameter(weight, requires_grad=False)
    state = MarlinLinear.from_linear(linear, bits, GROUP_SIZE).state_dict()

    def make() -> Product:
        layer = MarlinLinear(weight.shape[1], weight.shape[0], False, bits=bits, group_size=GROUP_SIZE, device="cuda")
        layer.load_state_dict(state)
        return layer

    return rotating(make, packed_bytes(weight, bits))


def ours_as_before_hopper(weight: torch.Tensor) -> list[Product]:
    """With neither clusters nor early launches, as on RTX 30 and 40 cards."""
    kernels, packed_as = Marlin(Card(0, cache_folder() / "kernels"), overlaps_and_clusters=False), Format(4, GROUP_SIZE)

    def product(parts: dict[str, torch.Tensor]) -> Product:
        return lambda x: kernels.multiply(x, parts["codes"], parts["scales"], packed_as, len(weight), None, None, None)

    return [product(cast(MarlinLinear, layer).weight.parts) for layer in ours(weight)]


def stocks_int8(weight: torch.Tensor, bias: torch.Tensor | None = None) -> Product:
    """ComfyUI's int8 convrot, by the kernel that its layers call."""
    import comfy_kitchen
    from comfy_kitchen.tensor import TensorWiseINT8Layout

    codes, params = TensorWiseINT8Layout.quantize(weight, convrot=True, per_channel=True)
    return lambda x: cast(torch.Tensor, comfy_kitchen.int8_linear(x, codes, params.scale, bias, x.dtype, convrot=True))


def torch_int4(weight: torch.Tensor) -> list[Product]:
    """Its speed does not depend on the values, so they are random."""
    outputs, inputs = weight.shape

    def make() -> Product:
        codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device="cuda")
        packed = torch._convert_weight_to_int4pack(codes, 8)
        scales_and_zeros = torch.randn(inputs // GROUP_SIZE, outputs, 2, dtype=torch.bfloat16, device="cuda")
        return lambda x: torch._weight_int4pack_mm(x, packed, GROUP_SIZE, scales_and_zeros)

    return rotating(make, packed_bytes(weight))


def humming(weight: torch.Tensor, starts_early: bool = False) -> list[Product]:
    """Empty unless humming-kernels is installed. Its own tuning for Hopper leaves early launches off; ours has them."""
    if importlib.util.find_spec("humming") is None:
        return []
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    def make() -> Product:
        settings = {"dtype": "int4", "group_size": GROUP_SIZE}
        layer = HummingLayer(*weight.shape, weight_config=settings, torch_dtype=weight.dtype, pad_n_to_multiple=128)
        layer.cuda().load_from_unquantized(weight)
        layer.transform()

        def early(x: torch.Tensor) -> torch.Tensor:
            tuning = get_heuristics_config(layer.humming_config, len(x)) | {"use_pdl": True}
            return cast(torch.Tensor, layer(x, tuning_config=tuning))

        return early if starts_early else cast(Product, layer)

    return rotating(make, packed_bytes(weight))


def packed_bytes(weight: torch.Tensor, bits: int = 4) -> int:
    return MarlinEncoding(bits, GROUP_SIZE).encoded_bytes((weight.shape[0], weight.shape[1]))


def microseconds(
    contenders: Sequence[Sequence[Product]], x: torch.Tensor, fewest_calls: int, in_graphs: bool = True
) -> list[float]:
    """A call's median time on the card. The contenders take turns, so that all meet the same clocks."""
    batches = []
    for products in contenders:
        calls = [*products] * -(-fewest_calls // len(products))
        calls[0](x)
        batches.append(((_in_graph if in_graphs else _one_by_one)(calls, x), len(calls)))
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + _FEWEST_SECONDS
    while len(rounds) < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        rounds.append([_timed(batch) / count for batch, count in batches])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


class _Batch(NamedTuple):
    lead: Callable[[], object]  # Keeps the card busy while the calls are launched.
    launch: Callable[[], object]


def _in_graph(calls: Sequence[Product], x: torch.Tensor) -> _Batch:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        graph.capture_begin()
        for call in calls:
            call(x)
        graph.capture_end()
    return _Batch(graph.replay, graph.replay)


def _one_by_one(calls: Sequence[Product], x: torch.Tensor) -> _Batch:
    def launch() -> None:
        for call in calls:
            call(x)

    return _Batch(lambda: torch.cuda._sleep(_CYCLES_TO_LAUNCH * len(calls)), launch)


def _timed(batch: _Batch) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    batch.lead()
    start.record()
    batch.launch()
    end.record()
    end.synchronize()
    return 1000 * float(start.elapsed_time(end))
