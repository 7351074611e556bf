"""An 8-bit linear, with its pass over the activations, beside bf16 and stock's int8 convrot."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from testbed.in_process import import_checkout

import_checkout()

import linear_peers as peers
import torch
from linears import FLUX_SHAPES, WAN_SHAPES, random_matrix, require_close
from tables import table

from spillway.offload_core.encodings.eight_bit import EightBit, EightBitProduct


def ours(weight: torch.Tensor, product: str) -> list[peers.Product]:
    operands, shape = EightBit(product), (len(weight), weight.shape[1])
    multiply = EightBitProduct(operands)

    def make() -> peers.Product:
        parts = operands.quantized(weight)._asdict()
        return lambda x: multiply(operands, x, parts, shape, None)

    return peers.rotating(make, weight.numel())


def rows(products: list[str], count: int) -> Iterator[list[str]]:
    for inputs, outputs in FLUX_SHAPES + WAN_SHAPES:
        weight, x = random_matrix(outputs, inputs), random_matrix(count, inputs)
        convrot = peers.rotating(lambda: peers.stocks_int8(weight), weight.numel())  # noqa: B023
        contenders = [peers.dense(weight), convrot, *(ours(weight, product) for product in products)]
        for each in contenders:
            require_close(each[0](x), x @ weight.T)
        # Stock's kernel fails in a graph's capture, for the shapes that it gives to cuBLAS.
        times = peers.microseconds(contenders, x, 4, in_graphs=False)
        yield [f"{inputs} -> {outputs}", *(f"{each:.0f}" for each in times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4096)
    count = parser.parse_args().rows
    if not torch.cuda.is_available():
        sys.exit("The benchmark needs a CUDA GPU.")
    products = ["int8", "fp8"] if torch.cuda.get_device_capability() >= (8, 9) else ["int8"]
    print(f"{torch.cuda.get_device_name()}. Microseconds a call, with {count} rows.\n")
    print(table(["Layer", "bf16", "Stock's int8 convrot", *products], rows(products, count)))


if __name__ == "__main__":
    main()
