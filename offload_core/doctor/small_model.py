"""Streams a small model from a file by one host route, and compares its result with the plain model's."""

from pathlib import Path

import torch

from ...system.files import unnamed_file
from ..api.offloading import offload
from ..base.scope import Scope
from ..base.sizes import format_size
from ..files.file_map import FileMap

_LAYERS, _STEPS = 12, 4


class _Model(torch.nn.Module):
    """It draws no random numbers, so the user's seed stays as it is."""

    def __init__(self, weights: torch.Tensor) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList()
        for weight in weights:
            layer = torch.nn.Linear(len(weight), len(weight), bias=False, device="meta")
            layer.weight = torch.nn.Parameter(weight, requires_grad=False)
            self.layers.append(layer)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = x + layer(x).tanh()
        return x


class SmallModel:
    def __init__(self, device: torch.device, folder: Path) -> None:
        width = 256 if device.type == "cpu" else 1024  # On a GPU a weight then spans several pages.
        generator = torch.Generator().manual_seed(0)
        values = torch.randn(_LAYERS * width + 8, width, generator=generator, dtype=torch.float32, device="cpu")
        weights, self._x = values[8:].view(_LAYERS, width, width) / width**0.5, values[:8].to(device)
        plain = _Model(weights).to(device)
        plain(self._x)  # On some cards the first product of a process differs in its last bits.
        self._expected = plain(self._x)
        with unnamed_file(folder) as file:
            file.write(weights.numpy().data)
            file.flush()
            # With a path it is mapped read-only, as a model's file is.
            self._weights = FileMap.of(file, folder / "the doctor's model").tensor(0, weights.dtype, weights.shape)

    def stream(self, route: str, may_lock: bool, scope: Scope) -> str:
        """Says which way the weights really came, since the driver may refuse a route."""
        model, device = _Model(self._weights), self._x.device
        # At the lowest priority, it takes nothing that the user's models need.
        with offload(
            model, device, vram=self._weights.nbytes // 2, priority="low", name="The doctor's model"
        ) as handle:
            host = handle._engine.host
            host.start_from(route)
            host.restrict(may_lock, overlap=True)
            for _ in range(_STEPS):
                scope.checkpoint()
                if not torch.equal(model(self._x), self._expected):
                    raise ArithmeticError("the result differs from the plain model's")
                host.finish_locking()
            streamed, taken = handle.report().streamed_bytes_per_step, host.routes_taken()
        instead = "" if taken == [route] else f", but by {' and '.join(taken)}"
        return f"equal to the plain model, with {format_size(streamed)} streamed a step{instead}"
