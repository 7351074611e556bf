from typing import Any

from comfy_api.latest import io

from ...offload_core.facade import ENCODINGS, FORMS, Budget
from ..comfyui.settings import Compute
from .inputs import ANY_MODEL, model_input

_UNCHANGED = "unchanged"


class SetVRAMBudget(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SpillwaySetVRAMBudget",
            display_name="Set VRAM Budget",
            category="spillway",
            description="Says how much memory a model gets. The image is the same under any budget.",
            inputs=[
                model_input(),
                io.String.Input(
                    "vram",
                    default="auto",
                    tooltip=f"The most VRAM for its weights: {FORMS}. 'auto' is what is free, less activations.",
                ),
                io.String.Input(
                    "keep_free",
                    default="auto",
                    tooltip="VRAM left to other programs while the model runs, such as 2 GB. "
                    "'auto' is a safety margin, or ComfyUI's --reserve-vram if that is set.",
                ),
                io.String.Input(
                    "ram",
                    default="auto",
                    tooltip="The most RAM that the model locks or keeps for itself, such as 16 GB or 50%. The rest is "
                    "read from the file cache or the disk. 'auto' is what is available, less room for the system.",
                ),
                _choice("weights", [*ENCODINGS], "As on Spillway's loaders. 'int8' and 'int4' change the image."),
                _choice(
                    "compute",
                    [each.value for each in Compute],
                    "'8-bit' is faster where the card is the limit, and changes the image slightly.",
                ),
            ],
            outputs=[io.MatchType.Output(ANY_MODEL, display_name="model", tooltip="The same, under this budget.")],
        )

    @classmethod
    def validate_inputs(
        cls, vram: str | None = None, keep_free: str | None = None, ram: str | None = None
    ) -> bool | str:
        """A linked-in size is None here, and is checked when the node runs."""
        try:
            Budget.parse(vram, keep_free, ram)
        except ValueError as error:
            return str(error)
        return True

    @classmethod
    def execute(
        cls,
        model: Any,
        vram: str = "auto",
        keep_free: str = "auto",
        ram: str = "auto",
        weights: str = _UNCHANGED,
        compute: str = _UNCHANGED,
    ) -> io.NodeOutput:
        from ..comfyui.loading.control import with_settings

        changes: dict[str, Any] = {"budget": Budget.parse(vram, keep_free, ram)}
        if weights != _UNCHANGED:
            changes["weights"] = weights
        if compute != _UNCHANGED:
            changes["compute"] = Compute.named(compute)
        return io.NodeOutput(with_settings(model, "Set VRAM Budget", **changes))


def _choice(input_id: str, options: list[str], tooltip: str) -> io.Combo.Input:
    return io.Combo.Input(input_id, options=[_UNCHANGED, *options], default=_UNCHANGED, optional=True, tooltip=tooltip)
