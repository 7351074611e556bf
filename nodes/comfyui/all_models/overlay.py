"""A job's graph with nodes added, that reads as the user's own wherever it is saved or shown.

ComfyUI keeps one dict for both purposes. It runs a job by looking entries up, while JSON and copies, by which a job
reaches pictures, the queue and the history, go through `items()`. So these dicts hold just what the user sent, and only
look-ups find the additions. What ComfyUI or another pack writes to them is both run and saved, as ever.
"""

from collections.abc import Mapping
from typing import Any

from ..running.graph import Link

Node = dict[str, Any]


class _PlainWhenCopied(dict[str, Any]):
    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


class OverlaidPrompt(_PlainWhenCopied):
    def __init__(self, own: Mapping[str, Node], added: Mapping[str, Node]) -> None:
        super().__init__(own)
        self._added = added

    def __missing__(self, node_id: str) -> Node:
        return self._added[node_id]

    def __contains__(self, node_id: object) -> bool:
        return super().__contains__(node_id) or node_id in self._added

    def get(self, node_id: str, default: Any = None) -> Any:
        return self[node_id] if node_id in self else default  # noqa: SIM401

    def keys(self) -> Any:
        """ComfyUI makes its cache's keys for these."""
        return dict.fromkeys([*self, *self._added]).keys()

    def copy(self) -> "OverlaidPrompt":
        """It shares the nodes, whose links lead to the additions."""
        return OverlaidPrompt(self, self._added)

    __copy__ = copy


class DivertedInputs(_PlainWhenCopied):
    def __init__(self, own: Mapping[str, Any], diversions: Mapping[str, tuple[Link, Link]]) -> None:
        """`diversions` has, by the input's name, the user's link and the one to follow in its place."""
        super().__init__(own)
        self._diversions = diversions

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        if name in self._diversions and value == list(self._diversions[name][0]):
            return list(self._diversions[name][1])
        return value
