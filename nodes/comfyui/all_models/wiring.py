"""Puts a node of ours after each model that a job loads."""

from collections.abc import Mapping
from typing import Any

import nodes
from comfy_execution.graph import get_input_info
from comfy_execution.validation import validate_node_input

from ..choices import ALL_MODELS_NODE, MODEL_TYPES
from ..running.graph import Link, Prompt, is_ours, links_carrying, links_of, output_types, type_of
from .overlay import DivertedInputs, Node, OverlaidPrompt

_WHAT_TRAINING_GIVES = "LORA_MODEL"


def with_all_models(prompt: Mapping[str, Node]) -> OverlaidPrompt:
    """The prompt itself is left as it is.

    An added node has nothing but its link to tell it apart, so ComfyUI's cache finds it again in any job.
    """
    own, added, trained = dict(prompt), {}, _trained_models(prompt)
    for node_id, node in prompt.items():
        diversions = {}
        for name, link in links_of(prompt, node_id).items():
            if _is_newly_loaded(prompt, link) and not is_ours(node) and _accepts(node, name, type_of(prompt, link)):
                added_id = f"{link[0]}.spillway.{link[1]}"
                added[added_id] = {
                    "class_type": ALL_MODELS_NODE,
                    "inputs": {"model": list(link), "trained": link in trained},
                }
                diversions[name] = link, (added_id, 0)
        if diversions:
            own[node_id] = {**node, "inputs": DivertedInputs(node["inputs"], diversions)}
    return OverlaidPrompt(own, added)


def _is_newly_loaded(prompt: Prompt, link: Link) -> bool:
    """Whether a model comes out that did not go in. That finds any pack's loader."""
    carried = type_of(prompt, link)
    return carried in MODEL_TYPES and not is_ours(prompt[link[0]]) and not links_carrying(prompt, link[0], [carried])


def _accepts(node: Mapping[str, Any], name: str, carried: str) -> bool:
    """A link of the wrong type stays, for ComfyUI to refuse. Our node's output would pass for any."""
    node_class = nodes.NODE_CLASS_MAPPINGS.get(node.get("class_type"))
    wanted = node_class and get_input_info(node_class, name)[0]
    return wanted is None or bool(validate_node_input(carried, wanted))


def _trained_models(prompt: Prompt) -> set[Link]:
    found: set[Link] = set()
    readers = [node_id for node_id, node in prompt.items() if _WHAT_TRAINING_GIVES in output_types(node)]
    while readers:
        new = set(links_carrying(prompt, readers.pop(), ["MODEL"])) - found
        found |= new
        readers += [source for source, _ in new]
    return found
