"""What the nodes' inputs have in common."""

from pathlib import Path, PurePath

import folder_paths
from comfy_api.latest import io

from ...offload_core.facade import ENCODINGS, UNENCODED, file_version, is_gguf, is_index
from ..comfyui.choices import MODEL_TYPES, NOT_A_CHECKPOINT, gguf_files_in, joined
from ..comfyui.devices import DEFAULT_DEVICE, device_choices
from ..comfyui.settings import Compute

ANY_MODEL = io.MatchType.Template("model", [io.Custom(name) for name in MODEL_TYPES])

_GGUF_FOLDERS = ("diffusion_models", "text_encoders")


def model_names(folder: str) -> list[str]:
    """ComfyUI's list, the index beside any shards in it, and GGUF files."""
    names = folder_paths.get_filename_list(folder)
    indexes = {
        str(parent / path.name)
        for parent in {PurePath(name).parent for name in names}
        for root in folder_paths.get_folder_paths(folder)
        for path in (Path(root) / parent).glob("*.json")
        if is_index(path)
    }
    return sorted({*names, *indexes, *(gguf_files_in(folder) if folder in _GGUF_FOLDERS else ())})


def model_input() -> io.MatchType.Input:
    tooltip = "A MODEL, CLIP, VAE, ControlNet, CLIP vision model, model patch or upscaler, from any loader."
    return io.MatchType.Input("model", ANY_MODEL, tooltip=tooltip)


def file_input(input_id: str, folder: str, tooltip: str) -> io.Combo.Input:
    names = model_names(folder)
    return io.Combo.Input(input_id, options=names, default=names[0] if names else "", tooltip=tooltip)


def weights_input(input_id: str, whose: str) -> io.Combo.Input:
    return io.Combo.Input(
        input_id,
        options=list(ENCODINGS),
        default=UNENCODED,
        tooltip=f"How {whose} weights are kept. 'as stored' gives the same image as the stock loader. So does "
        "'lossless', from 30% fewer bytes of bf16, after packing once. 'int8' halves a bf16 model and "
        "'int4' quarters it, but they change the image.",
    )


def compute_input(whose: str) -> io.Combo.Input:
    return io.Combo.Input(
        "compute",
        options=[each.value for each in Compute],
        default=Compute.AS_STOCK.value,
        optional=True,
        tooltip=f"The arithmetic of {whose} large layers. '8-bit' is faster where the card is the limit, and changes "
        "the image slightly. It needs an RTX 20 card or newer.",
    )


def device_input() -> io.Combo.Input:
    tooltip = "Where it runs. 'default' is where the stock loader would run it."
    return io.Combo.Input("device", options=device_choices(), default=DEFAULT_DEVICE, optional=True, tooltip=tooltip)


def check_names(folder: str, *names: str | None) -> bool | str:
    """In place of ComfyUI's own check, which would not say why a GGUF file is not among the checkpoints."""
    offered = model_names(folder)
    for name in (name for name in names if name is not None):  # A linked-in name is not known yet.
        if is_gguf(str(name)) and folder not in _GGUF_FOLDERS:
            return f"{name} {NOT_A_CHECKPOINT}"
        if name not in offered:
            return f"{name!r} is not a model in models/{folder}."
    return True


def fingerprint(*files: tuple[str, str | None]) -> str:
    """Changes once one of the model's files has, which makes ComfyUI load it again. Each is a folder and a name."""
    from ..comfyui.running.model import times_spoilt

    known = [(folder, name) for folder, name in files if isinstance(name, str)]
    paths = [path for folder, name in known if (path := folder_paths.get_full_path(folder, name))]
    return str(([file_version(path) for path in paths], times_spoilt(joined(name for _, name in known))))
