"""Finds the nodes that a running node got its model from."""

import functools
from collections.abc import Collection, Mapping
from pathlib import PureWindowsPath
from typing import Any

import folder_paths
import nodes
from comfy_execution.graph_utils import is_link
from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context

from ..choices import MODEL_TYPES, SIDE_TYPES
from ..origin import Kind

Prompt = Mapping[str, Mapping[str, Any]]
Link = tuple[str, int]  # A node's id, and the number of its output.

_LINK_TYPES = {Kind.MODEL: {"MODEL", "GUIDER"}, Kind.CLIP: {"CLIP"}, Kind.VAE: {"VAE"}}
_LINK_TYPES[Kind.SIDE] = {*SIDE_TYPES, "CONDITIONING", *_LINK_TYPES[Kind.MODEL]}  # A sampler gets them inside those.
_PASSES_ANY_TYPE = {"*", "COMFY_MATCHTYPE_V3"}


def suppliers(prompt: Prompt, node_id: str, kind: Kind, model_name: str) -> set[str]:
    """Cached nodes do not run, so they cannot say this themselves.

    Where several models meet, as in a merge or a switch, the branch whose loader names the model's file is taken.
    """

    @functools.cache
    def before(consumer: str) -> frozenset[str]:
        sources = [(link[0], type_of(prompt, link)) for link in links_of(prompt, consumer).values()]
        branches = [
            before(source) | {source}
            for source, output_type in sources
            if output_type in _LINK_TYPES[kind] or (output_type in _PASSES_ANY_TYPE and before(source))
        ]
        named = [branch for branch in branches if any(names_file(prompt[each], model_name) for each in branch)]
        return frozenset().union(*(named or branches))

    return {each for each in before(node_id) if is_ours(prompt[each])}


def files_of_the_loader() -> tuple[str, ...]:
    """The files that are named by the node that loaded the running node's model. None if there are several such."""
    context, prompt = get_executing_context(), get_progress_state().dynprompt.get_original_prompt()
    links = links_carrying(prompt, context.node_id, MODEL_TYPES) if context else []
    while len(links) == 1:
        (link,) = links
        if not (links := links_carrying(prompt, link[0], [type_of(prompt, link)])):
            return files_named_in(prompt[link[0]])
    return ()


def files_named_in(node: Mapping[str, Any]) -> tuple[str, ...]:
    names, folders = filter(_is_model_file, node.get("inputs", {}).values()), list(folder_paths.folder_names_and_paths)
    # ComfyUI cannot look up a path that starts at a drive.
    paths = (
        folder_paths.get_full_path(folder, name)
        for name in names
        if not PureWindowsPath(name).anchor
        for folder in folders
    )
    return tuple(dict.fromkeys(filter(None, paths)))


def links_carrying(prompt: Prompt, node_id: str, types: Collection[str]) -> list[Link]:
    """The outputs of these types that the node reads, directly or through switches and the like."""
    found = []
    for link in links_of(prompt, node_id).values():
        if (carried := type_of(prompt, link)) in types:
            found.append(link)
        elif carried in _PASSES_ANY_TYPE:
            found += links_carrying(prompt, link[0], types)
    return found


def links_of(prompt: Prompt, node_id: str) -> dict[str, Link]:
    """By the input's name."""
    inputs = prompt[node_id].get("inputs", {}) if node_id in prompt else {}
    return {name: (value[0], value[1]) for name, value in inputs.items() if is_link(value) and value[0] in prompt}


def output_types(node: Mapping[str, Any]) -> list[str]:
    """There are none for a node that is not installed."""
    return [str(each) for each in getattr(nodes.NODE_CLASS_MAPPINGS.get(node.get("class_type")), "RETURN_TYPES", ())]


def type_of(prompt: Prompt, link: Link) -> str:
    return dict(enumerate(output_types(prompt[link[0]]))).get(link[1], "")


def is_ours(node: Mapping[str, Any]) -> bool:
    return str(node.get("class_type")).startswith("Spillway")


def _is_model_file(value: Any) -> bool:
    suffixes = {*folder_paths.supported_pt_extensions, ".gguf"}
    return isinstance(value, str) and PureWindowsPath(value).suffix.lower() in suffixes


def names_file(node: Mapping[str, Any], model_name: str) -> bool:
    files = {PureWindowsPath(name).name for name in model_name.split(" + ")}
    return any(
        isinstance(value, str) and PureWindowsPath(value).name in files for value in node.get("inputs", {}).values()
    )
