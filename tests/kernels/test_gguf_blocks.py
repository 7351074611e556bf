"""Each block format: the torch reference against the `gguf` package, and the kernel against the reference."""

from concurrent.futures import ThreadPoolExecutor

import gguf
import pytest
import torch
from core_support import jobs_for, needs_gpu, needs_nvrtc
from hypothesis import given, settings
from hypothesis import strategies as st

from spillway.kernels.gguf import launcher, reference
from spillway.kernels.gguf.blocks import FORMATS
from spillway.kernels.low_rank import float32
from spillway.kernels.runtime import nvrtc
from spillway.kernels.runtime.launch import Card

HALF = torch.finfo(torch.float16)


def any_blocks(kind, count, seed):
    """All bits are random, so some factors are tiny, huge, infinite or NaN."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (count, FORMATS[kind].nbytes), dtype=torch.uint8, generator=generator)


def by_the_package(blocks, kind):
    return torch.from_numpy(gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[kind]))


@pytest.mark.parametrize("kind", FORMATS)
@settings(max_examples=10)
@given(st.integers(1, 40), st.integers(0, 1000), st.floats(1e-4, 1))
def test_the_reference_equals_the_package_within_fp16_rounding(kind, count, seed, size):
    block, blocks = FORMATS[kind], any_blocks(kind, count, seed)
    assert (block.values, block.nbytes) == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    for at in {block.d_at, block.dmin_at} - {None}:
        blocks[:, at : at + 2] = ((blocks[:, at : at + 1] - 127.5) * size / 128).half().view(torch.uint8)
    exact, without_minimums = by_the_package(blocks, kind), blocks.clone()
    if block.dmin_at is not None:
        without_minimums[:, block.dmin_at : block.dmin_at + 2] = 0
    # Three roundings, of terms that may cancel. A scale that is subnormal has a fixed error, times its code.
    terms = by_the_package(without_minimums, kind).abs() + exact.abs()
    allowed = 2 * HALF.eps * terms + 64 * HALF.eps * HALF.smallest_normal
    ours = reference.decode(blocks.flatten(), block, tuple(exact.shape), torch.float32)
    assert ((ours - exact).abs() <= allowed).all()
    assert torch.equal(ours.half().float(), ours)


def test_a_large_tensor_is_decoded_in_slices(monkeypatch):
    arguments = any_blocks("Q4_K", 11, 0).flatten(), FORMATS["Q4_K"], (11, 256), torch.float16
    whole = reference.decode(*arguments)
    monkeypatch.setattr(reference, "_VALUES_AT_ONCE", 1024)
    assert torch.equal(reference.decode(*arguments).view(torch.int16), whole.view(torch.int16))


@needs_nvrtc
@pytest.mark.parametrize("capability", [75, 80, 86, 89, 90, 120])
def test_every_format_compiles(capability, tmp_path):
    types = launcher.TARGET_TYPES
    each = [launcher.constants(block, types[(index + capability) % 3]) for index, block in enumerate(FORMATS.values())]
    jobs = jobs_for(capability, [("gguf.cu", constants) for constants in each])
    jobs.append(("float32.cu", float32.constants(types[(capability + 1) % 3])))
    with ThreadPoolExecutor() as compilers:
        cubins = set(compilers.map(lambda job: nvrtc.cubin_for(*job, capability, tmp_path), jobs))
    assert len(cubins) == len(jobs)
    assert all(cubin.startswith(b"\x7fELF") for cubin in cubins)


@needs_gpu
@pytest.mark.parametrize("kind", FORMATS)
def test_the_gguf_kernel_equals_the_reference(kind, tmp_path):
    kernels, block = launcher.Gguf(Card(0, tmp_path.parent)), FORMATS[kind]
    for count in (1, 5, 1024, 2051):
        data, shape = any_blocks(kind, count, count).flatten(), (count, block.values)
        for dtype in launcher.TARGET_TYPES:
            ours, expected = (
                kernels.decode(data.cuda(), kind, shape, dtype),
                reference.decode(data, block, shape, dtype),
            )
            assert torch.equal(ours.isnan().cpu(), expected.isnan())
            bits = [each.cpu().masked_fill(expected.isnan(), 0).view(torch.uint8) for each in (ours, expected)]
            assert torch.equal(*bits)
