"""The packed layout, compiling, and each kernel against its reference."""

import itertools
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from core_support import jobs_for, needs_gpu, needs_nvrtc
from hypothesis import given
from hypothesis import strategies as st

from spillway.kernels.low_rank import float32
from spillway.kernels.low_rank import launcher as low_rank
from spillway.kernels.marlin import launcher as marlin
from spillway.kernels.marlin import packing
from spillway.kernels.marlin.packing import Format
from spillway.kernels.marlin.work_split import (
    BLOCKS,
    LARGEST_SHARED_BYTES,
    MOST_SPLITS,
    WorkSplit,
    fitted,
    grouped_blocks,
    split_work,
)
from spillway.kernels.runtime import nvrtc
from spillway.kernels.runtime.launch import Card
from spillway.offload_core import MarlinLinear
from spillway.offload_core.encodings import marlin as encoding
from spillway.offload_core.encodings import on_card

FORMATS = [Format(bits, group_size) for bits in (4, 8) for group_size in (32, 64, 128, 0)]
GROUPED_BLOCKS = [block for block in grouped_blocks(1024) if block.rows in (64, 144, 208, 256)]
VARIANTS = list(itertools.product(FORMATS, (torch.float16, torch.bfloat16)))


def random_packed(outputs, inputs, packed_as, device="cpu"):
    """Every bit pattern is a valid code."""
    torch.manual_seed(0)
    codes = torch.randint(-128, 128, packed_as.codes_shape(outputs, inputs), dtype=torch.int8, device=device)
    return codes, torch.randn(packed_as.scales_shape(outputs, inputs), device=device).div(2**packed_as.bits).bfloat16()


@given(st.sampled_from(FORMATS), st.integers(1, 3), st.integers(1, 3), st.integers(0, 1000))
def test_decoding_undoes_packing(packed_as, strips, spans, seed):
    torch.manual_seed(seed)
    limit, shape = 1 << (packed_as.bits - 1), (16 * strips, 128 * spans)
    values = torch.randint(-limit, limit, shape, dtype=torch.int8)
    scales = torch.randn(shape[0], packed_as.groups(shape[1])).bfloat16()
    codes = packing.pack_codes(values, packed_as.bits)
    expected = values * scales.float().repeat_interleave(shape[1] // scales.shape[1], 1)
    assert codes.shape == packed_as.codes_shape(*shape)
    assert torch.equal(packing.decode(codes, packing.pack_scales(scales), packed_as, torch.float32), expected)


@pytest.mark.parametrize("bits", [4, 8])
def test_the_layout_is_the_documented_one(bits):
    """Users have stored it, so it must never change."""
    torch.manual_seed(0)
    values = torch.randint(-8, 8, (32, 128), dtype=torch.int8)
    words = packing.pack_codes(values, bits).view(torch.int32).view(2, -1, 32, 4).tolist()
    for output, column in itertools.product(range(32), range(128)):
        (tile, within), in_word = divmod(column, 256 // bits), 32 // bits
        lane, half, place = output % 8 * 4 + within % 32 // 8, output % 16 // 8, within % in_word
        word = 2 * (within // 32) + half if bits == 4 else 2 * half + within % 8 // 4
        code = words[output // 16][tile][lane][word] >> (place % 2 * 16 + place // 2 * bits)
        assert (code - int(values[output, column])) % 2**bits == 0
    assert packing.pack_scales(torch.arange(16)[:, None]).flatten().tolist()[:4] == [0, 8, 1, 9]


@given(st.integers(1, 5000), st.integers(1, 30000), st.integers(1, 200), st.sampled_from(FORMATS), st.integers(1, 170))
def test_every_split_fits_an_rtx_card(rows, outputs, spans, packed_as, multiprocessors):
    block, splits = split_work(rows, outputs, 128 * spans, packed_as, multiprocessors)
    assert block.shared_bytes(packed_as) <= LARGEST_SHARED_BYTES
    assert block.stages >= 2
    assert 1 <= splits <= min(MOST_SPLITS, multiprocessors)


@needs_nvrtc
@pytest.mark.parametrize("capability", [80, 86, 89, 90, 120])
def test_every_kernel_compiles(capability, tmp_path):
    """Every block and every format, though not every pair of the two."""
    jobs = [("decode.cu", marlin.decode_constants(*variant)) for variant in VARIANTS]
    for index in range(max(len(BLOCKS), len(VARIANTS))):
        (packed_as, dtype), block = VARIANTS[(index + capability) % len(VARIANTS)], BLOCKS[index % len(BLOCKS)]
        jobs.append(("fused.cu", marlin.fused_constants(packed_as, dtype, fitted(block, packed_as), index % 3 == 0)))
    jobs = jobs_for(capability, jobs)
    if capability == 90:
        jobs.append(("fused.cu", marlin.fused_constants(*VARIANTS[0], GROUPED_BLOCKS[0], False)))
    source = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float16)[capability % 3]
    jobs.append(("low_rank.cu", low_rank.constants(source, torch.float16 if capability % 3 else torch.bfloat16, 64)))
    with ThreadPoolExecutor() as compilers:
        cubins = set(compilers.map(lambda job: nvrtc.cubin_for(*job, capability, tmp_path), jobs))
    assert len(cubins) == len(jobs)
    assert all(cubin.startswith(b"\x7fELF") for cubin in cubins)


@needs_nvrtc
def test_the_kernel_cache_is_used_mended_and_optional(tmp_path, monkeypatch):
    compiled, compile_now = [], nvrtc._compile
    monkeypatch.setattr(nvrtc, "_compile", lambda *job: compiled.append(job) or compile_now(*job))
    job = "decode.cu", marlin.decode_constants(*VARIANTS[0]), 86
    cubin = nvrtc.cubin_for(*job, tmp_path)
    assert (nvrtc.cubin_for(*job, tmp_path), len(compiled)) == (cubin, 1)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert (nvrtc.cubin_for(*job, tmp_path), len(compiled)) == (cubin, 2)
    assert nvrtc.cubin_for(*job, path / "not a folder") == cubin
    with pytest.raises(nvrtc.CompileError, match="gpu-architecture"):
        nvrtc.cubin_for(*job[:2], 990, tmp_path)


def test_the_reference_says_so_once(device, caplog, monkeypatch):
    def refuse(*_):
        raise nvrtc.CompileError("this torch has no NVRTC")

    layer = MarlinLinear.from_linear(torch.nn.Linear(128, 16, device=device, dtype=torch.bfloat16))
    x = torch.randn(2, 128, device=device).bfloat16()
    expected = layer(x)
    monkeypatch.setattr(on_card, "Card", refuse)
    encoding.kernels_for.cache_clear()
    on_card._loaded.cache_clear()
    caplog.clear()
    try:
        with caplog.at_level(logging.WARNING):
            torch.testing.assert_close(layer(x), expected)
            layer(x.half())
    finally:
        encoding.kernels_for.cache_clear()
        on_card._loaded.cache_clear()
    assert caplog.text.count("slower torch reference") == 1


@needs_gpu
@pytest.mark.parametrize(("packed_as", "dtype"), VARIANTS)
def test_the_decode_kernel_equals_the_reference(packed_as, dtype):
    packed = random_packed(80, 384, packed_as, "cuda")
    kernels = encoding.kernels_for(packed[0].device, dtype)
    assert torch.equal(kernels.decode(*packed, packed_as, dtype), packing.decode(*packed, packed_as, dtype))


@needs_gpu
@pytest.mark.parametrize("block", [*BLOCKS, *GROUPED_BLOCKS], ids=str)
@pytest.mark.parametrize(("packed_as", "dtype"), [(Format(4, 64), torch.bfloat16), (Format(8, 32), torch.float16)])
def test_every_block_with_and_without_clusters(block, packed_as, dtype, tmp_path):
    """Without them, this is the path of sm_80 to sm_89. The two must agree to the bit."""
    card, shape = Card(0, tmp_path), (2 * block.rows + 1, 299, 2944)
    if block.in_groups and card.capability != 90:
        pytest.skip("needs a Hopper card")
    packed = random_packed(*shape[1:], packed_as, "cuda")
    x, bias = (torch.randn(size, device="cuda").div(16).to(dtype) for size in (shape[::2], shape[1]))
    exact = x.double() @ packing.decode(*packed, packed_as, dtype)[: shape[1]].double().T + bias
    fewer = torch.tensor([block.rows + 1], dtype=torch.int32, device="cuda")
    for splits, cap, live in ((1, None, None), (3, None, None), (MOST_SPLITS, None, None), (2, 4, fewer)):
        split = WorkSplit(fitted(block, packed_as), splits)
        plain, newest = (
            marlin.FusedProduct(marlin.Marlin(card, new), packed_as, dtype, shape, split, cap)(x, *packed, bias, live)
            for new in (False, card.capability >= 90)
        )
        if live is not None:
            exact[int(live) :] = 0
        assert torch.equal(plain, newest)
        torch.testing.assert_close(plain.double(), exact, rtol=torch.finfo(dtype).eps, atol=1e-4)


@needs_gpu
def test_a_cap_limits_the_blocks_launched(monkeypatch):
    grids, make = [], Card.kernel
    monkeypatch.setattr(Card, "kernel", lambda *job: grids.append(job[-1].grid) or make(*job))
    layer = MarlinLinear(2048, 1111, max_multiprocessors=5, device="cuda", dtype=torch.float16)
    layer(torch.ones(3000, 2048, device="cuda").half())
    assert 1 < torch.tensor(grids[-1]).prod() <= 5


@needs_gpu
@pytest.mark.parametrize("source", [torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16])
@pytest.mark.parametrize(("rows", "columns", "rank"), [(16, 64, 1), (272, 320, 7), (528, 192, 64), (48, 64, 128)])
def test_the_low_rank_sum_rounds_as_separate_ops_do(source, rows, columns, rank, tmp_path):
    """With small whole numbers, whose product is the same in any order."""
    torch.manual_seed(0)
    up, down = (torch.randint(-8, 9, shape, device="cuda").bfloat16() for shape in ((rows, rank), (rank, columns)))
    weight, target = torch.randn(rows, columns, device="cuda").to(source), up.new_full((rows, columns), torch.nan)
    low_rank.LowRank(Card(0, tmp_path.parent)).add(weight, None, up, down, 0.003, target)
    assert torch.equal(target, weight.bfloat16() + 0.003 * (up.float() @ down.float()).bfloat16())


@needs_gpu
@pytest.mark.parametrize("dtype", float32.TARGET_TYPES)
@pytest.mark.parametrize(("rows", "columns", "rank"), [(1, 8, 1), (131, 328, 7), (256, 128, 64), (70, 200, 133)])
def test_the_float32_sum_rounds_as_separate_ops_do(dtype, rows, columns, rank, tmp_path):
    """With small whole numbers, whose product is the same in any order."""
    torch.manual_seed(0)
    up, down = (torch.randint(-99, 99, shape, device="cuda").float() for shape in ((rows, rank), (rank, columns)))
    weight = torch.randn(rows, columns, device="cuda").to(dtype)
    expected = weight + (3e-5 * (up.double() @ down.double()).float()).to(dtype)
    float32.Float32LowRank(Card(0, tmp_path.parent)).add(weight, up, down, 3e-5)
    assert torch.equal(weight, expected)
