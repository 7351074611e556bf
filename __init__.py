"""Spillway: ComfyUI nodes that run diffusion models larger than VRAM. Importing this needs no ComfyUI."""

from typing import Any

WEB_DIRECTORY = "./web"


def comfy_entrypoint() -> Any:
    from .nodes.extension import SpillwayExtension

    return SpillwayExtension()
