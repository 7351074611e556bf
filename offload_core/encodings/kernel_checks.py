"""One tiny case for each set of CUDA kernels, compared with what its torch reference gives on the CPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...kernels.eight_bit import reference as eight_bit
from ...kernels.eight_bit.launcher import EightBitKernels
from ...kernels.gguf import reference as gguf
from ...kernels.gguf.blocks import FORMATS
from ...kernels.gguf.launcher import Gguf
from ...kernels.lossless import exponents
from ...kernels.lossless.launcher import Lossless
from ...kernels.low_rank.float32 import Float32LowRank
from ...kernels.low_rank.launcher import LowRank
from ...kernels.marlin import packing
from ...kernels.marlin.launcher import Marlin
from ..base.layout import raw_bytes

_BF16 = torch.bfloat16
_STRENGTH = 2.0**-8  # A power of two, so that every device scales by it exactly.


class DisagreementError(ArithmeticError):
    """A kernel ran, and gave a wrong result."""


class _Random:
    """The same values every time, with torch's own seed left alone."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32)

    def whole(self, low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, high, shape, generator=self._generator)


def _require(is_right: bool, kernel: str) -> None:
    if not is_right:
        raise DisagreementError(f"the kernel that {kernel} gave a wrong result on this card")


def _is_product(y: torch.Tensor, x: torch.Tensor, weights: torch.Tensor) -> bool:
    """But for a few roundings, since the order of a sum depends on the card. The results are about 1."""
    return torch.allclose(y.cpu().double(), x.double() @ weights.double().t(), rtol=0.02, atol=0.01)


def _check_marlin(kernels: Marlin, device: torch.device) -> None:
    random, packed_as, shape = _Random(), packing.Format(4, 64), (32, 1024)
    codes = random.whole(-128, 128, *packed_as.codes_shape(*shape)).to(torch.int8)
    scales, x = (random.normal(*size).div(16).to(_BF16) for size in (packed_as.scales_shape(*shape), (99, shape[1])))
    weights, on_card = packing.decode(codes, scales, packed_as, _BF16), (codes.to(device), scales.to(device))
    _require(torch.equal(kernels.decode(*on_card, packed_as, _BF16).cpu(), weights), "decodes")
    for rows in (x[:3], x):  # Some cards have other instructions for many.
        y = kernels.multiply(rows.to(device), *on_card, packed_as, shape[0], None, None, None)
        _require(_is_product(y, rows, weights), "multiplies")


def _check_lossless(kernels: Lossless, device: torch.device) -> None:
    def joined(tiles: exponents.Tiles) -> torch.Tensor:
        codes, *others = (raw_bytes(each).cpu() for each in tiles)
        return torch.cat([codes, codes.new_zeros(4), *others])

    # With four tiles no section needs padding.
    values, scheme = _Random().normal(4 * exponents.TILE).to(_BF16), exponents.SCHEMES[_BF16][0]
    packed, decoded = joined(exponents.encode(raw_bytes(values), scheme)), torch.zeros_like(values, device=device)
    _require(torch.equal(joined(kernels.encode(raw_bytes(values).to(device), scheme)), packed), "packs")
    kernels.decoder(scheme, len(values))(packed.to(device), decoded)
    _require(torch.equal(decoded.cpu(), values), "unpacks")


def _check_gguf(kernels: Gguf, device: torch.device) -> None:
    for kind in ("Q8_0", "Q4_K"):
        block = FORMATS[kind]
        blocks, shape = _Random().whole(0, 256, 8, block.nbytes).to(torch.uint8), (8, block.values)
        for factor_at in {block.d_at, block.dmin_at or block.d_at}:
            blocks[:, factor_at + 1] = 0x20  # About 0.01 in fp16, so that every value is finite.
        decoded = kernels.decode(blocks.flatten().to(device), kind, shape, _BF16)
        _require(torch.equal(decoded.cpu(), gguf.decode(blocks.flatten(), block, shape, _BF16)), f"decodes {kind}")


def _check_eight_bit(kernels: EightBitKernels, device: torch.device) -> None:
    random = _Random()
    rows, expected = random.normal(4, 256).to(_BF16), torch.zeros(4, 16, dtype=_BF16)
    x, weight = (eight_bit.quantize(each, torch.int8) for each in (rows, random.normal(16, 256) / 16))
    x_on_card, weight_on_card = (eight_bit.Operand(*(part.to(device) for part in each)) for each in (x, weight))
    quantized = kernels.quantize(rows.to(device), torch.int8)
    _require(all(torch.equal(ours.cpu(), part) for ours, part in zip(quantized, x, strict=True)), "quantizes")
    sums, ours = (x.codes.double() @ weight.codes.double().t()).int(), expected.to(device, copy=True)
    eight_bit.scale_sums(sums, x.scales, weight.scales, None, expected)
    if kernels.multiplies:
        kernels.multiply_int8(x_on_card, weight_on_card, None, ours)
    else:
        kernels.scale_sums(sums.to(device), x_on_card.scales, weight_on_card.scales, None, ours)
    _require(torch.equal(ours.cpu(), expected), "multiplies")
    values = eight_bit.rotated(weight.codes, eight_bit.rotation_stages(torch.int8, 256)) * weight.scales[:, None]
    y = kernels.multiply_few_rows(rows.to(device), weight_on_card, None)
    _require(_is_product(y, rows, values), "multiplies few rows")


def _low_rank_case() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """A weight in fp8, two factors, and the sum in bf16. Small whole numbers have the same product in any order."""
    random = _Random()
    weight = random.normal(32, 128).to(torch.float8_e4m3fn)
    up, down = random.whole(-8, 9, 32, 16).float(), random.whole(-8, 9, 16, 128).float()
    return weight, up, down, weight.to(_BF16) + (_STRENGTH * (up @ down)).to(_BF16)


def _check_low_rank(kernels: LowRank, device: torch.device) -> None:
    weight, up, down, expected = _low_rank_case()
    ours = torch.zeros_like(expected, device=device)
    kernels.add(weight.to(device), None, up.to(device, _BF16), down.to(device, _BF16), _STRENGTH, ours)
    _require(torch.equal(ours.cpu(), expected), "adds a LoRA")


def _check_float32_low_rank(kernels: Float32LowRank, device: torch.device) -> None:
    weight, up, down, expected = _low_rank_case()
    ours = weight.to(_BF16).to(device)
    kernels.add(ours, up.to(device), down.to(device), _STRENGTH)
    _require(torch.equal(ours.cpu(), expected), "adds a LoRA in float32")


class KernelCheck(NamedTuple):
    name: str
    since: tuple[int, int]  # The first compute capability that these kernels are used on.
    run: Callable[[Any, torch.device], None]  # Given the launcher. Raises `DisagreementError`.


# By the launcher's class. Every launcher needs a row.
KERNEL_CHECKS: dict[Any, KernelCheck] = {
    Lossless: KernelCheck("lossless", (0, 0), _check_lossless),
    Gguf: KernelCheck("GGUF", (7, 5), _check_gguf),
    Marlin: KernelCheck("int4 and int8", (8, 0), _check_marlin),
    EightBitKernels: KernelCheck("8-bit compute", (7, 5), _check_eight_bit),
    LowRank: KernelCheck("LoRAs", (8, 0), _check_low_rank),
    Float32LowRank: KernelCheck("LoRAs in float32", (7, 5), _check_float32_low_rank),
}
