"""Mends the damaged sectors of a cached file while its model runs, by encoding their layers again."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from ..base.errors import CheckpointError
from ..base.layout import raw_bytes
from ..files.file_map import FileMap
from ..files.file_reads import SECTOR
from ..files.unmapped import Extent

logger = logging.getLogger(__name__)

Remake = Callable[[str], Mapping[str, torch.Tensor]]  # From a layer's name to its tensors, named as in the file.


class Mender:
    """Rewrites a file's damaged sectors. Readers on any thread call it, and have the right bytes when it returns."""

    def __init__(
        self, path: Path, extents: Mapping[str, Extent], remake: Remake | None, give_up: Callable[[], None]
    ) -> None:
        self._path = path
        self._extents = extents
        self._remake = remake
        self._give_up = give_up
        self._lock = threading.Lock()
        self._mended: set[int] = set()

    def __call__(self, file_map: FileMap, damaged: list[int]) -> None:
        with self._lock:
            file_map.require_unchanged()
            damaged = [offset for offset in damaged if offset not in self._mended]  # Another reader came first.
            if not damaged:
                return
            try:
                # A new thread has none of the caller's torch modes, such as autocast.
                with ThreadPoolExecutor(1, "spillway-mend") as worker:
                    self._write(file_map, worker.submit(self._made_again, damaged).result())
            except Exception as error:
                self._give_up()
                file_map.complaint = (
                    f"{self._path} is damaged, and could not be mended: {str(error).rstrip('.')}. "
                    "It is made anew when the model is loaded again; in ComfyUI, queue the job again."
                )
                raise CheckpointError(file_map.complaint) from None
            self._mended.update(damaged)
            logger.warning("Spillway: %s was damaged, and has been mended.", self._path)

    def _made_again(self, damaged: Sequence[int]) -> dict[int, bytearray]:
        if self._remake is None:
            raise ValueError("the weights that it was made from are gone")
        sectors = {offset: bytearray(SECTOR) for offset in damaged}
        overlaps = {
            name: [offset for offset in damaged if start - SECTOR < offset < start + nbytes]
            for name, (start, nbytes) in self._extents.items()
            if start - SECTOR < damaged[-1] and damaged[0] < start + nbytes
        }
        for layer in {name.rpartition(".")[0] for name, offsets in overlaps.items() if offsets}:
            for name, tensor in self._remake(layer).items():
                data = raw_bytes(tensor).numpy().data
                for offset in overlaps.get(name, ()):
                    start = self._extents[name].offset
                    lead, part = max(0, start - offset), data[max(0, offset - start) : offset + SECTOR - start]
                    sectors[offset][lead : lead + len(part)] = part
        return sectors

    def _write(self, file_map: FileMap, sectors: Mapping[int, bytearray]) -> None:
        checksums, watch = file_map.checksums, file_map.watch
        assert checksums is not None and watch is not None
        if any(checksums.damaged(offset, memoryview(sector)) for offset, sector in sectors.items()):
            raise ValueError("encoding it again gave other bytes")  # Another device may round otherwise.
        with watch.expecting_a_write(), self._path.open("r+b") as file:
            if not file_map.is_same_file(file.fileno()):
                raise ValueError("another file has taken its place")
            for offset, sector in sectors.items():
                file.seek(offset)
                file.write(sector)
