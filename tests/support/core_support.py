"""A plain torch model for the core's tests, and ways to disturb the two streams."""

import copy
import random
import time

import pytest
import torch

from spillway.offload_core import Scope
from spillway.offload_core.backends import backend_for

needs_nvrtc = pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch, for its NVRTC")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def jobs_for(capability, jobs):
    """Without a GPU, the architectures from sm_80 on share a kernel's variants: each compiles every fifth."""
    turn = (75, 80, 86, 89, 90, 120).index(capability) % 5
    return jobs if torch.cuda.is_available() else jobs[turn::5]


class Block(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = torch.nn.LayerNorm(width)
        self.down = torch.nn.Linear(2 * width, width)  # Declared out of running order, as in real models.
        self.up = torch.nn.Linear(width, 2 * width)
        self.mix = torch.nn.Linear(width, width)

    def forward(self, x):
        return x + self.mix(self.down(torch.nn.functional.gelu(self.up(self.norm(x)))))


class Stack(torch.nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.width = width
        self.blocks = torch.nn.ModuleList(Block(width) for _ in range(depth))
        self.register_buffer("gain", torch.rand(width))

    def forward(self, x, only=None):
        for index in range(len(self.blocks)) if only is None else only:
            x = self.blocks[index](x)
        return x * self.gain


def make_stack(device, depth=8, seed=0, cpu_width=128):
    """Returns the model on the CPU, a fully resident twin, and an input. A GPU's weights span several pages."""
    torch.manual_seed(seed)
    model = Stack(1024 if device.type == "cuda" else cpu_width, depth).eval().requires_grad_(False)
    return model, copy.deepcopy(model).to(device), torch.randn(2, 16, model.width).to(device)


def size_of(model):
    return sum(tensor.nbytes for tensor in model.state_dict().values())


class CancelledError(BaseException):
    pass


def cancelling_at(count):
    calls = iter(range(count))

    def check():
        if next(calls, None) is None:
            raise CancelledError

    return Scope(check)


def stall_compute(device, seconds):
    if device.type == "cuda":
        torch.cuda._sleep(int(seconds * 1.5e9))
    else:
        time.sleep(seconds)


def delay_compute_at_random(model, device, seed=0):
    """Stall between a weight's arrival and its use, where an early copy would overwrite it."""
    chance = random.Random(seed)

    def delayed(forward):
        def call(*args, **kwargs):
            if chance.random() < 0.3:
                stall_compute(device, chance.random() * 0.001)
            return forward(*args, **kwargs)

        return call

    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.forward = delayed(module.forward)


def delay_copies(monkeypatch, device, seconds=0.002):
    backend = backend_for(device)
    copy_now = backend.copy

    def copy_late(*args, **kwargs):
        if device.type == "cuda":
            with torch.cuda.stream(backend.copy_stream):
                stall_compute(device, seconds)
        else:
            backend.copy_stream.submit(time.sleep, seconds)
        return copy_now(*args, **kwargs)

    monkeypatch.setattr(backend, "copy", copy_late)


def count_copies(monkeypatch, device):
    """Returns a list that gets the size of every copy."""
    backend, sizes = backend_for(device), []
    copy_now = backend.copy

    def counted(target, pieces, *args, **kwargs):
        sizes.append(sum(piece.data.numel() for piece in pieces))
        return copy_now(target, pieces, *args, **kwargs)

    monkeypatch.setattr(backend, "copy", counted)
    return sizes
