"""The torch reference of 8-bit operands against plain arithmetic, and the kernels against the reference."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from core_support import jobs_for, needs_gpu, needs_nvrtc
from hypothesis import given, settings
from hypothesis import strategies as st

from spillway.kernels.eight_bit import launcher, reference
from spillway.kernels.eight_bit.reference import FP8, INT8
from spillway.kernels.gguf import reference as gguf
from spillway.kernels.gguf.blocks import FORMATS
from spillway.kernels.marlin import packing
from spillway.kernels.runtime import nvrtc
from spillway.kernels.runtime.launch import Card
from testbed.gguf_blocks import random_blocks

WIDTHS = (64, 320, 3072, 15360, launcher.WIDEST)


def values_of(operand):
    stages = reference.rotation_stages(operand.codes.dtype, operand.codes.shape[1])
    return reference.rotated(operand.codes, stages).double() * operand.scales[:, None]


def awkward_rows(width, dtype, seed=0):
    """Ordinary, zero, with an outlier, at the type's largest, tiny, and with a mean."""
    rows = torch.randn(6, width, generator=torch.Generator().manual_seed(seed))
    rows[1], rows[2, 5], rows[3], rows[4], rows[5] = (
        0,
        3000,
        rows[3].sign() * torch.finfo(dtype).max,
        rows[4] * 1e-3,
        rows[5] + 9,
    )
    return rows.to(dtype)


@pytest.mark.parametrize("stages", [3, 4])
def test_the_rotation_is_a_symmetric_hadamard_matrix_with_no_row_of_ones(stages):
    matrix = reference.rotated(torch.eye(4**stages), stages)
    assert torch.equal(matrix @ matrix, torch.eye(4**stages))
    assert torch.equal(matrix, matrix.t())
    assert (matrix.abs() == 2.0**-stages).all()
    assert (matrix.sum(1) == 1).all()


@pytest.mark.parametrize(("code_dtype", "tolerance"), [(INT8, 0.012), (FP8, 0.04)])
@settings(max_examples=20)
@given(st.integers(1, 12), st.sampled_from(launcher.FLOAT_TYPES), st.integers(0, 99))
def test_every_row_keeps_its_values(code_dtype, tolerance, groups, dtype, seed):
    rows = awkward_rows(64 * groups, dtype, seed)
    errors = values_of(reference.quantize(rows, code_dtype)) - rows.double()
    assert (errors.norm(dim=1) <= 3 * tolerance * rows.double().norm(dim=1)).all()
    assert errors[0].norm() < tolerance * rows[0].double().norm()


@pytest.mark.parametrize("code_dtype", [INT8, FP8])
def test_a_nan_reaches_its_own_rows_scale_alone(code_dtype):
    rows = torch.ones(2, 64)
    rows[1, 3] = torch.nan
    assert reference.quantize(rows, code_dtype).scales.isnan().tolist() == [False, True]


@needs_nvrtc
@pytest.mark.parametrize("capability", [75, 80, 86, 89, 90, 120])
def test_every_source_compiles(capability, tmp_path):
    sources, types = [*launcher.FLOAT_TYPES, 4, 8, *FORMATS], (INT8, FP8 if capability >= 89 else INT8)
    each = [launcher.constants(source, types[index % 2], WIDTHS[index % 3]) for index, source in enumerate(sources)]
    jobs = [("operands.cu", constants) for constants in each]
    jobs += [("sums.cu", launcher.sums_constants(dtype)) for dtype in launcher.FLOAT_TYPES]
    jobs += [("product.cu", launcher.product_constants(dtype)) for dtype in launcher.FLOAT_TYPES if capability >= 80]
    jobs += [
        ("few_rows.cu", launcher.few_rows_constants(dtype, types[dtype.itemsize == 2], 256))
        for dtype in launcher.FLOAT_TYPES
    ]
    with ThreadPoolExecutor() as compilers:
        cubins = compilers.map(lambda job: nvrtc.cubin_for(*job, capability, tmp_path), jobs_for(capability, jobs))
    assert all(cubin.startswith(b"\x7fELF") for cubin in cubins)


@pytest.fixture(params=[INT8, FP8])
def code_dtype(request):
    if request.param == FP8 and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a card with fp8")
    return request.param


@pytest.fixture
def kernels(tmp_path):
    return launcher.EightBitKernels(Card(0, tmp_path.parent))


def assert_same(ours, expected):
    assert torch.equal(ours.scales.cpu(), expected.scales)
    assert torch.equal(ours.codes.float().cpu(), expected.codes.float())


@needs_gpu
@pytest.mark.parametrize("dtype", launcher.FLOAT_TYPES)
def test_the_operand_kernel_equals_the_reference_on_floats(kernels, code_dtype, dtype):
    for width in WIDTHS:
        rows = awkward_rows(width + 64, dtype)
        for columns in (slice(64, None), slice(3, width + 3)):
            assert_same(
                kernels.quantize(rows.cuda()[:, columns], code_dtype), reference.quantize(rows[:, columns], code_dtype)
            )


@needs_gpu
@pytest.mark.parametrize("kind", FORMATS)
def test_the_operand_kernel_equals_the_reference_on_gguf(kernels, code_dtype, kind):
    shape = 5, 19 * 256
    blocks = random_blocks(kind, kind, shape[0] * shape[1], 0.02, torch.device("cpu"))
    expected = reference.quantize(gguf.decode(blocks, FORMATS[kind], shape, torch.float16), code_dtype)
    assert_same(kernels.from_gguf(blocks.cuda(), kind, shape, code_dtype), expected)


@needs_gpu
@pytest.mark.parametrize("packed_as", [packing.Format(4, 64), packing.Format(8, 64), packing.Format(4, 0)])
def test_the_operand_kernel_equals_the_reference_on_marlin(kernels, code_dtype, packed_as):
    torch.manual_seed(0)
    shape = 48, 320
    codes = torch.randint(-128, 128, packed_as.codes_shape(*shape), dtype=torch.int8)
    scales = torch.randn(packed_as.scales_shape(*shape)).to(packing.SCALE_DTYPE)
    expected = reference.quantize(packing.decode(codes, scales, packed_as, torch.float32)[:, : shape[1]], code_dtype)
    assert_same(kernels.from_marlin(codes.cuda(), scales.cuda(), packed_as, shape, code_dtype), expected)


@needs_gpu
@pytest.mark.parametrize("dtype", launcher.FLOAT_TYPES)
@pytest.mark.parametrize("has_bias", [False, True])
def test_the_sums_kernel_equals_the_reference(kernels, dtype, has_bias):
    torch.manual_seed(0)
    sums = torch.randint(-(2**28), 2**28, (13, 528), dtype=torch.int32)
    given = sums, torch.rand(13) * 1e-3, torch.rand(528) * 1e-4, torch.randn(528).to(dtype) if has_bias else None
    reference.scale_sums(*given, expected := torch.empty(sums.shape, dtype=dtype))
    kernels.scale_sums(*(each if each is None else each.cuda() for each in given), ours := expected.cuda().fill_(7))
    assert torch.equal(ours.cpu(), expected)


@needs_gpu
@pytest.mark.parametrize("dtype", launcher.FLOAT_TYPES)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 16, 64), (131, 272, 192), (1300, 528, 1088)])
def test_the_product_kernel_equals_the_reference(kernels, dtype, rows, outputs, inputs):
    if not kernels.multiplies:
        pytest.skip("needs an RTX 30 card or newer")
    torch.manual_seed(0)
    x, weight = (reference.quantize(torch.randn(each, inputs), INT8) for each in (rows, outputs))
    on_card = [reference.Operand(each.codes.cuda(), each.scales.cuda()) for each in (x, weight)]
    sums, expected = x.codes.double() @ weight.codes.double().t(), torch.empty(rows, outputs, dtype=dtype)
    for bias in (None, torch.randn(outputs).to(dtype)):
        reference.scale_sums(sums, x.scales, weight.scales, bias, expected)
        kernels.multiply_int8(*on_card, bias if bias is None else bias.cuda(), ours := expected.cuda().fill_(7))
        assert torch.equal(ours.cpu(), expected)


@needs_gpu
@pytest.mark.parametrize("dtype", launcher.FLOAT_TYPES)
@pytest.mark.parametrize(("rows", "width"), [(1, 64), (3, 320), (4, 3328)])
def test_the_few_rows_kernel_loses_only_the_last_rounding(kernels, code_dtype, dtype, rows, width):
    torch.manual_seed(0)
    x, bias = torch.randn(rows, width + 3).to(dtype)[:, 3:], torch.randn(48).to(dtype)
    weight = reference.quantize(torch.randn(48, width) / width**0.5, code_dtype)
    ours = kernels.multiply_few_rows(x.cuda(), reference.Operand(*(each.cuda() for each in weight)), bias.cuda())
    exact = x.double() @ values_of(weight).t() + bias
    torch.testing.assert_close(ours.cpu().double(), exact, rtol=torch.finfo(dtype).eps, atol=1e-5)
