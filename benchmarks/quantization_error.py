"""What each Marlin setting does to the weights and the output of pretrained models, on the GPU if there is one."""

import copy
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from testbed.in_process import import_checkout

import_checkout()

import torch
import transformers
from diffusers import DDPMPipeline
from tables import table

from spillway.offload_core import MarlinLinear
from spillway.offload_core.backends import resolve_device
from spillway.offload_core.encodings.selection import trunk_linears

PROMPTS = [
    "A red fox asleep on a mossy log at dawn, shallow depth of field",
    "An oil painting of a harbour in a storm, with three fishing boats and a lighthouse",
    "Portrait of an old woman laughing, black and white film",
    "A shop sign that reads OPEN ALL NIGHT in green neon above a wet street",
    "Isometric drawing of a tiny kitchen, pastel colours, clean lines",
    "Two astronauts playing chess on the moon while the earth rises behind them",
    "Macro photograph of frost on a spider's web",
    "A crowded market in the rain, seen from a balcony, cinematic light",
]
DEVICE = resolve_device(None)
Run = Callable[[Any], torch.Tensor]


def vit() -> tuple[torch.nn.Module, Run]:
    """Its pictures come from a small pretrained diffusion model, so that no data set is needed."""
    painter = DDPMPipeline.from_pretrained("google/ddpm-cifar10-32").to(DEVICE)
    painter.set_progress_bar_config(disable=True)
    small = painter(8, torch.Generator().manual_seed(0), num_inference_steps=25, output_type="np").images
    pictures = torch.nn.functional.interpolate(torch.from_numpy(small).movedim(3, 1) * 2 - 1, 224, mode="bicubic")
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return model.to(DEVICE), lambda model: model(pictures.to(DEVICE)).logits


def flan_t5() -> tuple[torch.nn.Module, Run]:
    tokenizer = transformers.AutoTokenizer.from_pretrained("google/flan-t5-base")
    tokens = tokenizer(PROMPTS, padding=True, return_tensors="pt").to(DEVICE)
    model = transformers.T5EncoderModel.from_pretrained("google/flan-t5-base").to(DEVICE)
    return model, lambda model: model(**tokens).last_hidden_state[tokens.attention_mask.bool()]


def relative_error(values: torch.Tensor, exact: torch.Tensor) -> float:
    return float((values - exact).norm() / exact.norm())


def errors(model: torch.nn.Module, run: Run, bits: int, group_size: int | None) -> list[str]:
    quantized, weight_errors = copy.deepcopy(model), []
    linears: Any = trunk_linears(quantized)
    for name, linear in linears.items():
        layer = MarlinLinear.from_linear(linear, bits, group_size)
        quantized.set_submodule(name, layer)
        weight_errors.append(relative_error(layer.weight.decoded(torch.bfloat16).float(), linear.weight))
    return [f"{statistics.mean(weight_errors):.4f}", f"{relative_error(run(quantized), run(model)):.4f}"]


@torch.no_grad()
def rows() -> Iterator[list[str]]:
    models = vit(), flan_t5()
    for bits in (8, 4):
        for group_size in (32, 64, 128, None):
            cells = (cell for model, run in models for cell in errors(model, run, bits, group_size))
            yield [f"int{bits}", str(group_size or "Per channel"), *cells]


if __name__ == "__main__":
    print(f"On {DEVICE}.\n")
    print(table(["Weights", "Group", "ViT weights", "ViT logits", "Flan-T5 weights", "Flan-T5 output"], rows()))
