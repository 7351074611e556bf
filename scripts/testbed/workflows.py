"""The example workflow, changed to run with no text encoder or VAE."""

import json
from typing import Any

from .paths import CHECKOUT
from .server import Workflow

EXAMPLE = CHECKOUT / "example_workflows" / "api" / "flux_with_a_budget.json"


def inputs_of(workflow: Workflow, class_type: str) -> dict[str, Any]:
    return next(node["inputs"] for node in workflow.values() if node["class_type"] == class_type)  # type: ignore[no-any-return]


def headless_example(model_name: str, *, vram: str = "auto", pixels: int = 128, steps: int = 4) -> Workflow:
    workflow: Workflow = json.loads(EXAMPLE.read_text(encoding="utf-8"))
    ids = {node["class_type"]: node_id for node_id, node in workflow.items()}
    conditioning = {"model": [ids["SpillwayLoadWithOffload"], 0], "seed": 0, "tokens": 32}
    saving = {"samples": [ids["KSampler"], 0], "filename_prefix": "spillway"}
    workflow[ids["CLIPTextEncode"]] = {"class_type": "RandomConditioning", "inputs": conditioning}
    workflow[ids["SaveImage"]] = {"class_type": "SaveLatent", "inputs": saving}
    for class_type in ("DualCLIPLoader", "VAELoader", "VAEDecode"):
        del workflow[ids[class_type]]
    inputs_of(workflow, "SpillwayLoadWithOffload")["model_name"] = model_name
    inputs_of(workflow, "SpillwaySetVRAMBudget")["vram"] = vram
    inputs_of(workflow, "EmptySD3LatentImage").update(width=pixels, height=pixels)
    inputs_of(workflow, "KSampler")["steps"] = steps
    return workflow


def with_stock_loader(workflow: Workflow) -> Workflow:
    """The same workflow with Load Diffusion Model, and wired around Spillway's other nodes."""

    def source(link: Any) -> Any:
        is_link = isinstance(link, list)
        while is_link and workflow[link[0]]["class_type"] in ("SpillwaySetVRAMBudget", "SpillwayPrioritizeModel"):
            link = workflow[link[0]]["inputs"]["model"]
        return link

    stock: Workflow = {}
    for node_id, node in workflow.items():
        if node["class_type"] == "SpillwayLoadWithOffload":
            inputs = {"unet_name": node["inputs"]["model_name"], "weight_dtype": "default"}
            stock[node_id] = {"class_type": "UNETLoader", "inputs": inputs}
        elif not node["class_type"].startswith("Spillway"):
            stock[node_id] = {**node, "inputs": {name: source(value) for name, value in node["inputs"].items()}}
    return stock
