"""The stand-in for users' cards: a CUDA stream whose kernels get only 16 of the card's multiprocessors."""

import contextlib
import functools
import math
import time
from collections.abc import Iterator
from typing import Any

import torch

MULTIPROCESSORS = 16
_PROBE_SIDE, _PROBE_RUNS = 4096, 8


class StandInError(RuntimeError):
    """The stand-in is not in force, so a time would be the whole card's."""


def enter_stand_in() -> float:
    """Make its stream current on this thread. Returns how many times as long a matrix product then takes."""
    whole_seconds = _product_seconds()
    index = torch.cuda.current_device()
    torch.cuda.set_stream(_stream(index))
    slowdown = _product_seconds() / whole_seconds
    # A few multiprocessors clock higher and share the memory with no others, so they do more than their share.
    least = math.sqrt(torch.cuda.get_device_properties(index).multi_processor_count / MULTIPROCESSORS)
    if slowdown < least:
        raise StandInError(f"A product takes {slowdown:.1f} times as long on the stand-in, and not {least:.1f}.")
    return slowdown


@contextlib.contextmanager
def on_stand_in() -> Iterator[float]:
    whole_card = torch.cuda.current_stream()
    try:
        slowdown = enter_stand_in()
        yield slowdown
        if torch.cuda.current_stream().cuda_stream != _stream(torch.cuda.current_device()).cuda_stream:
            raise StandInError("Something has made another stream current.")
    finally:
        torch.cuda.current_stream().synchronize()  # Neither stream waits for the other.
        torch.cuda.set_stream(whole_card)


def described(slowdown: float) -> str:
    return f"the stand-in of {MULTIPROCESSORS} multiprocessors, where a product takes {slowdown:.1f} times as long"


@functools.cache
def _stream(index: int) -> torch.cuda.Stream:
    """Never destroyed: torch's allocator and Spillway keep the streams that they have met."""
    from cuda.bindings import driver

    (device,) = _checked(driver.cuDeviceGet(index))
    (whole,) = _checked(driver.cuDeviceGetDevResource(device, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    groups, count, _ = _checked(driver.cuDevSmResourceSplitByCount(1, whole, 0, MULTIPROCESSORS))
    if count != 1 or groups[0].sm.smCount != MULTIPROCESSORS:
        raise StandInError(f"This card does not split off exactly {MULTIPROCESSORS} multiprocessors.")
    (description,) = _checked(driver.cuDevResourceGenerateDesc([groups[0]], 1))
    flags = int(driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM)
    (context,) = _checked(driver.cuGreenCtxCreate(description, device, flags))
    (stream,) = _checked(driver.cuGreenCtxStreamCreate(context, int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING), 0))
    return torch.cuda.ExternalStream(int(stream), device=index)


def _checked(reply: tuple[Any, ...]) -> tuple[Any, ...]:
    if int(reply[0]):
        raise StandInError(f"The driver makes no green context: {reply[0].name}")
    return reply[1:]


def _product_seconds() -> float:
    """On the current stream. The device is idle before and after."""
    matrix = torch.ones(_PROBE_SIDE, _PROBE_SIDE, dtype=torch.bfloat16, device="cuda")
    seconds = []
    for _ in range(_PROBE_RUNS):
        torch.cuda.synchronize()
        started = time.perf_counter()
        torch.nn.functional.linear(matrix, matrix)
        torch.cuda.current_stream().synchronize()
        seconds.append(time.perf_counter() - started)
    return min(seconds)
