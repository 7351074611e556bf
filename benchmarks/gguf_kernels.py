"""Each GGUF type's decode kernel beside a plain copy on the same card."""

import math
import sys
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from testbed.in_process import import_checkout

import_checkout()

import linear_peers as peers
import torch
from lossless_kernels import CARD, FLUX_SHAPES, copy_bytes_per_second
from tables import table

from spillway.kernels.gguf.blocks import FORMATS
from spillway.offload_core.encodings.gguf import kernels_for

_TARGETS_IN_TURN = 12  # Of the smallest weight, they fill an H100's L2 four times.


def decode_bytes_per_second(kind: str, shape: tuple[int, int]) -> float:
    """Read plus written, to bf16. Neither the blocks nor the targets are in L2."""
    kernels, count = kernels_for(CARD), math.prod(shape)
    if kernels is None:
        sys.exit("This card has no GGUF kernels.")
    nbytes, recent = count // FORMATS[kind].values * FORMATS[kind].nbytes, list[torch.Tensor]()

    def make() -> peers.Product:
        blocks = torch.randint(256, (nbytes,), dtype=torch.uint8, device=CARD)

        def call(_: torch.Tensor) -> torch.Tensor:
            recent.append(kernels.decode(blocks, kind, shape, torch.bfloat16))
            del recent[:-_TARGETS_IN_TURN]  # Until then torch cannot give its memory to another call.
            return recent[-1]

        return call

    (microseconds,) = peers.microseconds([peers.rotating(make, nbytes)], torch.empty(0), fewest_calls=24)
    return (nbytes + 2 * count) / microseconds * 1e6


def rows(copy_rate: float) -> Iterator[list[str]]:
    for kind in FORMATS:
        yield [kind, *(f"{decode_bytes_per_second(kind, shape) / copy_rate:.0%}" for shape in FLUX_SHAPES)]


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("The benchmark needs a CUDA GPU.")
    copy_rate = copy_bytes_per_second()
    print(f"{torch.cuda.get_device_name()}. Shares of a copy's {copy_rate / 1e9:.0f} GB/s, read plus written.\n")
    print(table(["Type", *(f"{outputs} x {inputs}" for outputs, inputs in FLUX_SHAPES)], rows(copy_rate)))


if __name__ == "__main__":
    main()
