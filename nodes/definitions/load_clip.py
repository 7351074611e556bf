from collections.abc import Mapping

import folder_paths
from comfy_api.latest import io

from ...offload_core.facade import UNENCODED
from ..comfyui.choices import clip_types, joined
from ..comfyui.devices import DEFAULT_DEVICE, device_named
from ..comfyui.settings import Compute
from .inputs import check_names, compute_input, device_input, file_input, fingerprint, model_names, weights_input

_FOLDER = "text_encoders"
_CHECKPOINTS = "checkpoints"
_NO_FILE = "none"
_FURTHER_FILES = ("clip_name2", "clip_name3", "clip_name4")


class LoadCLIPWithOffload(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        further = {"options": [_NO_FILE, *model_names(_FOLDER)], "default": _NO_FILE, "optional": True}
        return io.Schema(
            node_id="SpillwayLoadCLIPWithOffload",
            display_name="Load CLIP With Offload",
            category="spillway",
            description="Loads one to four text encoders that may be larger than VRAM. What does not fit is streamed.",
            inputs=[
                file_input(
                    "clip_name",
                    _FOLDER,
                    "A file in models/text_encoders: safetensors, GGUF, or the index of a sharded one.",
                ),
                io.Combo.Input(
                    "type",
                    options=clip_types(),
                    default=clip_types()[0],
                    tooltip="The model that it is for, as on the stock loaders.",
                ),
                weights_input("weights", "the"),
                *(
                    io.Combo.Input(name, **further, tooltip="A further encoder, such as Flux's T5 beside its CLIP-L.")
                    for name in _FURTHER_FILES
                ),
                device_input(),
                compute_input("the"),
                io.Combo.Input(
                    "ckpt_name",
                    options=[_NO_FILE, *model_names(_CHECKPOINTS)],
                    default=_NO_FILE,
                    optional=True,
                    tooltip="A file in models/checkpoints that holds a part of the encoder, as LTX-2's does.",
                ),
            ],
            outputs=[io.Clip.Output(tooltip="Use it like any text encoder, with LoRAs too.")],
        )

    @classmethod
    def validate_inputs(
        cls,
        clip_name: str | None = None,
        clip_name2: str | None = None,
        clip_name3: str | None = None,
        clip_name4: str | None = None,
        ckpt_name: str | None = None,
    ) -> bool | str:
        verdict = check_names(_FOLDER, clip_name, *_chosen(clip_name2, clip_name3, clip_name4))
        return check_names(_CHECKPOINTS, *_chosen(ckpt_name)) if verdict is True else verdict

    @classmethod
    def fingerprint_inputs(cls, clip_name: str | None = None, **others: str | None) -> str:
        return fingerprint((_FOLDER, clip_name), *_further_files(others))

    @classmethod
    def execute(
        cls,
        clip_name: str,
        type: str,
        weights: str = UNENCODED,
        device: str = DEFAULT_DEVICE,
        compute: str = Compute.AS_STOCK.value,
        **further: str,
    ) -> io.NodeOutput:
        from ..comfyui.loading.loaders import clip_type_named, load_clip_with_offload

        files = [(_FOLDER, clip_name), *_further_files(further)]
        names, paths = [name for _, name in files], [folder_paths.get_full_path_or_raise(*each) for each in files]
        settings = clip_type_named(type), weights, device_named(device), folder_paths.get_folder_paths("embeddings")
        return io.NodeOutput(load_clip_with_offload(paths, joined(names), *settings, compute=Compute.named(compute)))


def _further_files(inputs: Mapping[str, str | None]) -> list[tuple[str, str]]:
    """Each one's folder and name."""
    folders = dict.fromkeys(_FURTHER_FILES, _FOLDER) | {"ckpt_name": _CHECKPOINTS}
    return [(folder, name) for key, folder in folders.items() for name in _chosen(inputs.get(key))]


def _chosen(*names: str | None) -> list[str]:
    return [name for name in names if name is not None and name != _NO_FILE]
