"""Seeded random blocks of any GGUF type. It needs no ComfyUI, which cannot run under compute-sanitizer."""

import functools
import zlib

import torch

from spillway.kernels.gguf import reference
from spillway.kernels.gguf.blocks import FORMATS

_SAMPLED_BLOCKS = 1024


def random_blocks(name: str, kind: str, count: int, deviation: float, device: torch.device) -> torch.Tensor:
    """Every code and small scale is random. The fp16 factors are such that the values lie around 0."""
    block = FORMATS[kind]
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    shape = count // block.values, block.nbytes
    blocks = torch.randint(256, shape, generator=generator, dtype=torch.uint8, device=device)
    spread = deviation * (torch.rand(len(blocks), 1, generator=generator, device=device) + 0.5)
    d, dmin = _unit_factors(kind)
    return _with_factors(blocks, kind, spread * d, spread * dmin).flatten()


@functools.cache
def _unit_factors(kind: str) -> tuple[float, float]:
    """The `d` and `dmin` that give random blocks a mean of 0 and a deviation of 1."""
    block, generator = FORMATS[kind], torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (_SAMPLED_BLOCKS, block.nbytes), generator=generator, dtype=torch.uint8)

    def values(d: float, dmin: float) -> torch.Tensor:
        data = _with_factors(blocks, kind, *(torch.full((len(blocks), 1), each) for each in (d, dmin)))
        return reference.decode(data, block, (len(blocks) * block.values,), torch.float32)

    dmin = 0.0 if block.dmin_at is None else -float(values(1.0, 0.0).mean() / values(0.0, 1.0).mean())
    deviation = float(values(1.0, dmin).std())
    return 1 / deviation, dmin / deviation


def _with_factors(blocks: torch.Tensor, kind: str, d: torch.Tensor, dmin: torch.Tensor) -> torch.Tensor:
    block = FORMATS[kind]
    if block.dmin_at is None:  # llama.cpp gives these either sign, which also evens out the codes' own mean.
        d = d * (1 - 2 * (blocks[:, 4:5] & 1).float())
    for at, factor in ((block.d_at, d), (block.dmin_at, dmin)):
        if at is not None:
            blocks[:, at : at + 2] = factor.half().view(torch.uint8)
    return blocks
