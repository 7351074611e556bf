"""Finds the Spillway nodes that a running node got its model from."""

import functools
from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any

import nodes

from ..origin import Kind

Prompt = Mapping[str, Mapping[str, Any]]

_LINK_TYPES = {Kind.MODEL: {"MODEL", "GUIDER"}, Kind.CLIP: {"CLIP"}, Kind.VAE: {"VAE"}}
_PASSES_ANY_TYPE = {"*", "COMFY_MATCHTYPE_V3"}


def suppliers(prompt: Prompt, node_id: str, kind: Kind, model_name: str) -> set[str]:
    """Cached nodes do not run, so they cannot say this themselves.

    Where several models meet, as in a merge or a switch, the branch whose loader names the model's file is taken.
    """

    @functools.cache
    def before(consumer: str) -> frozenset[str]:
        branches = [
            before(source) | {source}
            for source, output_type in _sources(prompt, consumer)
            if output_type in _LINK_TYPES[kind] or (output_type in _PASSES_ANY_TYPE and before(source))
        ]
        named = [branch for branch in branches if any(_names_file(prompt[each], model_name) for each in branch)]
        return frozenset().union(*(named or branches))

    return {each for each in before(node_id) if prompt[each]["class_type"].startswith("Spillway")}


def _sources(prompt: Prompt, node_id: str) -> list[tuple[str, str]]:
    inputs = prompt.get(node_id, {}).get("inputs", {}).values()
    links = (value for value in inputs if isinstance(value, list) and len(value) == 2 and str(value[0]) in prompt)
    return [(source, _output_type(prompt[source]["class_type"], slot)) for source, slot in links]


def _output_type(class_type: str, slot: int) -> str:
    return str(nodes.NODE_CLASS_MAPPINGS[class_type].RETURN_TYPES[slot])


def _names_file(node: Mapping[str, Any], model_name: str) -> bool:
    files = {PureWindowsPath(name).name for name in model_name.split(" + ")}
    return any(isinstance(value, str) and PureWindowsPath(value).name in files for value in node["inputs"].values())
