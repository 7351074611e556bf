"""Encodes a model's weights once, on workers, and from then on maps the result from the cache."""

import functools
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
from ..base.layout import Layout, plain_parts, raw_bytes
from ..base.scope import UNWATCHED, Scope
from ..base.sizes import format_size
from ..files.file_digest import BLOCK_BYTES, digest_of_blocks, file_digest
from ..files.file_map import FileMap, FileSpan, files_of, locate, reading
from .base import Parts
from .cache import Contents, cached
from .cache_mending import Remake

logger = logging.getLogger(__name__)

# Mending a cached file takes its sources. They are kept for that if no more than this share of them is in RAM.
_MOST_KEPT_IN_RAM = 1 / 16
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
    contents = Contents(work.label, list(sources), job.expected_bytes, job.encode, job.remake())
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
        self._parts = [part for weight in sources.values() for part in plain_parts(weight)]
        self._files = files_of(self._parts)

    def key(self) -> str:
        """The cache key.

        It covers every byte of the sources; those in a checkpoint, by its digest and their offsets.
        """
        digest, scope = hashlib.sha256(self._work.settings.encode()), self._scope
        for name, weight in self._sources.items():
            settings = weight.__tensor_flatten__()[1] if is_traceable_wrapper_subclass(weight) else None
            digest.update(os.fsencode(repr((name, weight.dtype, Layout([weight]).parts, settings))))
        with reading(self._files):
            digests = {
                each: file_digest(each, each.path, each.watch.version, scope)
                for each in self._files
                if each.path and each.watch
            }
            blocks: list[torch.Tensor] = []
            for part in self._parts:
                span = _in_checkpoint(part)
                digest.update(repr(span and (digests[span.file_map], span.offset, part.stride())).encode())
                if span is None:
                    blocks += raw_bytes(part).split(BLOCK_BYTES)
            digest.update(digest_of_blocks(blocks, lambda block: block.cpu().numpy().data, scope))
        return digest.hexdigest()[:32]

    def remake(self) -> Remake | None:
        in_ram = sum(part.nbytes for part in self._parts if _in_checkpoint(part) is None)
        if in_ram > _MOST_KEPT_IN_RAM * sum(part.nbytes for part in self._parts):
            return None
        return functools.partial(_encoded, self._work, self._files, UNWATCHED)

    def expected_bytes(self) -> int:
        nbytes = 0
        with reading(self._files):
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
        worker_scope = Scope(self._stop_if_abandoned)
        try:
            for weight in self._sources.values():
                while waiting and len(begun) <= self._work.workers:
                    begun.append(workers.submit(_encoded, self._work, self._files, worker_scope, waiting.popleft()))
                while not wait([begun[0]], _SECONDS_BETWEEN_CANCEL_CHECKS).done:
                    self._scope.checkpoint()
                yield from begun.popleft().result().items()
                done += weight.numel()
                self._scope.advance(done, total)
        finally:
            self._abandoned.set()
            workers.shutdown(cancel_futures=True)
            backend_for(self._device).empty_cache()

    def _stop_if_abandoned(self) -> None:
        if self._abandoned.is_set():
            raise CancelledError


def _encoded(work: Work, files: set[FileMap], scope: Scope, name: str) -> Parts:
    """A source's parts, named as in the cached file."""
    with reading(files), torch.no_grad():
        parts = work.encode(name, scope)
    for file_map in files:
        file_map.leave_ram()
    return {f"{name}.{part}": tensor for part, tensor in parts.items()}


def _in_checkpoint(part: torch.Tensor) -> FileSpan | None:
    """Where the tensor lies in a read-only file. A spill file does not count, since it may be written."""
    span = locate(part)
    return span if span is not None and span.file_map.path is not None else None
