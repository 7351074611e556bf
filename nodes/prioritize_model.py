from typing import Any

from comfy_api.latest import io

from ..offload_core.arbiter import Priority
from .host.patcher import with_settings
from .host.settings import AfterUse


class PrioritizeModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SpillwayPrioritizeModel",
            display_name="Prioritize Model",
            category="spillway",
            description="Says which model keeps its VRAM when several share the card.",
            inputs=[
                io.Model.Input("model", tooltip="A model from Load With Offload, with or without LoRAs."),
                io.Combo.Input(
                    "priority",
                    options=[priority.name for priority in Priority],
                    default=Priority.normal.name,
                    tooltip="'low' gives up its VRAM first and 'high' last. Among equals, the least recent goes.",
                ),
                io.Combo.Input(
                    "after_use",
                    options=[choice.value for choice in AfterUse],
                    default=AfterUse.KEEP.value,
                    tooltip="What to free when a sampler is done with it. 'keep' starts the next run soonest.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="The model with this priority.")],
        )

    @classmethod
    def execute(cls, model: Any, priority: str = "normal", after_use: str = "keep") -> io.NodeOutput:
        chosen = {"priority": Priority.named(priority), "after_use": AfterUse(after_use)}
        return io.NodeOutput(with_settings(model, "Prioritize Model", **chosen))
