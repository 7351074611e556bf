"""Encodes a model's weights once, on workers, and from then on maps the result from the cache."""

import hashlib
import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ..backends import backend_for
from ..file_map import FileMap, locate
from ..layout import Layout, plain_parts, raw_bytes
from ..scope import Scope
from ..sizes import KIB, MIB, format_size
from .base import Parts
from .cache import Contents, cached

logger = logging.getLogger(__name__)

_SAMPLE_BYTES = 4 * KIB
_HASHED_AT_ONCE = 32 * MIB
_SECONDS_BETWEEN_CANCEL_CHECKS = 0.1


class Work(NamedTuple):
    """What an encoding does to each source, which it is given by name."""

    settings: str  # All that the result depends on, beside the sources.
    activity: str  # For the log.
    label: str  # For the list of what the cache holds.
    expected_bytes: Callable[[str], int]
    encode: Callable[[str, Scope], Parts]
    workers: int


def encoded_parts(
    sources: Mapping[str, torch.Tensor], work: Work, device: torch.device, scope: Scope
) -> dict[str, dict[str, torch.Tensor]]:
    """Each source's parts, on the cached file's map."""
    job = _Job(sources, work, device, scope)
    parts: dict[str, dict[str, torch.Tensor]] = {name: {} for name in sources}
    contents = Contents(work.label, list(sources), job.expected_bytes, job.encode)
    for key, tensor in cached(job.key(), contents, scope).items():
        name, _, part = key.rpartition(".")
        parts[name][part] = tensor
    return parts


class _Job:
    def __init__(self, sources: Mapping[str, torch.Tensor], work: Work, device: torch.device, scope: Scope) -> None:
        self._sources = sources
        self._work = work
        self._device = device
        self._scope = scope
        self._abandoned = threading.Event()
        spans = (locate(part) for weight in sources.values() for part in plain_parts(weight))
        self._files: set[FileMap] = {span.file_map for span in spans if span is not None}

    def key(self) -> str:
        """A checkpoint is known by its size, its date and a sample of each tensor; other weights by all their bytes."""
        self._require_unchanged_files()
        digest = hashlib.sha256(self._work.settings.encode())
        for name, weight in self._sources.items():
            self._scope.checkpoint()
            settings = weight.__tensor_flatten__()[1] if is_traceable_wrapper_subclass(weight) else None
            digest.update(os.fsencode(repr((name, weight.dtype, Layout([weight]).parts, settings))))
            for part in plain_parts(weight):
                data, span = raw_bytes(part), locate(part)
                if span is not None and span.file_map.identity is not None:
                    digest.update(repr((span.file_map.identity, span.offset)).encode())
                    data = data[:_SAMPLE_BYTES]
                for chunk in data.split(_HASHED_AT_ONCE):
                    digest.update(chunk.cpu().numpy().data)
        return digest.hexdigest()[:32]

    def expected_bytes(self) -> int:
        self._require_unchanged_files()
        nbytes = 0
        for name in self._sources:
            self._scope.checkpoint()
            nbytes += self._work.expected_bytes(name)
        logger.info("Spillway: %s to %s. Later loads use the cache.", self._work.activity, format_size(nbytes))
        return nbytes

    def encode(self) -> Generator[tuple[str, torch.Tensor], None, None]:
        """The workers run ahead while the caller writes."""
        done, total = 0, sum(weight.numel() for weight in self._sources.values())
        waiting, workers = deque(self._sources), ThreadPoolExecutor(self._work.workers, "spillway-encode")
        begun: deque[Future[Parts]] = deque()
        try:
            for name, weight in self._sources.items():
                while waiting and len(begun) <= self._work.workers:
                    begun.append(workers.submit(self._encode_one, waiting.popleft()))
                while not wait([begun[0]], _SECONDS_BETWEEN_CANCEL_CHECKS).done:
                    self._scope.checkpoint()
                yield from ((f"{name}.{part}", tensor) for part, tensor in begun.popleft().result().items())
                done += weight.numel()
                self._scope.advance(done, total)
            self._require_unchanged_files()
        finally:
            self._abandoned.set()
            workers.shutdown(cancel_futures=True)
            backend_for(self._device).empty_cache()

    def _encode_one(self, name: str) -> Parts:
        self._require_unchanged_files()
        with torch.no_grad():
            parts = self._work.encode(name, Scope(self._stop_if_abandoned))
        for file_map in self._files:
            file_map.leave_ram()
        return parts

    def _stop_if_abandoned(self) -> None:
        if self._abandoned.is_set():
            raise CancelledError

    def _require_unchanged_files(self) -> None:
        for file_map in self._files:
            file_map.require_unchanged()
