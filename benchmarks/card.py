"""The benchmark's own process as the other program on the card: it holds all but the VRAM that a case leaves free."""

import time

import torch

_GIB = 1 << 30
_PROBE_BYTES = 256 << 20


class Card:
    def __init__(self) -> None:
        self.name = torch.cuda.get_device_name()
        self._ballast: torch.Tensor | None = None
        self._source = torch.ones(_PROBE_BYTES, dtype=torch.uint8).pin_memory()
        self._target = self._source.cuda()
        # Taken while no contender runs, so that a contender's CUDA context counts against what it is left.
        self._free_bytes = torch.cuda.mem_get_info()[0]

    def leave_free(self, gib: int | None) -> None:
        self._ballast = None
        torch.cuda.empty_cache()
        if gib is not None:
            if self._free_bytes < gib * _GIB:
                raise RuntimeError(f"This case needs {gib} GiB free, and the card has {self._free_bytes / _GIB:.1f}.")
            self._ballast = torch.empty(self._free_bytes - gib * _GIB, dtype=torch.uint8, device="cuda")

    def link_bytes_per_second(self) -> float:
        """The best of several copies from pinned memory. A shared machine's rate drifts, so ask close to the case."""
        seconds = []
        for _ in range(16):
            torch.cuda.synchronize()
            started = time.perf_counter()
            self._target.copy_(self._source, non_blocking=True)
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - started)
        return _PROBE_BYTES / min(seconds)
