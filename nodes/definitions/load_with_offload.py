import folder_paths
from comfy_api.latest import io

from ...offload_core.facade import UNENCODED
from ..comfyui.choices import WEIGHT_DTYPES
from ..comfyui.devices import DEFAULT_DEVICE, device_named
from ..comfyui.settings import Compute
from .inputs import check_names, compute_input, device_input, file_input, fingerprint, weights_input

_FOLDER = "diffusion_models"


class LoadWithOffload(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = "A file in models/diffusion_models: safetensors, GGUF, or the index of a sharded model."
        return io.Schema(
            node_id="SpillwayLoadWithOffload",
            display_name="Load With Offload",
            category="spillway",
            description="Loads a diffusion model that may be larger than VRAM. What does not fit is streamed.",
            inputs=[
                file_input("model_name", _FOLDER, tooltip),
                weights_input("weights", "the"),
                device_input(),
                compute_input("the"),
                io.Combo.Input(
                    "weight_dtype",
                    options=list(WEIGHT_DTYPES),
                    default="default",
                    optional=True,
                    tooltip="As on Load Diffusion Model. fp8 halves the VRAM of a bf16 model, and changes the image.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="Use it like any model: with LoRAs, patches, ControlNets and samplers.")],
        )

    @classmethod
    def validate_inputs(cls, model_name: str | None = None) -> bool | str:
        return check_names(_FOLDER, model_name)

    @classmethod
    def fingerprint_inputs(cls, model_name: str | None = None, **_: object) -> str:
        return fingerprint((_FOLDER, model_name))

    @classmethod
    def execute(
        cls,
        model_name: str,
        weights: str = UNENCODED,
        device: str = DEFAULT_DEVICE,
        compute: str = Compute.AS_STOCK.value,
        weight_dtype: str = "default",
    ) -> io.NodeOutput:
        from ..comfyui.loading.loaders import load_with_offload, options_for

        path = folder_paths.get_full_path_or_raise(_FOLDER, model_name)
        settings = weights, device_named(device), options_for(weight_dtype, path), Compute.named(compute)
        return io.NodeOutput(load_with_offload(path, model_name, *settings))
