"""Whole workflows, built for the stock loaders and then changed to use Spillway."""

import copy
from typing import Any

from .server import Workflow

_CONTROLS = {"SpillwaySetVRAMBudget": {"vram": "auto", "keep_free": "auto", "ram": "auto"}}
_CONTROLS["SpillwayPrioritizeModel"] = {"priority": "normal", "after_use": "keep"}
_EULER = {"cfg": 1.0, "sampler_name": "euler", "scheduler": "simple"}


def node(class_type: str, **inputs: Any) -> dict[str, Any]:
    return {"class_type": class_type, "inputs": inputs}


def checkpoint_job(name: str, prompt: str, pixels: int = 32, steps: int = 2) -> Workflow:
    loaders = {"checkpoint": node("CheckpointLoaderSimple", ckpt_name=name)}
    return loaders | _picture([["checkpoint", index] for index in range(3)], prompt, "EmptyLatentImage", pixels, steps)


def flux_job(model: str, encoders: list[str], vae: str, prompt: str, pixels: int, steps: int) -> Workflow:
    """With one encoder, the model must read CLIP-L's 768 channels."""
    loaders = {
        "model": node("UNETLoader", unet_name=model, weight_dtype="default"),
        "clip": node("DualCLIPLoader", clip_name1=encoders[0], clip_name2=encoders[-1], type="flux"),
        "vae": node("VAELoader", vae_name=vae),
    }
    if len(encoders) == 1:
        loaders["clip"] = node("CLIPLoader", clip_name=encoders[0], type="stable_diffusion")
    return loaders | _picture([[key, 0] for key in loaders], prompt, "EmptySD3LatentImage", pixels, steps)


def experts_job(names: tuple[str, str], seed: int, size: dict[str, int], steps: int = 2) -> Workflow:
    """So many steps on each, as Wan 2.2 divides them."""
    workflow = {
        "text": node("RandomConditioning", model=["expert0", 0], seed=0, tokens=512),
        "latent0": node("EmptyHunyuanLatentVideo", **size, batch_size=1),
        "save": node("SaveLatent", samples=["latent2", 0], filename_prefix="experts"),
    }
    for index, name in enumerate(names):
        noise = "disable" if index else "enable"
        workflow[f"expert{index}"] = node("UNETLoader", unet_name=name, weight_dtype="default")
        workflow[f"latent{index + 1}"] = node(
            "KSamplerAdvanced",
            **{"model": [f"expert{index}", 0], "positive": ["text", 0], "negative": ["text", 0], **_EULER},
            **{"latent_image": [f"latent{index}", 0], "noise_seed": seed, "steps": 2 * steps, "add_noise": noise},
            **{"start_at_step": steps * index, "end_at_step": steps * (index + 1), "return_with_leftover_noise": noise},
        )
    return workflow


def lora_job(model: str, lora: str, seed: int, pixels: int, steps: int) -> Workflow:
    """Flux with a LoRA, whose output is `["lora", 0]`, and no text encoder or VAE."""
    wires = {"model": ["lora", 0], "positive": ["text", 0], "negative": ["text", 0], "latent_image": ["empty", 0]}
    return {
        "model": node("UNETLoader", unet_name=model, weight_dtype="default"),
        "lora": node("LoraLoaderModelOnly", model=["model", 0], lora_name=lora, strength_model=1.0),
        "text": node("RandomConditioning", model=["model", 0], seed=0, tokens=512),
        "empty": node("EmptySD3LatentImage", width=pixels, height=pixels, batch_size=1),
        "sampler": node("KSampler", **wires, seed=seed, steps=steps, denoise=1, **_EULER),
        "save": node("SaveLatent", samples=["sampler", 0], filename_prefix="lora"),
    }


def with_our_loaders(workflow: Workflow, weights: str = "as stored") -> Workflow:
    changed = copy.deepcopy(workflow)
    for key, each in workflow.items():
        match each["class_type"], each["inputs"]:
            case "UNETLoader", {"unet_name": name}:
                changed[key] = node("SpillwayLoadWithOffload", model_name=name, weights=weights)
            case "CheckpointLoaderSimple", inputs:
                changed[key] = node(
                    "SpillwayLoadCheckpointWithOffload", **inputs, weights=weights, clip_weights=weights
                )
            case "CLIPLoader", inputs:
                changed[key] = node("SpillwayLoadCLIPWithOffload", **inputs, weights=weights)
            case "DualCLIPLoader", {"clip_name1": first, "clip_name2": second, "type": kind}:
                files = {"clip_name": first, "clip_name2": second}
                changed[key] = node("SpillwayLoadCLIPWithOffload", **files, type=kind, weights=weights)
    return changed


def with_node_after(workflow: Workflow, output: list[Any], class_type: str, **inputs: Any) -> Workflow:
    """Put a node with the input `model` between this output and all that read it."""
    changed, key = copy.deepcopy(workflow), f"{class_type} after {output}"
    for each in changed.values():
        each["inputs"] = {name: [key, 0] if value == output else value for name, value in each["inputs"].items()}
    return changed | {key: node(class_type, model=output, **inputs)}


def with_settings(workflow: Workflow, output: list[Any], **settings: str) -> Workflow:
    """Add the budget node, the priority node or both, as these settings need."""
    for class_type, defaults in _CONTROLS.items():
        if given := {name: settings[name] for name in defaults if name in settings}:
            workflow = with_node_after(workflow, output, class_type, **(defaults | given))
    return workflow


def _picture(outputs: list[Any], prompt: str, latent_class: str, pixels: int, steps: int) -> Workflow:
    model, clip, vae = outputs
    conditioning = {"positive": ["text", 0], "negative": ["nothing", 0]}
    return {
        "text": node("CLIPTextEncode", clip=clip, text=prompt),
        "nothing": node("ConditioningZeroOut", conditioning=["text", 0]),
        "empty": node(latent_class, width=pixels, height=pixels, batch_size=1),
        "sampler": node(
            "KSampler", model=model, **conditioning, latent_image=["empty", 0], seed=0, steps=steps, denoise=1, **_EULER
        ),
        "decode": node("VAEDecode", samples=["sampler", 0], vae=vae),
        "save": node("SaveImage", images=["decode", 0], filename_prefix="picture"),
    }
