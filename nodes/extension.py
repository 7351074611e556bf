from comfy_api.latest import ComfyExtension, io
from server import PromptServer

from ..offload_core.facade import sweep_leftovers
from .definitions.all_models import AllModels
from .definitions.load_checkpoint import LoadCheckpointWithOffload
from .definitions.load_clip import LoadCLIPWithOffload
from .definitions.load_with_offload import LoadWithOffload
from .definitions.prioritize_model import PrioritizeModel
from .definitions.set_vram_budget import SetVRAMBudget
from .panel.routes import add_routes
from .preferences import Preferences, preferences_path
from .prompt_handler import SpillwayPromptHandler


class SpillwayExtension(ComfyExtension):
    async def on_load(self) -> None:
        preferences = Preferences(preferences_path())
        # A program that embeds ComfyUI may load the nodes with no server.
        if (server := getattr(PromptServer, "instance", None)) is not None:
            add_routes(server, preferences)
            server.add_on_prompt_handler(SpillwayPromptHandler(server, preferences))
        sweep_leftovers()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        loaders: list[type[io.ComfyNode]] = [LoadWithOffload, LoadCheckpointWithOffload, LoadCLIPWithOffload]
        return [*loaders, SetVRAMBudget, PrioritizeModel, AllModels]
