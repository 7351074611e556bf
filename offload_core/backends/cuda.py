"""An NVIDIA GPU through the driver: virtual memory, registered host pages and direct copies."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from cuda.bindings import driver

from ...kernels.runtime.launch import DriverError, checked
from ...system.native_calls import Call
from ..base.sizes import MIB
from .address_space import AddressSpace, page_size, paged_or_plain
from .base import Piece
from .torch_cuda import REGISTER_PORTABLE, TorchCudaBackend, register_flags

_LARGEST_PAGE = 32 * MIB
_REGISTER_DEVICE_MAP = 0x02
_DRIVER_INTERFACE = 12000  # CUDA 12.0's.


@contextlib.contextmanager
def _current(context: Any) -> Iterator[None]:
    """Workers and finalizers run on threads that have no CUDA context, or another device's."""
    checked(driver.cuCtxPushCurrent(context))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


class CudaReservation:
    def __init__(self, backend: "CudaBackend", nbytes: int) -> None:
        self._backend = backend
        self._mapped: dict[int, int] = {}
        with _current(backend.context):
            status, address = driver.cuMemAddressReserve(nbytes, 0, 0, 0)
        if status != driver.CUresult.CUDA_SUCCESS:
            raise DriverError(status.name)
        self._address = int(address)
        weakref.finalize(self, _free, backend.context, self._address, nbytes, self._mapped).atexit = False

    def map(self, offset: int, nbytes: int) -> None:
        address = self._address + offset
        with _current(self._backend.context):
            pages = checked(driver.cuMemCreate(nbytes, self._backend.page_properties, 0))
            try:
                checked(driver.cuMemMap(address, nbytes, 0, pages, 0))
            finally:
                driver.cuMemRelease(pages)  # The mapping now keeps the pages, and unmapping frees them.
            try:
                checked(driver.cuMemSetAccess(address, nbytes, [self._backend.page_access], 1))
            except BaseException:
                driver.cuMemUnmap(address, nbytes)
                raise
        self._mapped[address] = nbytes

    def unmap(self, offset: int, nbytes: int) -> None:
        with _current(self._backend.context):
            checked(driver.cuMemUnmap(self._address + offset, nbytes))
        del self._mapped[self._address + offset]

    def view(self, offset: int, nbytes: int) -> torch.Tensor:
        return _bytes_at(self._address + offset, nbytes, self._backend.device, owner=self)


class _MappedHostPages:
    def __init__(self, context: Any, pages: torch.Tensor) -> None:
        with _current(context):
            checked(driver.cuMemHostRegister(pages.data_ptr(), pages.numel(), REGISTER_PORTABLE | _REGISTER_DEVICE_MAP))
            weakref.finalize(self, _unmap_host, context, pages).atexit = False
            # On Windows this is not the host's address.
            self.address = int(checked(driver.cuMemHostGetDevicePointer(pages.data_ptr(), 0)))


def _unmap_host(context: Any, pages: torch.Tensor) -> None:
    with _current(context):
        driver.cuCtxSynchronize()
        driver.cuMemHostUnregister(pages.data_ptr())


def _bytes_at(address: int, nbytes: int, device: torch.device, owner: object) -> torch.Tensor:
    interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface, owner=owner), device=device)


def _free(context: Any, address: int, nbytes: int, mapped: dict[int, int]) -> None:
    with _current(context):
        if mapped:
            driver.cuCtxSynchronize()
        for page, page_bytes in mapped.items():
            driver.cuMemUnmap(page, page_bytes)
        driver.cuMemAddressFree(address, nbytes)


class CudaBackend(TorchCudaBackend):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        checked(driver.cuInit(0))
        card = checked(driver.cuDeviceGet(device.index))
        supported = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
        self._has_virtual_memory = bool(checked(driver.cuDeviceGetAttribute(supported, card)))
        self._copy_stream_handle = driver.CUstream(self.copy_stream.cuda_stream)
        self.context = checked(driver.cuDevicePrimaryCtxRetain(card))
        set_current, self._await_event = (
            int(checked(driver.cuGetProcAddress(name, _DRIVER_INTERFACE, 0)[:2]))
            for name in (b"cuCtxSetCurrent", b"cuEventSynchronize")
        )
        self._make_current = Call(set_current, (int(self.context),))
        self.page_properties = driver.CUmemAllocationProp()
        self.page_properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self.page_access = driver.CUmemAccessDesc()
        self.page_access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self.page_properties.location, self.page_access.location):
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = device.index

    def page_bytes(self, nbytes: int) -> int:
        if not self._has_virtual_memory:
            return super().page_bytes(nbytes)
        minimum = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        granularity = checked(driver.cuMemGetAllocationGranularity(self.page_properties, minimum))
        return page_size(nbytes, granularity, _LARGEST_PAGE)

    def reserve(self, nbytes: int, page_bytes: int) -> AddressSpace:
        plain = super().reserve(nbytes, page_bytes)
        if not self._has_virtual_memory:
            return plain
        return paged_or_plain(lambda rounded: CudaReservation(self, rounded), nbytes, page_bytes, self.paged, plain)

    def register(self, address: int, nbytes: int, read_only: bool) -> bool:
        # Unlike the runtime's call, a refusal here leaves no error behind for torch to trip on.
        with _current(self.context):
            (status,) = driver.cuMemHostRegister(address, nbytes, register_flags(read_only))
        return bool(status == driver.CUresult.CUDA_SUCCESS)

    def unregister(self, address: int) -> None:
        with _current(self.context):
            driver.cuStreamSynchronize(self._copy_stream_handle)
            driver.cuMemHostUnregister(address)

    def view_of_host(self, pages: torch.Tensor) -> torch.Tensor:
        mapped = _MappedHostPages(self.context, pages)
        return _bytes_at(mapped.address, pages.numel(), self.device, owner=mapped)

    # Every layer calls these, so they skip torch's wrappers.
    push_range = staticmethod(torch._C._nvtx.rangePushA)
    pop_range = staticmethod(torch._C._nvtx.rangePop)

    def _calls_to_await(self, event: torch.cuda.Event) -> Sequence[Call]:
        return self._make_current, Call(self._await_event, (event.cuda_event,), event)

    def _enqueue_copy(self, target: torch.Tensor, pieces: Sequence[Piece]) -> None:
        base = target.data_ptr()
        for offset, data in pieces:
            checked(driver.cuMemcpyHtoDAsync(base + offset, data.data_ptr(), data.numel(), self._copy_stream_handle))
