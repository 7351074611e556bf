"""A row's three stages: read its pictures, run it, encode what it made. Each passes on a row that has failed."""

import functools
import hashlib
import io
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..nodes.comfyui.batch.embedded import Embedded, JobFailedError
from ..system.files import patiently
from .sources import fingerprints
from .values import typed
from .work import BatchError, Output, Row, RowError
from .workflow import Nodes, Workflow

_PNG_LEVEL = 4  # Save Image's.
_MOST_TEXTS_REMEMBERED = 4096


@dataclass(frozen=True)
class Setup:
    workflow: Workflow
    columns: frozenset[str]
    comfyui: Path
    flags: Sequence[str]

    @property
    def picture_columns(self) -> set[str]:
        loaders = (key for key, node in self.workflow.nodes.items() if node["class_type"] == "LoadImage")
        return {f"{key}.image" for key in loaders} & self.columns


def start_comfyui(folder: Path, flags: Sequence[str], only_core_nodes: bool = False) -> Embedded:
    try:
        return Embedded(folder, flags, only_core_nodes)
    except Exception as error:
        advice = " Run the batch with ComfyUI's own Python." if isinstance(error, ImportError) else ""
        raise BatchError(f"ComfyUI in {folder} did not start: {error}.{advice}") from error


def read_pictures(setup: Setup, row: Row) -> Row:
    """Call in a process that has started ComfyUI."""
    from ..nodes.comfyui.batch.row_nodes import find_picture, load_picture

    for column in sorted(setup.picture_columns & row.values.keys()) if row.error is None else ():
        name = str(row.values[column]).strip()
        try:
            row.sources |= fingerprints([find_picture(name)])
            arrays = load_picture(name)
        except Exception as error:  # Each decoder has errors of its own.
            row.error, row.pictures = f"{column}: {name[:200]!r} cannot be read: {error}", {}
            break
        digest = hashlib.sha256()
        for array in arrays:
            digest.update(repr(array.shape).encode() + array.tobytes())
        row.pictures[setup.workflow.targets[column].node] = digest.hexdigest(), arrays
    return row


class Runner:
    """Keeps one ComfyUI, and so its models, from row to row."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._comfyui = start_comfyui(setup.comfyui, setup.flags)
        from ..nodes.comfyui.batch import row_nodes as batch_nodes

        self._host = batch_nodes
        self._exchange = batch_nodes.Exchange()
        # ComfyUI goes on with a model that it has loaded, so a file's first fingerprint is the one that holds.
        self._sources_named = functools.lru_cache(_MOST_TEXTS_REMEMBERED)(
            lambda text: fingerprints(batch_nodes.files_named(text))
        )

    def __call__(self, row: Row) -> Row:
        try:
            if row.error is None:
                self._run(row)
        except RowError as error:
            row.error = str(error)
        except JobFailedError as error:
            row.error, row.stops_batch = str(error), self._is_beyond_rows(error)
        finally:
            row.pictures = {}
            self._exchange.clear()
            patiently(shutil.rmtree, self._comfyui.output)
            patiently(os.mkdir, self._comfyui.output)
        return row

    def _run(self, row: Row) -> None:
        as_saved = self._with_values(row)
        prompt: Nodes = json.loads(json.dumps(as_saved))
        for key, (token, arrays) in row.pictures.items():
            prompt[key] = {"class_type": self._host.GIVE, "inputs": {"token": token}}
            self._exchange.given[token] = arrays
        for key in as_saved.keys() - row.pictures.keys():
            for text in (value for value in as_saved[key]["inputs"].values() if isinstance(value, str)):
                row.sources |= self._sources_named(text)
        self._redirect_saving(prompt)
        row.seconds = self._comfyui.run(prompt, as_saved)
        row.outputs = list(self._outputs())
        row.metadata = json.dumps(as_saved) if self._host.saves_metadata() else None
        if not row.outputs:
            raise RowError("The workflow saved nothing. End it with a node such as Save Image.")

    def _with_values(self, row: Row) -> Nodes:
        workflow, values = self._setup.workflow, {}
        for column, cell in row.values.items():
            key, name = workflow.targets[column]
            # Load Image's choices are a listing of the whole input folder.
            declared = (
                None if key in row.pictures else self._host.declared_type(workflow.nodes[key]["class_type"], name)
            )
            try:
                values[column] = typed(cell, declared, workflow.value(column))
            except RowError as error:
                raise RowError(f"{column}: {error}") from None
        return workflow.with_values(values)

    def _redirect_saving(self, prompt: Nodes) -> None:
        """A row's prefix never reaches a node, which would make a path of it."""
        for place, (key, node) in enumerate(list(prompt.items())):
            inputs, token = node["inputs"], f"{place:06}-{uuid.uuid4().hex}"
            if (prefix := inputs.get("filename_prefix")) is None:
                continue
            if isinstance(prefix, list):
                wired = {"filename_prefix": prefix, "token": token}
                prompt[f"{key}.filename_prefix"] = {"class_type": self._host.REDIRECT, "inputs": wired}
                inputs["filename_prefix"] = [f"{key}.filename_prefix", 0]
            else:
                inputs["filename_prefix"] = self._exchange.redirect(str(prefix), token)
            if node["class_type"] == "SaveImage":
                node["class_type"] = self._host.TAKE

    def _outputs(self) -> Iterator[Output]:
        """Pictures and then files, each in the order of the workflow's nodes."""
        prefixes, top = self._exchange.prefixes, self._comfyui.output
        for folder, pixels in sorted(self._exchange.taken, key=lambda taken: taken[0]):
            yield Output(prefixes[folder], ".png", pixels)
        files = {path: path.relative_to(top).parts[0] for path in top.rglob("*") if path.is_file()}
        for path in sorted(files, key=lambda path: (files[path] not in prefixes, path)):
            yield Output(prefixes.get(files[path], path.stem), path.suffix, path.read_bytes())

    def _is_beyond_rows(self, error: JobFailedError) -> bool:
        """Whether ComfyUI refused a node that no column touches, and so would refuse every row."""
        touched = {self._setup.workflow.targets[column].node for column in self._setup.columns}
        return error.refused is not None and not (error.refused and error.refused <= touched)


def encode(row: Row) -> Row:
    from PIL import Image, PngImagePlugin

    notes = PngImagePlugin.PngInfo()
    if row.metadata is not None:
        notes.add_text("prompt", row.metadata)
    for output in (output for output in row.outputs if not isinstance(output.content, bytes)):
        file = io.BytesIO()
        try:
            Image.fromarray(output.content).save(file, "PNG", pnginfo=notes, compress_level=_PNG_LEVEL)
        except (TypeError, ValueError) as error:
            row.error, row.outputs = f"An image of shape {output.content.shape} cannot be a PNG: {error}", []
            break
        output.content = file.getvalue()
    return row
