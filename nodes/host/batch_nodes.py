"""Nodes that stand in for Load Image and Save Image in a batch, so that files are decoded and encoded elsewhere."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import comfy.cli_args
import comfy.model_management
import folder_paths
import nodes
import torch

GIVE, TAKE = "SpillwayBatchLoadImage", "SpillwayBatchSaveImage"


class Exchange:
    """What a job's nodes are given and what they leave, as arrays by token."""

    def __init__(self) -> None:
        self.given: dict[str, Sequence[Any]] = {}
        self.taken: dict[str, Any] = {}
        for name, node in ((GIVE, _Give), (TAKE, _Take)):
            nodes.NODE_CLASS_MAPPINGS[name] = type(name, (node,), {"exchange": self})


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


class _Take:
    """Its token is new for each row, so it is never cached."""

    RETURN_TYPES = ("IMAGE",)
    FUNCTION = "take"
    OUTPUT_NODE = True
    exchange: ClassVar[Exchange]

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"images": ("IMAGE", {}), "token": ("STRING", {})}}

    def take(self, images: torch.Tensor, token: str) -> tuple[torch.Tensor]:
        # Save Image's own rounding.
        self.exchange.taken[token] = (255.0 * images.cpu()).clamp_(0, 255).to(torch.uint8).numpy()
        return (images,)


def load_picture(name: str) -> list[Any]:
    """The image and the mask, by ComfyUI's own node."""
    folder, path = Path(folder_paths.get_input_directory()), Path(folder_paths.annotated_filepath(name)[0])
    if path.anchor or ".." in path.parts or not (folder / path).is_file():
        raise FileNotFoundError(f"it is not in ComfyUI's input folder, {folder}")
    return [tensor.numpy(force=True) for tensor in nodes.LoadImage().load_image(str(path))]


def declared_type(class_type: str, name: str) -> str | Sequence[Any] | None:
    """An input's type or its choices. None for one that the node adds as it goes."""
    node = nodes.NODE_CLASS_MAPPINGS.get(class_type)
    groups = node.INPUT_TYPES() if node else {}
    kind, *rest = {**groups.get("required", {}), **groups.get("optional", {})}.get(name, [None])
    declared: str | Sequence[Any] | None = rest[0].get("options") if kind == "COMBO" and rest else kind
    return declared


def saves_metadata() -> bool:
    return not comfy.cli_args.args.disable_metadata
