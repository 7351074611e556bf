"""MarlinLinear beside cuBLAS in bf16, torch's int4 kernel and, if it is installed, humming-kernels."""

import argparse
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

from testbed.in_process import import_checkout

import_checkout()

import linear_peers as peers
import torch
from tables import table

# Inputs, outputs.
FEW_ROWS_SHAPES = [(5120, 3584 // split) for split in (1, 2, 4, 8)] + [(3072, 18432)]
FLUX_SHAPES = [(3072, 3072), (3072, 9216), (3072, 12288), (12288, 3072), (3072, 21504), (15360, 3072)]
WAN_SHAPES = [(5120, 5120), (5120, 13824), (13824, 5120)]
FEW_ROWS = (1, 2, 4, 8, 16, 32, 64)
# In pairs where the choice of blocks may change.
MIDDLE_ROWS = (1, 16, 17, 32, 33, 48, 49, 64, 65, 128, 129, 192, 193, 256, 257, 384, 385, 512, 1024, 1025, 2048)
MANY_ROWS = (4096, 4608, 16384, 32760)
OVER_BF16 = {
    "middle": (FLUX_SHAPES[::2] + FLUX_SHAPES[3:4], MIDDLE_ROWS),
    "many": (FLUX_SHAPES + WAN_SHAPES, MANY_ROWS),
}
TABLES = ["few", *OVER_BF16]
PEERS: dict[str, Callable[[torch.Tensor], list[peers.Product]]] = {
    "As on sm_8x": peers.ours_as_before_hopper,
    "cuBLAS bf16": peers.dense,
    "torch int4": peers.torch_int4,
    "humming": peers.humming,
    "humming, early launch": lambda weight: peers.humming(weight, starts_early=True),
}


def random_matrix(rows: int, columns: int) -> torch.Tensor:
    return torch.randn(rows, columns, dtype=torch.bfloat16, device="cuda")


def few_rows() -> Iterator[list[str]]:
    for inputs, outputs in FEW_ROWS_SHAPES:
        weight = random_matrix(outputs, inputs)
        contenders = [products for make in (peers.ours, *PEERS.values()) if (products := make(weight))]
        for rows in FEW_ROWS:
            x = random_matrix(rows, inputs)
            require_close(contenders[0][0](x), x @ weight.T)
            ours, *others = peers.microseconds(contenders, x, fewest_calls=64)
            nbytes = peers.packed_bytes(weight) + 2 * rows * (inputs + outputs)
            rates = f"{nbytes / ours / 1e3:.0f}", f"{2 * rows * weight.numel() / ours / 1e6:.1f}"
            beside = [f"{other:.1f} ({other / ours:.2f} x)" for other in others]
            yield [f"{inputs} -> {outputs}", str(rows), f"{ours:.1f}", *rates, *beside]


def over_bf16(shapes: list[tuple[int, int]], row_counts: tuple[int, ...]) -> Iterator[list[str]]:
    for inputs, outputs in shapes:
        weight = random_matrix(outputs, inputs)
        contenders, cells = [peers.dense(weight), peers.ours(weight, 4), peers.ours(weight, 8)], []
        for rows in row_counts:
            x = random_matrix(rows, inputs)
            require_close(contenders[1][0](x), x @ weight.T)
            bf16, int4, int8 = peers.microseconds([each[: 4 if rows > 8192 else None] for each in contenders], x, 4)
            cells.append([f"{bf16:.0f} us", f"{int4 / bf16:.2f} x", f"{int8 / bf16:.2f} x"])
        for kind, row in zip(("bf16", "int4", "int8"), zip(*cells, strict=True), strict=True):
            yield [f"{inputs} -> {outputs}", kind, *row]


def require_close(result: torch.Tensor, exact: torch.Tensor) -> None:
    if not (result - exact).norm() < 0.1 * exact.norm():
        raise ArithmeticError("The result is further off than quantizing explains.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=TABLES, default=TABLES, help="which tables to print")
    chosen = parser.parse_args().rows
    if not torch.cuda.is_available():
        sys.exit("The benchmark needs a CUDA GPU.")
    print(f"{torch.cuda.get_device_name()}. Microseconds a call; in brackets, how many times Spillway's time.")
    if "few" in chosen:
        header = ["Layer", "Rows", "Spillway int4", "GB/s", "TFLOPS", *PEERS]
        print(f"\n{table(header, few_rows())}", flush=True)
    for shapes, row_counts in (OVER_BF16[name] for name in chosen if name in OVER_BF16):
        print(f"\n{table(['Layer', 'Weights', *map(str, row_counts)], over_bf16(shapes, row_counts))}", flush=True)


if __name__ == "__main__":
    main()
