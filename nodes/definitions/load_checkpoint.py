import folder_paths
from comfy_api.latest import io

from ...offload_core.facade import UNENCODED
from ..comfyui.devices import DEFAULT_DEVICE, device_named
from ..comfyui.settings import Compute
from .inputs import check_names, compute_input, device_input, file_input, fingerprint, weights_input

_FOLDER = "checkpoints"


class LoadCheckpointWithOffload(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="SpillwayLoadCheckpointWithOffload",
            display_name="Load Checkpoint With Offload",
            category="spillway",
            description="Loads an all-in-one checkpoint. Each part can have its own budget and priority.",
            inputs=[
                file_input("ckpt_name", _FOLDER, "A file in models/checkpoints: any that Load Checkpoint opens."),
                weights_input("weights", "the diffusion model's"),
                weights_input("clip_weights", "the text encoder's"),
                device_input(),
                compute_input("the diffusion model's"),
            ],
            outputs=[
                io.Model.Output(tooltip="The diffusion model."),
                io.Clip.Output(tooltip="The text encoder."),
                io.Vae.Output(tooltip="The VAE, always as stored."),
            ],
        )

    @classmethod
    def validate_inputs(cls, ckpt_name: str | None = None) -> bool | str:
        return check_names(_FOLDER, ckpt_name)

    @classmethod
    def fingerprint_inputs(cls, ckpt_name: str | None = None, **_: object) -> str:
        return fingerprint((_FOLDER, ckpt_name))

    @classmethod
    def execute(
        cls,
        ckpt_name: str,
        weights: str = UNENCODED,
        clip_weights: str = UNENCODED,
        device: str = DEFAULT_DEVICE,
        compute: str = Compute.AS_STOCK.value,
    ) -> io.NodeOutput:
        from ..comfyui.loading.loaders import load_checkpoint_with_offload

        path = folder_paths.get_full_path_or_raise(_FOLDER, ckpt_name)
        embeddings = folder_paths.get_folder_paths("embeddings")
        settings = ckpt_name, weights, clip_weights, device_named(device), embeddings
        return io.NodeOutput(*load_checkpoint_with_offload(path, *settings, compute=Compute.named(compute)))
