"""A node that shows a batch's workers from inside, and fails or waits when told to."""

import json
import os
import time
import uuid
from pathlib import Path
from typing import Any

import folder_paths
from comfy.cli_args import args

_UNTIL_KILLED_SECONDS = 300


class Probe:
    RETURN_TYPES = ("IMAGE",)
    FUNCTION = "probe"
    CATEGORY = "testing"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        required = {"images": ("IMAGE",), "note": ("STRING", {}), "seconds": ("FLOAT", {"min": 0.0})}
        return {"required": required, "optional": {"model": ("MODEL",), "vae": ("VAE",)}}

    def probe(self, images: Any, note: str, seconds: float, model: Any = None, vae: Any = None) -> tuple[Any]:
        log = Path(folder_paths.base_path) / "probe.jsonl"
        holds = note == "hold once" and not (log.exists() and note in log.read_text(encoding="utf-8"))
        sighting = {
            "note": note,
            "pid": os.getpid(),
            "model": model and vars(model.model).setdefault("probed_as", uuid.uuid4().hex),
            "vae": type(vae).__name__,
            "device": model and model.load_device.type,
            "scans_assets": not args.disable_assets,
        }
        with log.open("a", encoding="utf-8") as file:
            file.write(json.dumps(sighting) + "\n")
        if note == "die":
            os._exit(1)
        if note == "raise":
            raise RuntimeError("told to raise")
        self._wait(_UNTIL_KILLED_SECONDS if holds else seconds)
        return (images,)

    def _wait(self, seconds: float) -> None:
        import comfy.model_management

        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            comfy.model_management.throw_exception_if_processing_interrupted()
            time.sleep(min(left, 0.1))


NODE_CLASS_MAPPINGS = {"Probe": Probe}
