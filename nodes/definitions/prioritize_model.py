from typing import Any

from comfy_api.latest import io

from ...offload_core.facade import Priority
from ..comfyui.settings import AfterUse
from .inputs import ANY_MODEL, model_input


class PrioritizeModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SpillwayPrioritizeModel",
            display_name="Prioritize Model",
            category="spillway",
            description="Says which model keeps its VRAM when several share the card.",
            inputs=[
                model_input(),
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
                    tooltip="What to free after each sampler, prompt or picture. 'keep' starts the next run soonest.",
                ),
            ],
            outputs=[io.MatchType.Output(ANY_MODEL, display_name="model", tooltip="The same, with this priority.")],
        )

    @classmethod
    def execute(cls, model: Any, priority: str = "normal", after_use: str = "keep") -> io.NodeOutput:
        from ..comfyui.loading.control import with_settings

        chosen = {"priority": Priority.named(priority), "after_use": AfterUse(after_use)}
        return io.NodeOutput(with_settings(model, "Prioritize Model", **chosen))
