"""A workflow in ComfyUI's API format, and the columns that name its inputs."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .work import BatchError, Value

Nodes = dict[str, dict[str, Any]]

_LARGEST_BYTES = 64 << 20
_EXPORT = "In ComfyUI, save it with File > Export (API)."


class Target(NamedTuple):
    node: str
    input: str

    def __str__(self) -> str:
        return f"{self.node}.{self.input}"


class Workflow:
    def __init__(self, nodes: Nodes) -> None:
        self.nodes = nodes
        targets = (Target(key, name) for key, node in nodes.items() for name in node["inputs"])
        self.targets = {str(target): target for target in targets}
        self.settable = [column for column in self.targets if not isinstance(self.value(column), list)]

    def column(self, name: str) -> str:
        """The column as the workflow spells it."""
        wanted = name.strip()
        alike = [each for each in self.targets if each.casefold() == wanted.casefold()]
        if wanted not in alike and len(alike) != 1:
            raise self.unknown(wanted)
        column = wanted if wanted in alike else alike[0]
        if isinstance(link := self.value(column), list):
            raise BatchError(f"The column {column!r} is wired to node {link[0]}. Name an input of that node instead.")
        return column

    def value(self, column: str) -> Any:
        node, name = self.targets[column]
        return self.nodes[node]["inputs"][name]

    def with_values(self, values: Mapping[str, Value]) -> Nodes:
        nodes = copy.deepcopy(self.nodes)
        for column, value in values.items():
            node, name = self.targets[column]
            nodes[node]["inputs"][name] = value
        return nodes

    def unknown(self, name: str) -> BatchError:
        settable = self.settable
        of_node = [column for column in settable if self.targets[column].node == name.partition(".")[0]]
        of_name = [column for column in settable if self.targets[column].input == name.rpartition(".")[2].casefold()]
        return BatchError(
            f"The column {name[:80]!r} names no input of the workflow. A column is a node's id, a dot and an input: "
            f"{', '.join((of_node + of_name or settable)[:20])}. For notes, use a name such as 'remarks'."
        )


def read_workflow(path: Path) -> Workflow:
    with path.open("rb") as file:
        saved = file.read(_LARGEST_BYTES + 1)  # A pipe has no size to ask for.
    if len(saved) > _LARGEST_BYTES:
        raise BatchError(f"{path} is over {_LARGEST_BYTES >> 20} MB, too large for a workflow. {_EXPORT}")
    try:
        content = json.loads(saved)
    except (ValueError, RecursionError) as error:
        raise BatchError(f"{path} is not JSON: {error}. {_EXPORT}") from None
    match content:
        case {"nodes": list()}:
            raise BatchError(f"{path} is in the page's format, not the API's. {_EXPORT}")
        case {"prompt": dict(inner)} if not _is_node(inner):  # The body of a request to /prompt.
            content = inner
    if not (content and isinstance(content, dict)):
        raise BatchError(f"{path} holds no nodes. {_EXPORT}")
    for key, node in content.items():
        if not _is_node(node):
            raise BatchError(f"In {path}, {key!r} has no class_type and inputs. Is its pack installed? {_EXPORT}")
    return Workflow(content)


def _is_node(node: Any) -> bool:
    return isinstance(node, dict) and isinstance(node.get("class_type"), str) and isinstance(node.get("inputs"), dict)
