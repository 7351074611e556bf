"""What each Marlin setting and 8-bit product does to pretrained models, on the GPU if there is one."""

import argparse
import copy
import functools
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from testbed.in_process import import_checkout

import_checkout()

import linear_peers as peers
import torch
import transformers
from diffusers import DDPMPipeline
from tables import table

from spillway.offload_core import MarlinLinear
from spillway.offload_core.backends import resolve_device
from spillway.offload_core.encodings.eight_bit import EightBit, EightBitProduct
from spillway.offload_core.encodings.marlin import MarlinEncoding
from spillway.offload_core.encodings.selection import trunk_linears
from spillway.offload_core.encodings.tensor import EncodedWeight, Spec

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
Models = Sequence[tuple[torch.nn.Module, Run]]


def vit(count: int) -> tuple[torch.nn.Module, Run]:
    """Its pictures come from a small pretrained diffusion model, so that no data set is needed."""
    painter = DDPMPipeline.from_pretrained("google/ddpm-cifar10-32").to(DEVICE)
    painter.set_progress_bar_config(disable=True)
    small = painter(count, torch.Generator().manual_seed(0), num_inference_steps=25, output_type="np").images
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


def in_eight_bits(linear: Any, bits: int | None, product: str) -> peers.Product:
    """From the weight itself, or from `bits` in the nodes' groups."""
    operands, shape = EightBit(product), (linear.out_features, linear.in_features)
    encoding = operands if bits is None else MarlinEncoding(bits, peers.GROUP_SIZE)
    encoded = encoding.encode(lambda start, stop: linear.weight[start:stop], shape)
    parts = {name: part.to(DEVICE) for name, part in encoded.items()}
    weight = EncodedWeight(Spec(encoding, shape, torch.float32, EightBitProduct(operands)), parts)
    return lambda x: torch.nn.functional.linear(x, weight, linear.bias)


def product_errors(model: torch.nn.Module, run: Run, make: Callable[[Any], peers.Product]) -> list[str]:
    """Of each layer on its exact input, and of the whole model."""
    changed, layer_errors = copy.deepcopy(model), []
    products = {layer: make(layer) for layer in trunk_linears(changed).values()}

    def compare(layer: torch.nn.Module, inputs: tuple[torch.Tensor], exact: torch.Tensor) -> None:
        layer_errors.append(relative_error(products[layer](*inputs), exact))

    hooks = [layer.register_forward_hook(compare) for layer in products]
    exact = run(changed)
    for hook, (layer, product) in zip(hooks, products.items(), strict=True):
        hook.remove()
        vars(layer)["forward"] = product  # Assigning a module would only add a child.
    return [f"{statistics.mean(layer_errors):.4f}", f"{relative_error(run(changed), exact):.4f}"]


def weight_rows(models: Models) -> Iterator[list[str]]:
    for bits in (8, 4):
        for group_size in (32, 64, 128, None):
            cells = (cell for model, run in models for cell in errors(model, run, bits, group_size))
            yield [f"int{bits}", str(group_size or "Per channel"), *cells]


def product_rows(models: Models) -> Iterator[list[str]]:
    makers: dict[tuple[str, str], Callable[[Any], peers.Product]] = {
        ("Stock's int8 convrot", "Its own"): lambda linear: peers.stocks_int8(linear.weight, linear.bias)
    }
    for name, bits in {"as stored": None, "int8": 8, "int4": 4}.items():
        if bits is not None:
            makers[name, "as stock"] = functools.partial(
                MarlinLinear.from_linear, bits=bits, group_size=peers.GROUP_SIZE
            )
        makers |= {(name, each): functools.partial(in_eight_bits, bits=bits, product=each) for each in ("int8", "fp8")}
    for names, make in makers.items():
        yield [*names, *(cell for model, run in models for cell in product_errors(model, run, make))]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--8-bit", dest="eight_bit", action="store_true", help="the products, and not the weights")
    parser.add_argument("--pictures", type=int, default=8, help="for the ViT; with 8, its logits' error varies by 15%%")
    chosen = parser.parse_args()
    models = vit(chosen.pictures), flan_t5()
    print(f"On {DEVICE}.\n")
    if chosen.eight_bit:
        header = ["Weights", "Product", "ViT layers", "ViT logits", "Flan-T5 layers", "Flan-T5 output"]
        print(table(header, product_rows(models)))
    else:
        header = ["Weights", "Group", "ViT weights", "ViT logits", "Flan-T5 weights", "Flan-T5 output"]
        print(table(header, weight_rows(models)))


if __name__ == "__main__":
    main()
