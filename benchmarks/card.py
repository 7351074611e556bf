"""The benchmark's own process as the other program on the card: it holds all but the VRAM that a case leaves free."""

import time

import torch

_GIB = 1 << 30


class Card:
    def __init__(self) -> None:
        self.name = torch.cuda.get_device_name()
        self._ballast: torch.Tensor | None = None
        self.link_bytes_per_second = _measure_link()
        torch.cuda.empty_cache()
        # Taken while no contender runs, so that a contender's CUDA context counts against what it is left.
        self._free_bytes = torch.cuda.mem_get_info()[0]

    def leave_free(self, gib: int | None) -> None:
        self._ballast = None
        torch.cuda.empty_cache()
        if gib is not None:
            if self._free_bytes < gib * _GIB:
                raise RuntimeError(f"This case needs {gib} GiB free, and the card has {self._free_bytes / _GIB:.1f}.")
            self._ballast = torch.empty(self._free_bytes - gib * _GIB, dtype=torch.uint8, device="cuda")


def _measure_link() -> float:
    """The best of several large copies from pinned memory."""
    source = torch.ones(_GIB, dtype=torch.uint8).pin_memory()
    target = torch.empty_like(source, device="cuda")
    seconds = []
    for _ in range(8):
        torch.cuda.synchronize()
        started = time.perf_counter()
        target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return _GIB / min(seconds)
