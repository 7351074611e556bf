"""Loads compiled kernels onto a card, and launches them in torch's current stream."""

import ctypes
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .nvrtc import cubin_for

_SUCCESS, _OUT_OF_MEMORY = 0, 2  # Values of CUresult.


class DriverError(OSError):
    """A call into the CUDA driver failed."""


@functools.cache
def _driver() -> Any:
    """Imported late, since only machines with an NVIDIA card have it."""
    from cuda.bindings import driver

    return driver


def checked(reply: tuple[Any, ...]) -> Any:
    """The result in a reply from cuda-bindings, which starts with the call's status."""
    if reply[0] == _SUCCESS:
        return reply[-1]
    if reply[0] == _OUT_OF_MEMORY:
        raise torch.OutOfMemoryError("The GPU is out of memory.")
    raise DriverError(f"CUDA driver error {reply[0].name}")


class Geometry(NamedTuple):
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int = 0
    clustered: bool = False  # The blocks along x form one cluster.
    starts_early: bool = False  # While the kernel before it ends. It must call `wait_for_previous_kernel`.


class Card:
    def __init__(self, index: int, cache: Path) -> None:
        driver, properties = _driver(), torch.cuda.get_device_properties(index)
        self.index = index
        self.capability: int = 10 * properties.major + properties.minor
        self.multiprocessors: int = properties.multi_processor_count
        self.context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(index))))
        self._cache = cache
        self._modules: dict[str, Any] = {}

    def kernel(self, source: str, name: str, constants: Mapping[str, int | str], geometry: Geometry) -> "Kernel":
        driver, key = _driver(), repr((source, constants))
        checked(driver.cuCtxPushCurrent(self.context))
        try:
            if key not in self._modules:
                cubin = cubin_for(source, constants, self.capability, self._cache)
                self._modules[key] = checked(driver.cuModuleLoadData(cubin))
            function = checked(driver.cuModuleGetFunction(self._modules[key], name.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(function, limit, geometry.shared_bytes))
        finally:
            driver.cuCtxPopCurrent()
        return Kernel(self, function, geometry)


class Kernel:
    """A function with its geometry. It takes one struct, since each further argument would cost host time."""

    def __init__(self, card: Card, function: Any, geometry: Geometry) -> None:
        self._index, self._context = card.index, card.context
        self._function = function
        self._geometry = geometry
        self._configs: dict[int, Any] = {}

    def __call__(self, arguments: bytes) -> None:
        driver, stream = _driver(), torch._C._cuda_getCurrentRawStream(self._index)
        config = self._configs.get(stream) or self._configs.setdefault(stream, self._config(stream))
        pointer = ctypes.c_char_p(arguments)
        driver.cuCtxPushCurrent(self._context)  # This thread may have none, or another card's.
        try:
            checked(driver.cuLaunchKernelEx(config, self._function, ctypes.addressof(pointer), 0))
        finally:
            driver.cuCtxPopCurrent()

    def _config(self, stream: int) -> Any:
        driver = _driver()
        geometry, config, attributes = self._geometry, driver.CUlaunchConfig(), []
        config.gridDimX, config.gridDimY, config.gridDimZ = geometry.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = geometry.threads, 1, 1
        config.sharedMemBytes, config.hStream = geometry.shared_bytes, driver.CUstream(stream)
        if geometry.clustered:
            attributes.append(attribute := driver.CUlaunchAttribute())
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            cluster = attribute.value.clusterDim
            cluster.x, cluster.y, cluster.z = geometry.grid[0], 1, 1
        if geometry.starts_early:
            attributes.append(attribute := driver.CUlaunchAttribute())
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = attributes, len(attributes)
        return config
