"""The check of each set of kernels at its first use. Without a GPU, the torch references stand in for the kernels."""

import logging
import threading
from types import SimpleNamespace

import pytest
import torch
from core_support import needs_gpu

from spillway.kernels.eight_bit import reference as eight_bit
from spillway.kernels.gguf import reference as gguf
from spillway.kernels.gguf.blocks import FORMATS
from spillway.kernels.lossless import exponents
from spillway.kernels.marlin import packing
from spillway.kernels.runtime.nvrtc import CompileError
from spillway.offload_core.encodings import on_card
from spillway.offload_core.encodings.eight_bit import EightBit, few_rows_product
from spillway.offload_core.encodings.kernel_checks import KERNEL_CHECKS, DisagreementError

CPU = torch.device("cpu")
CHECKS = {check.name: check for check in KERNEL_CHECKS.values()}


def multiply(x, codes, scales, packed_as, *_):
    return x @ packing.decode(codes, scales, packed_as, x.dtype).t()


def add(source, scale, up, down, strength, target):
    target.copy_(source.to(target.dtype) + strength * (up.float() @ down.float()).to(target.dtype))


def multiply_int8(x, weight, bias, target):
    eight_bit.scale_sums(x.codes.double() @ weight.codes.double().t(), x.scales, weight.scales, bias, target)


def multiply_few_rows(x, weight, bias):
    return few_rows_product(EightBit("int8"), x, weight._asdict(), weight.codes.shape, bias)


EIGHT_BIT = {"quantize": eight_bit.quantize, "multiply_few_rows": multiply_few_rows}
SOUND = {
    "lossless": {"encode": exponents.encode, "decoder": lambda scheme, _: lambda *job: exponents.decode(scheme, *job)},
    "GGUF": {"decode": lambda data, kind, *rest: gguf.decode(data, FORMATS[kind], *rest)},
    "int4 and int8": {"decode": packing.decode, "multiply": multiply},
    "8-bit compute": EIGHT_BIT | {"multiply_int8": multiply_int8},
    "8-bit compute, on RTX 20": EIGHT_BIT | {"scale_sums": eight_bit.scale_sums},
    "LoRAs": {"add": add},
    "LoRAs in float32": {"add": lambda target, *job: add(target, None, *job, target)},
}


def spoilt(kernel):
    """One value of what it returns, or else of what it writes, is wrong."""

    def call(*arguments):
        result = kernel(*arguments)
        if callable(result):
            return spoilt(result)
        written = [each for each in arguments if isinstance(each, torch.Tensor) and each.dtype == torch.bfloat16]
        values = written[-1] if result is None else result[0] if isinstance(result, tuple) else result
        values.view(-1)[-1].mul_(2).add_(7)
        return result

    return call


def stand_in(kernels):
    return SimpleNamespace(**kernels, multiplies="multiply_int8" in kernels)


@pytest.mark.parametrize("name", {**CHECKS, **SOUND})
def test_a_check_passes_right_kernels_and_finds_each_wrong_one(name):
    check = CHECKS[name.partition(",")[0]]
    check.run(stand_in(SOUND[name]), CPU)
    for key, kernel in SOUND[name].items():
        with pytest.raises(DisagreementError):
            check.run(stand_in(SOUND[name] | {key: spoilt(kernel)}), CPU)


@pytest.mark.parametrize("fault", [None, "gave a wrong result", "did not compile", "out of memory"])
def test_kernels_are_checked_once_and_the_log_says_why_torch_serves(monkeypatch, caplog, fault):
    threads, errors = [], {"did not compile": CompileError, "out of memory": torch.OutOfMemoryError}

    def decode(*job):
        threads.append(threading.current_thread())
        if fault in errors:
            raise errors.pop(fault)(fault)
        return (spoilt if fault == "gave a wrong result" else lambda sound: sound)(SOUND["GGUF"]["decode"])(*job)

    def launcher(card):
        return stand_in({"decode": decode})

    monkeypatch.setattr(on_card, "Card", lambda *_: None)
    monkeypatch.setattr(on_card, "is_nvidia", lambda _: True)
    monkeypatch.setitem(KERNEL_CHECKS, launcher, CHECKS["GGUF"])
    if fault == "out of memory":
        with pytest.raises(torch.OutOfMemoryError):
            on_card.kernels_or_none(launcher, "weights", CPU)
    with caplog.at_level(logging.WARNING), torch.device("meta"):
        first = on_card.kernels_or_none(launcher, "weights", CPU)
        calls = len(threads)
        assert on_card.kernels_or_none(launcher, "weights", CPU) is first
    assert len(threads) == calls > 0
    assert (first is None) == (fault in ("gave a wrong result", "did not compile"))
    assert [fault in record.getMessage() for record in caplog.records] == [True] * (first is None)


@needs_gpu
@pytest.mark.parametrize("launcher", KERNEL_CHECKS, ids=lambda launcher: launcher.__name__)
def test_the_real_kernels_pass(launcher):
    assert isinstance(on_card.checked_kernels(launcher, torch.device("cuda", 0)), launcher)


@needs_gpu
def test_a_first_use_leaves_a_graphs_capture_whole():
    values, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        on_card.checked_kernels(next(iter(KERNEL_CHECKS)), values.device)
        values += 1
    graph.replay()
    assert values.tolist() == [2] * 4
