"""The staged route taken apart: the same layers, read from the page cache, with one more overlap at each stage."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from unittest import mock

import torch

from spillway.offload_core import offload
from spillway.offload_core.files.file_map import locate
from spillway.offload_core.ram.host_memory import ROUTE_VARIABLE
from spillway.offload_core.ram.stager import READERS

Step = Callable[[torch.Tensor], torch.Tensor]


def stages(model: torch.nn.Sequential, device: torch.device) -> Iterator[tuple[str, Step]]:
    """`model` is a file-backed stack of equal linears. Only the last stage is the engine."""
    weights = [parameter.detach() for parameter in model.parameters()]
    yield "Read inline", _by_hand(weights, device, readers=0, pinned=False)
    yield "Read on workers", _by_hand(weights, device, READERS, pinned=False)
    yield "Plus pinned staging", _by_hand(weights, device, READERS, pinned=device.type == "cuda")
    with mock.patch.dict(os.environ, {ROUTE_VARIABLE: "staged"}):
        handle = offload(model, device, vram=6 * weights[0].nbytes)
    with handle:
        yield "Plus full overlap", model


def _by_hand(weights: list[torch.Tensor], device: torch.device, readers: int, pinned: bool) -> Step:
    """Each copy is on the compute stream, and the host waits for it."""
    buffers = [torch.zeros(weights[0].nbytes, dtype=torch.uint8, pin_memory=pinned) for _ in range(readers + 1)]
    workers = ThreadPoolExecutor(max(1, readers))

    def read(index: int) -> torch.Tensor:
        span, buffer = locate(weights[index]), buffers[index % len(buffers)]
        assert span is not None
        span.file_map.read_into(span.offset, buffer.numpy().data, buffer.numel())
        return buffer.view(weights[index].dtype).view(weights[index].shape)

    def step(x: torch.Tensor) -> torch.Tensor:
        coming = iter(range(len(weights)))
        ahead: deque[Future[torch.Tensor]] = deque()
        for index in range(len(weights)):
            ahead.extend(workers.submit(read, each) for each in itertools.islice(coming, readers - len(ahead)))
            weight = ahead.popleft().result() if readers else read(index)
            x = torch.nn.functional.linear(x, weight.to(device))
        return x

    return step
