from comfy_api.latest import ComfyExtension, io

from ..offload_core.facade import sweep_leftovers
from .definitions.load_checkpoint import LoadCheckpointWithOffload
from .definitions.load_clip import LoadCLIPWithOffload
from .definitions.load_with_offload import LoadWithOffload
from .definitions.prioritize_model import PrioritizeModel
from .definitions.set_vram_budget import SetVRAMBudget
from .panel.routes import add_routes


class SpillwayExtension(ComfyExtension):
    async def on_load(self) -> None:
        add_routes()
        sweep_leftovers()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [LoadWithOffload, LoadCheckpointWithOffload, LoadCLIPWithOffload, SetVRAMBudget, PrioritizeModel]
