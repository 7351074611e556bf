from comfy_api.latest import ComfyExtension, io

from ..offload_core.spill_file import sweep_leftovers
from .load_checkpoint import LoadCheckpointWithOffload
from .load_clip import LoadCLIPWithOffload
from .load_with_offload import LoadWithOffload
from .prioritize_model import PrioritizeModel
from .routes import add_routes
from .set_vram_budget import SetVRAMBudget


class SpillwayExtension(ComfyExtension):
    async def on_load(self) -> None:
        add_routes()
        sweep_leftovers()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [LoadWithOffload, LoadCheckpointWithOffload, LoadCLIPWithOffload, SetVRAMBudget, PrioritizeModel]
