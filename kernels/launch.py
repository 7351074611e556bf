"""Loads compiled kernels onto a card, and launches them in torch's current stream."""

import ctypes
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver

from .nvrtc import cubin_for


class LaunchError(OSError):
    """The driver refused to load or launch a kernel."""


def _checked(reply: tuple[Any, ...]) -> Any:
    if reply[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError("The GPU is out of memory for a kernel.")
    if reply[0] != driver.CUresult.CUDA_SUCCESS:
        raise LaunchError(f"CUDA driver error {reply[0].name}")
    return reply[-1]


class Geometry(NamedTuple):
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int = 0
    clustered: bool = False  # The blocks along x form one cluster.
    starts_early: bool = False  # While the kernel before it ends. It must call `wait_for_previous_kernel`.


class Card:
    def __init__(self, index: int, cache: Path) -> None:
        properties = torch.cuda.get_device_properties(index)
        self.index = index
        self.capability: int = 10 * properties.major + properties.minor
        self.multiprocessors: int = properties.multi_processor_count
        self.context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(index))))
        self._cache = cache
        self._modules: dict[str, Any] = {}

    def kernel(self, source: str, name: str, constants: Mapping[str, int], geometry: Geometry) -> "Kernel":
        key = repr((source, constants))
        _checked(driver.cuCtxPushCurrent(self.context))
        try:
            if key not in self._modules:
                cubin = cubin_for(source, constants, self.capability, self._cache)
                self._modules[key] = _checked(driver.cuModuleLoadData(cubin))
            function = _checked(driver.cuModuleGetFunction(self._modules[key], name.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(driver.cuFuncSetAttribute(function, limit, geometry.shared_bytes))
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
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        config = self._configs.get(stream) or self._configs.setdefault(stream, self._config(stream))
        pointer = ctypes.c_char_p(arguments)
        driver.cuCtxPushCurrent(self._context)  # This thread may have none, or another card's.
        try:
            _checked(driver.cuLaunchKernelEx(config, self._function, ctypes.addressof(pointer), 0))
        finally:
            driver.cuCtxPopCurrent()

    def _config(self, stream: int) -> Any:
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
