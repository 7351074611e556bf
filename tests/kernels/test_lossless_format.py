"""The lossless layout: exact for every bit pattern, as documented, and the same from the kernels."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from core_support import jobs_for, needs_gpu, needs_nvrtc
from hypothesis import given
from hypothesis import strategies as st

from spillway.kernels.lossless import exponents
from spillway.kernels.lossless import launcher as lossless
from spillway.kernels.lossless.exponents import SCHEMES, TILE
from spillway.kernels.runtime import nvrtc
from spillway.offload_core.base.layout import raw_bytes
from spillway.offload_core.base.scope import UNWATCHED
from spillway.offload_core.encodings.lossless import LosslessPacking, kernels_for

VARIANTS = [(dtype, scheme) for dtype, schemes in SCHEMES.items() for scheme in schemes]
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def random_bits(count, dtype):
    return torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8).view(dtype)


def mixture(count, dtype, noise, scale=1.0):
    """Weights with a share of random bit patterns, and of the values that arithmetic would lose."""
    values = raw_bytes(torch.randn(count).mul(scale).bfloat16().to(dtype)).view(INTEGERS[dtype.itemsize])
    lowest = torch.iinfo(values.dtype).min
    special = torch.tensor([0, lowest, 1, lowest + 1, -1, -1 - lowest], dtype=values.dtype)
    special = torch.cat([special, torch.tensor([torch.inf, -torch.inf, torch.nan]).to(dtype).view(values.dtype)])
    odd = torch.where(torch.rand(count) < 0.2, special[torch.randint(9, (count,))], random_bits(count, values.dtype))
    return torch.where(torch.rand(count) < noise, odd, values).view(dtype)


def whole_tiles(values):
    return torch.nn.functional.pad(raw_bytes(values), (0, -values.numel() % TILE * values.itemsize))


def joined(tiles):
    """As docs/formats.md has it."""
    codes, ends, bases, escapes = (raw_bytes(each) for each in tiles)
    return torch.cat([codes, codes.new_zeros(4), ends, bases, codes.new_zeros(-len(bases) % 4), escapes])


def same_bits(values, expected):
    return values.stride() == expected.stride() and torch.equal(raw_bytes(values).cpu(), raw_bytes(expected).cpu())


@given(st.sampled_from(VARIANTS), st.integers(1, 3100), st.sampled_from([0, 0.02, 1]), st.integers(-135, 127))
def test_decoding_undoes_encoding(variant, count, noise, exponent):
    (dtype, scheme), _ = variant, torch.manual_seed(count)
    values = mixture(count, dtype, noise, 2.0**exponent if count % 2 else 1.0)
    decoded = torch.empty_like(values)
    exponents.decode(scheme, joined(exponents.encode(whole_tiles(values), scheme)), decoded)
    assert same_bits(decoded, values)


@pytest.mark.parametrize(("dtype", "scheme"), [each for each in VARIANTS if each[0].itemsize <= 2])
def test_every_bit_pattern_as_a_code_and_as_an_escape(device, dtype, scheme):
    ordered = torch.arange(1 << 16).to(INTEGERS[dtype.itemsize]).sort().values
    values = torch.cat([ordered, ordered[torch.randperm(len(ordered))]]).view(dtype).to(device)
    kernels, decoded = kernels_for(device), torch.empty_like(values)
    decode = kernels.decoder(scheme, len(values)) if kernels else functools.partial(exponents.decode, scheme)
    decode(joined((kernels or exponents).encode(raw_bytes(values), scheme)), decoded)
    assert same_bits(decoded, values)


@pytest.mark.parametrize(("dtype", "scheme"), VARIANTS)
def test_the_layout_is_the_documented_one(dtype, scheme):
    """Users have stored it, so it must never change. This reads it by the words of docs/formats.md."""
    torch.manual_seed(0)
    values = mixture(2 * TILE, dtype, 0.05)
    data = bytes(joined(exponents.encode(raw_bytes(values), scheme)).tolist())
    (e, m, w, d), b, k = scheme, 8 * dtype.itemsize, 1 + scheme.window + scheme.mantissa - scheme.dropped

    def number(at, nbytes):
        return int.from_bytes(data[at : at + nbytes], "little")

    starts, escape_bytes, read = 2 * k * 128, 2 if 10 + b - k <= 16 else 4, []
    for tile in range(2):
        for position in range(TILE):
            row, column = divmod(position, TILE // b)
            stream = sum(number((tile * k + slot) * 128 + column * b // 8, b // 8) << slot * b for slot in range(k))
            sign, rest = divmod((stream >> row * k) % 2**k, 2 ** (k - 1))
            read.append((sign << b - 1) + (data[starts + 12 + tile] << m) + (rest << d))
        for index in range(number(starts + 4 * tile, 4), number(starts + 4 * tile + 4, 4)):
            lost, position = divmod(number(starts + 16 + index * escape_bytes, escape_bytes), TILE)
            value = read[tile * TILE + position]
            high = lost % 2 ** (e - w) << m + w
            read[tile * TILE + position] = (value & 1 << b - 1) + high + value % 2 ** (m + w) + (lost >> e - w)
    assert read == [each % 2**b for each in values.view(INTEGERS[dtype.itemsize]).tolist()]


@pytest.mark.parametrize(
    ("rounded_to", "dtype", "scale", "share"),
    [
        (torch.bfloat16, torch.bfloat16, 0.02, 0.71),
        (torch.bfloat16, torch.float16, 0.02, 0.71),
        (torch.float16, torch.float16, 0.02, 0.9),
        (torch.bfloat16, torch.float32, 0.02, 0.37),
        (torch.float16, torch.float32, 0.02, 0.46),
        (torch.float32, torch.float32, 0.02, 0.86),
        (torch.float32, torch.float8_e4m3fn, 0.02, 0.76),
        (torch.float32, torch.float8_e4m3fn, 90, 0.92),
        (torch.float32, torch.float8_e5m2, 0.02, 0.79),
    ],
)
def test_each_type_gets_the_scheme_that_suits_it(device, rounded_to, dtype, scale, share):
    """The shape is odd, is not in row order, and takes several slices."""
    torch.manual_seed(0)
    values = torch.randn(7, 301, 131).mul(scale).clamp(-448, 448).to(rounded_to).to(dtype).permute(2, 0, 1)
    packing = LosslessPacking()
    parts = packing.encode(values, dtype, device, UNWATCHED)
    ((_, packed),) = parts.items()
    decoded = torch.empty_like(values, device=device)
    packing.decoder(parts, values.numel(), dtype, device)[0](packed.to(device), decoded)
    assert same_bits(decoded, values)
    assert share - 0.02 < len(packed) / values.nbytes < share
    assert packing.expected_bytes(values, dtype) == pytest.approx(len(packed), rel=0.01)


@pytest.mark.parametrize("make", [lambda: random_bits(50 * TILE, torch.bfloat16), lambda: torch.ones(9).bfloat16()])
def test_what_would_not_shrink_is_not_packed(device, make):
    assert LosslessPacking().encode(make(), torch.bfloat16, device, UNWATCHED) == {}


@needs_nvrtc
@pytest.mark.parametrize("capability", [75, 80, 86, 89, 90, 120])
def test_every_kernel_compiles(capability, tmp_path):
    jobs = jobs_for(capability, [lossless.constants(scheme) for _, scheme in VARIANTS])
    with ThreadPoolExecutor() as compilers:
        cubins = set(compilers.map(lambda job: nvrtc.cubin_for("lossless.cu", job, capability, tmp_path), jobs))
    assert len(cubins) == len(jobs)


@needs_gpu
@pytest.mark.parametrize(("dtype", "scheme"), VARIANTS)
def test_the_kernels_equal_the_reference(dtype, scheme):
    torch.manual_seed(0)
    kernels = kernels_for(torch.device("cuda", 0))
    for count, noise in ((1, 0), (TILE, 1), (9 * TILE + 77, 0.02), (5 * TILE - 1, 0.3)):
        values = mixture(count, dtype, noise)
        packed = joined(kernels.encode(whole_tiles(values).cuda(), scheme))
        assert torch.equal(packed.cpu(), joined(exponents.encode(whole_tiles(values), scheme)))
        decoded = torch.empty_like(values, device="cuda")
        kernels.decoder(scheme, count)(packed, decoded)
        assert same_bits(decoded, values)
