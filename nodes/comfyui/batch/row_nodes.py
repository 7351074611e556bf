"""Nodes that stand in for Load Image and Save Image in a batch, so that files are decoded and encoded elsewhere."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import comfy.cli_args
import comfy.model_management
import folder_paths
import nodes
import torch

GIVE, TAKE, REDIRECT = "SpillwayBatchLoadImage", "SpillwayBatchSaveImage", "SpillwayBatchPrefix"


class Exchange:
    """What a job's nodes are given and what they leave."""

    def __init__(self) -> None:
        self.given: dict[str, Sequence[Any]] = {}  # Arrays by token.
        self.taken: list[tuple[str, Any]] = []  # Pictures, each with the folder that it was meant for.
        self.prefixes: dict[str, str] = {}  # By folder.
        for name, node in ((GIVE, _Give), (TAKE, _Take), (REDIRECT, _Redirect)):
            nodes.NODE_CLASS_MAPPINGS[name] = type(name, (node,), {"exchange": self})

    def redirect(self, prefix: str, token: str) -> str:
        """Keeps a prefix, and gives a harmless one in a new folder. Folders sort by token, then by age."""
        for earlier, text in self.prefixes.items():  # A node may build one prefix out of another.
            prefix = prefix.replace(f"{earlier}/file", text)
        folder = f"{token}-{len(self.prefixes):06}"
        self.prefixes[folder] = prefix
        return f"{folder}/file"

    def clear(self) -> None:
        self.given.clear()
        self.taken.clear()
        self.prefixes.clear()


class _Give:
    """Its token stands for the picture's content, so ComfyUI's cache works as it does for Load Image."""

    RETURN_TYPES = ("IMAGE", "MASK")
    FUNCTION = "give"
    exchange: ClassVar[Exchange]

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"token": ("STRING", {})}}

    def give(self, token: str) -> tuple[torch.Tensor, ...]:
        device, dtype = comfy.model_management.intermediate_device(), comfy.model_management.intermediate_dtype()
        return tuple(torch.from_numpy(array).to(device, dtype) for array in self.exchange.given[token])


class _Redirect:
    """Sits in the wire to a `filename_prefix`, whose text is known only as the job runs."""

    RETURN_TYPES = ("STRING",)
    FUNCTION = "redirect"
    exchange: ClassVar[Exchange]

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"filename_prefix": ("STRING", {}), "token": ("STRING", {})}}

    def redirect(self, filename_prefix: object, token: str) -> tuple[str]:
        return (self.exchange.redirect(str(filename_prefix), token),)


class _Take:
    """Its prefix is new for each row, so it is never cached. A list of images or prefixes calls it once for each."""

    RETURN_TYPES = ("IMAGE",)
    FUNCTION = "take"
    OUTPUT_NODE = True
    exchange: ClassVar[Exchange]

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"images": ("IMAGE", {}), "filename_prefix": ("STRING", {})}}

    def take(self, images: torch.Tensor, filename_prefix: str) -> tuple[torch.Tensor]:
        # Save Image's own rounding.
        pictures = (255.0 * images.cpu()).clamp_(0, 255).to(torch.uint8).numpy()
        self.exchange.taken += [(filename_prefix.partition("/")[0], pixels) for pixels in pictures]
        return (images,)


def find_picture(name: str) -> Path:
    folder = folder_paths.get_input_directory()
    # A name that ends in "[output]" means another file than the input of that name.
    plain, meant = folder_paths.annotated_filepath(name)
    if meant not in (None, folder) or not _is_file_below(folder, plain):
        raise FileNotFoundError(f"it is not in ComfyUI's input folder, {folder}")
    return Path(folder, plain)


def load_picture(name: str) -> list[Any]:
    """The image and the mask, by ComfyUI's own node."""
    return [tensor.numpy(force=True) for tensor in nodes.LoadImage().load_image(name)]


def files_named(text: str) -> list[Path]:
    """The inputs and models that a node may mean by this text."""
    name = folder_paths.annotated_filepath(text)[0]
    of_models = (folder for folders, *_ in folder_paths.folder_names_and_paths.values() for folder in folders)
    folders = dict.fromkeys([folder_paths.get_input_directory(), *of_models])
    return [Path(folder, name) for folder in folders if _is_file_below(folder, name)]


def _is_file_below(folder: str, name: str) -> bool:
    path = Path(name)
    # Path.is_file would raise for text that is too long for a name.
    return not path.anchor and ".." not in path.parts and os.path.isfile(folder / path)  # noqa: PTH113


def declared_type(class_type: str, name: str) -> str | Sequence[Any] | None:
    """An input's type or its choices. None for one that the node adds as it goes."""
    node = nodes.NODE_CLASS_MAPPINGS.get(class_type)
    groups = node.INPUT_TYPES() if node else {}
    kind, *rest = {**groups.get("required", {}), **groups.get("optional", {})}.get(name, [None])
    declared: str | Sequence[Any] | None = rest[0].get("options") if kind == "COMBO" and rest else kind
    return declared


def saves_metadata() -> bool:
    return not comfy.cli_args.args.disable_metadata
