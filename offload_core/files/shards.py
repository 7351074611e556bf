"""Opens a model that is split into several safetensors files, by their index."""

import re
from collections.abc import Callable
from pathlib import Path, PureWindowsPath

from ...system.files import reachable
from ..base.errors import CheckpointError
from ..base.sizes import format_size
from .checkpoint import LARGEST_HEADER, Checkpoint, open_checkpoint, parsed_json
from .file_map import changed_error
from .file_versions import file_version

INDEX_SUFFIX = ".index.json"
_SHARD_NAME = re.compile(r".*-\d+-of-(\d+)(\.\w+)?\.safetensors", re.IGNORECASE)


def is_index(path: Path) -> bool:
    return path.name.lower().endswith(INDEX_SUFFIX)


def whole_of(path: Path) -> Path:
    """The index that lists this file, if it is a shard. Alone, a shard would load as a model with holes."""
    match = _SHARD_NAME.fullmatch(path.name)
    if match is None or int(match[1]) == 1:
        return path
    for index in sorted(filter(is_index, _files_beside(path))):
        if path.name in _read_index(index).values():
            return index
    raise CheckpointError(
        f"{path} is one of {int(match[1])} shards, and no {INDEX_SUFFIX} file beside it lists it. "
        "Download the index and all the shards into that folder."
    )


def open_shards(index: Path, open_shard: Callable[[Path], Checkpoint] = open_checkpoint) -> Checkpoint:
    """Open every shard. Each tensor comes from the shard that the index names."""
    homes = _read_index(index)
    names = list(dict.fromkeys(homes.values()))
    present = {path.name for path in _files_beside(index)}
    if missing := [name for name in names if name not in present]:
        raise CheckpointError(f"{index} lists {len(names)} shards, and its folder lacks {', '.join(missing)}.")
    versions = {name: file_version(index.parent / name) for name in names}
    shards = {name: open_shard(index.parent / name) for name in names}
    for name in names:  # Or a download under way could leave the first shards old and the last ones new.
        if file_version(index.parent / name) != versions[name]:
            raise changed_error(index.parent / name)
    for key, name in homes.items():
        if key not in shards[name].tensors:
            raise CheckpointError(
                f"{index} puts {key!r:.200} in {name}, which lacks it. They are from different downloads."
            )
    metadata = {key: value for shard in shards.values() for key, value in (shard.metadata or {}).items()}
    return Checkpoint({key: shards[name].tensors[key] for key, name in homes.items()}, metadata or None)


def _files_beside(path: Path) -> list[Path]:
    beside = (path.parent / each.name for each in reachable(path).parent.iterdir())
    return [each for each in beside if reachable(each).is_file()]


def _read_index(index: Path) -> dict[str, str]:
    if reachable(index).stat().st_size > LARGEST_HEADER:
        raise CheckpointError(f"{index} is too large for an index. The limit is {format_size(LARGEST_HEADER)}.")
    try:
        contents = parsed_json(reachable(index).read_bytes())
    except ValueError as error:
        raise CheckpointError(f"{index} is not JSON ({error}). Download it again, from the file's own link.") from None
    homes = contents.get("weight_map") if isinstance(contents, dict) else None
    if not (homes and isinstance(homes, dict)):
        raise CheckpointError(f"{index} is not an index of shards: it has no weight_map that names any tensor.")
    for name in homes.values():
        # Windows' rules are the stricter: both slashes and drives separate there.
        if not (isinstance(name, str) and name.isprintable() and PureWindowsPath(name).name == name):
            raise CheckpointError(
                f"{index} names the shard {name!r:.200}. A shard must be a file in the index's own folder."
            )
    return homes
