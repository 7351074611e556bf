"""The pack, as ComfyUI loads it.

Until `shortcoming` has been asked, nothing that needs ComfyUI's private API may be imported. So the nodes, too, import
what they run only when they run.
"""

import logging
from typing import NoReturn

from comfy_api.latest import ComfyExtension, io
from server import PromptServer

from ..offload_core.facade import sweep_leftovers
from .comfyui.required import shortcoming
from .definitions.all_models import AllModels
from .definitions.load_checkpoint import LoadCheckpointWithOffload
from .definitions.load_clip import LoadCLIPWithOffload
from .definitions.load_with_offload import LoadWithOffload
from .definitions.prioritize_model import PrioritizeModel
from .definitions.set_vram_budget import SetVRAMBudget
from .log_streams import escape_what_cannot_be_written

logger = logging.getLogger(__name__)


class SpillwayExtension(ComfyExtension):
    def __init__(self) -> None:
        self._shortcoming = shortcoming()

    async def on_load(self) -> None:
        if self._shortcoming:
            logger.warning("%s Until then its nodes do not run.", self._shortcoming)
            return
        from .panel.routes import add_routes
        from .preferences import Preferences, preferences_path
        from .prompt_handler import SpillwayPromptHandler

        escape_what_cannot_be_written()
        preferences = Preferences(preferences_path())
        # A program that embeds ComfyUI may load the nodes with no server.
        if (server := getattr(PromptServer, "instance", None)) is not None:
            add_routes(server, preferences)
            SpillwayPromptHandler(server, preferences).install()
        sweep_leftovers()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        loaders: list[type[io.ComfyNode]] = [LoadWithOffload, LoadCheckpointWithOffload, LoadCLIPWithOffload]
        nodes = [*loaders, SetVRAMBudget, PrioritizeModel, AllModels]
        return [_refusing(node, self._shortcoming) for node in nodes] if self._shortcoming else nodes


def _refusing(node: type[io.ComfyNode], reason: str) -> type[io.ComfyNode]:
    """It keeps its inputs, or saving a workflow would drop their values."""

    def execute(cls: type, /, **_: object) -> NoReturn:
        raise RuntimeError(reason)

    methods = {"execute": classmethod(execute), "fingerprint_inputs": classmethod(lambda cls, **_: reason)}
    return type(node.__name__, (node,), methods)
