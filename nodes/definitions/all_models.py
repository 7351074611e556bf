from typing import Any

from comfy_api.latest import io

from ..comfyui.choices import ALL_MODELS_NODE


class AllModels(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id=ALL_MODELS_NODE,
            display_name="Use Spillway For All Models (internal)",
            category="spillway",
            description="That setting puts this after each loader of a queued job. In a workflow, use Set VRAM Budget.",
            is_dev_only=True,
            inputs=[
                io.AnyType.Input("model", tooltip="Whatever a loader gave."),
                io.Boolean.Input("trained", default=False, tooltip="Whether this job trains the model."),
            ],
            outputs=[
                io.AnyType.Output(display_name="model", tooltip="The same, on Spillway where that helps."),
                io.AnyType.Output(display_name="note", tooltip="Why it stays with ComfyUI, if it does."),
            ],
        )

    @classmethod
    def execute(cls, model: Any, trained: bool = False) -> io.NodeOutput:
        from ..comfyui.all_models.taking import take

        return io.NodeOutput(*take(model, trained))
