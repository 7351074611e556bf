"""Finds where the tensors of a torch checkpoint lie in its zip file, so that they can be mapped or read like others."""

import struct
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import torch

from ...system.files import open_shared
from ..base.scope import Scope
from .checkpoint import map_file
from .unmapped import Extent, read_extents

_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of two fields that lie between it and the data.


def with_values(
    shells: Mapping[str, torch.Tensor], path: Path, mapped: bool, scope: Scope
) -> dict[str, torch.Tensor] | None:
    """Give values to `shells`, which `torch.load` made on the meta device. None means that torch must read them."""
    with open_shared(path) as file:
        places = {name: _place(shell) for name, shell in shells.items()}
        extents = sorted({place for place in places.values() if place is not None})
        if None in places.values() or not _plain_members(file).issuperset(extents):
            return None
        if mapped:
            file_map = map_file(file, path)
            runs = [file_map.tensor(offset, torch.uint8, [nbytes]) for offset, nbytes in extents]
        else:
            runs = read_extents(file, path, extents, scope)
    storages: dict[Extent | None, torch.UntypedStorage] = {
        extent: run.untyped_storage() for extent, run in zip(extents, runs, strict=True)
    }
    with torch.inference_mode(False):
        return {
            name: torch.empty(0, dtype=shell.dtype, device="cpu").set_(
                storages[places[name]], shell.storage_offset(), shell.size(), shell.stride()
            )
            for name, shell in shells.items()
        }


def _place(shell: torch.Tensor) -> Extent | None:
    """Where the tensor's storage lies in the file. Older versions of torch do not tell."""
    if shell.layout != torch.strided or shell.is_quantized or shell.is_conj() or shell.is_neg():
        return None
    storage = shell.untyped_storage()
    offset = getattr(storage, "_checkpoint_offset", None)
    return None if offset is None else Extent(offset, storage.nbytes())


def _plain_members(file: IO[bytes]) -> set[Extent]:
    """The zip's uncompressed members. torch only computes its offsets, which is wrong for a file zipped again."""
    extents = set()
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if member.filename.endswith("/byteorder") and archive.read(member) != sys.byteorder.encode():
                return set()
            if member.compress_type == zipfile.ZIP_STORED:
                file.seek(member.header_offset)
                lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
                extents.add(Extent(file.tell() + sum(lengths), member.file_size))
    return extents
