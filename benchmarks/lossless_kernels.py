"""The lossless decode kernel beside a plain copy on the same card."""

import sys
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from testbed.in_process import import_checkout

import_checkout()

import linear_peers as peers
import torch
from tables import table

from spillway.offload_core.base.scope import UNWATCHED
from spillway.offload_core.base.sizes import GIB
from spillway.offload_core.encodings.lossless import LosslessPacking

CARD = torch.device("cuda", 0)
FLUX_SHAPES = [(3072, 3072), (9216, 3072), (21504, 3072)]
# The type that the values were rounded to, the type that holds them, and their deviation.
TYPES = {
    "bf16": (torch.bfloat16, torch.bfloat16, 0.02),
    "fp16, of bf16 values": (torch.bfloat16, torch.float16, 0.02),
    "fp16": (torch.float16, torch.float16, 0.02),
    "fp32": (torch.float32, torch.float32, 0.02),
    "fp8 e4m3, scaled": (torch.float32, torch.float8_e4m3fn, 64.0),
}


def copy_bytes_per_second() -> float:
    """Read plus written, far past L2, by the faster of the driver's copy and a kernel that flips each bit."""
    source, target = (torch.zeros(GIB // 4, dtype=torch.int32, device=CARD) for _ in range(2))
    copies: list[list[peers.Product]] = [[target.copy_], [lambda values: torch.bitwise_not(values, out=target)]]
    return 2 * GIB / min(peers.microseconds(copies, source, fewest_calls=4)) * 1e6


def decode_microseconds(values: torch.Tensor) -> tuple[float, int]:
    """With the packed size. Neither the packed bytes nor the targets are in L2."""
    parts = LosslessPacking().encode(values, values.dtype, CARD, UNWATCHED)
    (packed,), (decode, _) = parts.values(), LosslessPacking().decoder(parts, values.numel(), values.dtype, CARD)

    def make() -> peers.Product:
        own, target = packed.to(CARD), torch.empty_like(values, device=CARD)

        def call(_: torch.Tensor) -> torch.Tensor:
            decode(own, target)
            return target

        return call

    calls = peers.rotating(make, len(packed))
    if not torch.equal(calls[0](values).cpu().view(torch.uint8), values.view(torch.uint8)):
        raise ArithmeticError("The decoded bits differ.")
    return peers.microseconds([calls], values, fewest_calls=16)[0], len(packed)


def rows(copy_rate: float) -> Iterator[list[str]]:
    for name, (rounded_to, dtype, deviation) in TYPES.items():
        for shape in FLUX_SHAPES:
            values = torch.randn(shape, device=CARD).mul_(deviation).to(rounded_to).to(dtype).cpu()
            microseconds, nbytes = decode_microseconds(values)
            rate = (nbytes + values.nbytes) / microseconds * 1e6
            cells = f"{nbytes / values.nbytes:.1%}", f"{microseconds:.1f}", f"{rate / 1e9:.0f}"
            yield [name, f"{shape[0]} x {shape[1]}", *cells, f"{rate / copy_rate:.0%}"]


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("The benchmark needs a CUDA GPU.")
    copy_rate = copy_bytes_per_second()
    print(f"{torch.cuda.get_device_name()}. A copy reads plus writes {copy_rate / 1e9:.0f} GB/s.\n")
    print(table(["Stored as", "Weight", "Size", "Microseconds", "GB/s", "Of the copy's rate"], rows(copy_rate)))


if __name__ == "__main__":
    main()
