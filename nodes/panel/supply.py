"""The nodes of a job through which a model reached the node that ran it."""

from typing import Any, NamedTuple

from ..comfyui.choices import ALL_MODELS_NODE
from ..comfyui.origin import Kind
from ..comfyui.running.graph import Prompt, links_of, names_file, suppliers
from ..comfyui.running.job import uses_in

BUDGET_NODE = "SpillwaySetVRAMBudget"


class Supplier(NamedTuple):
    class_type: str
    values: dict[str, Any]  # Of the inputs that are not linked.
    is_overridden: bool  # By a later node of its type.


class Supply(NamedTuple):
    kind: Kind
    nodes: dict[str, Supplier]  # Those that are ours, by id.
    loader: str | None  # None where that is not clear.

    @classmethod
    def of(cls, prompt: Prompt, node_id: str, kind: Kind, model_name: str) -> "Supply":
        found = {each: prompt[each]["class_type"] for each in sorted(suppliers(prompt, node_id, kind, model_name))}
        overridden = {
            earlier
            for later, class_type in found.items()
            for earlier in suppliers(prompt, later, kind, model_name)
            if found.get(earlier) == class_type
        }
        nodes = {
            each: Supplier(class_type, _values_of(prompt, each), each in overridden)
            for each, class_type in found.items()
            if class_type != ALL_MODELS_NODE
        }
        loaders = [use.loader for use in uses_in(prompt) if use.kind is kind and node_id in use.readers]
        loaders = [each for each in loaders if names_file(prompt[each], model_name)] or loaders
        return cls(kind, nodes, loaders[0] if len(loaders) == 1 else None)

    @property
    def budget_node(self) -> str | None:
        """The one whose sizes hold."""
        holding = (key for key, node in self.nodes.items() if node.class_type == BUDGET_NODE and not node.is_overridden)
        return next(holding, None)

    @property
    def limits_vram(self) -> bool:
        node_id = self.budget_node
        return node_id is not None and str(self.nodes[node_id].values.get("vram")).strip().lower() != "auto"


def has_stock_models(prompt: Prompt) -> bool:
    """Whether a node gets a model that has passed through none of ours."""
    return any(not suppliers(prompt, reader, use.kind, "") for use in uses_in(prompt) for reader in use.readers)


def _values_of(prompt: Prompt, node_id: str) -> dict[str, Any]:
    links = links_of(prompt, node_id)
    return {name: value for name, value in prompt[node_id]["inputs"].items() if name not in links}
