"""The corrected interpreter against torch and ml_dtypes. On a GPU, the same tests run on the hardware."""

import math
import operator

import ml_dtypes
import numpy as np
import pytest
import torch
import triton
import triton.language as tl

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

BF16 = torch.bfloat16
FP8 = {
    torch.float8_e4m3fn: ml_dtypes.float8_e4m3fn,
    torch.float8_e5m2: ml_dtypes.float8_e5m2,
    torch.float8_e4m3fnuz: ml_dtypes.float8_e4m3fnuz,
}
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="not every GPU has this conversion")
PATTERNS = torch.arange(1 << 16).short()


@triton.jit
def _map(out, operands, FUNCTION: tl.constexpr, SIZE: tl.constexpr):
    index = tl.arange(0, 256) + tl.program_id(0) * 256
    x = tl.load(operands + index, index < SIZE)
    y = tl.load(operands + SIZE + index, index < SIZE)
    z = tl.load(operands + 2 * SIZE + index, index < SIZE)
    tl.store(out + index, FUNCTION(x, y, z), index < SIZE)


@triton.jit
def _cast(out, x, ROUNDING: tl.constexpr, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    tl.store(out + index, tl.load(x + index).to(out.dtype.element_ty, fp_downcast_rounding=ROUNDING))


@pytest.fixture
def cast(device):
    def run(x, dtype, rounding=None):
        out = torch.empty(x.shape, dtype=dtype, device=device)
        step = min(len(x), 1024) if out.is_cuda else len(x)
        for part, source in zip(out.split(step), x.to(device).split(step), strict=True):
            _cast[(1,)](part, source, rounding, step)
        return out.cpu()

    return run


@pytest.fixture
def apply(device):
    def run(function, *operands):
        out = torch.empty_like(operands[0], device=device)
        _map[(triton.cdiv(len(out), 256),)](out, torch.stack(operands * 3).to(device), function, len(out))
        return out.cpu()

    return run


def assert_same(found, expected):
    found, expected = found.double(), expected.double()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(found[found == 0].signbit(), expected[found == 0].signbit())


def around_every_bf16():
    """Each BF16 value, each tie between two, and the float32 neighbours of both."""
    low = torch.tensor([-1, 0, 1, 0x7FFF, 0x8000, 0x8001, 0x4000, 0xC000], dtype=torch.int32)
    return ((PATTERNS.int() << 16)[:, None] + low).flatten().view(torch.float32)


def random_bf16(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


def test_float32_rounds_to_nearest_even_bf16(cast):
    x = around_every_bf16()
    assert_same(cast(x, BF16), x.bfloat16())


def test_float32_truncates_to_bf16_on_request(cast):
    x = around_every_bf16()
    x = torch.where(x.isnan(), 0, x)
    assert_same(cast(x, BF16, "rtz"), (x.view(torch.int32) & -0x10000).view(torch.float32))


@pytest.mark.parametrize(
    ("source", "target"),
    [(BF16, torch.float32), (BF16, torch.float64), (BF16, torch.float16), (torch.float16, BF16)],
)
def test_every_16_bit_pattern_converts(cast, source, target):
    assert_same(cast(PATTERNS.view(source), target), PATTERNS.view(source).to(target))


def test_integers_convert_to_and_from_bf16(cast):
    integers = torch.arange(-2048, 2048, dtype=torch.int32)
    assert_same(cast(integers, BF16), integers.bfloat16())
    fractions = (integers / 7).bfloat16()
    assert_same(cast(fractions, torch.int32), fractions.int())


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [(1 + 2**-8 + 2**-40, torch.float64, 1 + 2**-7), (2**60 + 2**52 + 1, torch.int64, 2**60 + 2**53)],
)
def test_wide_values_round_once_to_bf16(cast, value, dtype, expected):
    assert cast(torch.tensor([value, -value], dtype=dtype), BF16).tolist() == [expected, -expected]


@interpreted
@pytest.mark.parametrize("dtype", FP8)
@pytest.mark.parametrize("source", [torch.float32, BF16, torch.float16])
def test_fp8_rounds_to_nearest_even_and_saturates(cast, source, dtype):
    x = around_every_bf16() if source == torch.float32 else PATTERNS.view(source)
    largest = torch.finfo(dtype).max
    with np.errstate(invalid="ignore"):
        expected = x.float().clamp(-largest, largest).numpy().astype(FP8[dtype]).astype(np.float32)
    assert_same(cast(x, dtype), torch.from_numpy(expected))


@interpreted
@pytest.mark.parametrize("dtype", FP8)
def test_fp8_truncates_on_request(cast, dtype):
    ladder = torch.arange(128).byte().view(dtype).float()
    ladder = ladder[ladder.isfinite()]
    x = PATTERNS.view(BF16).float().nan_to_num()
    expected = ladder[torch.searchsorted(ladder, x.abs(), right=True) - 1].copysign(x)
    assert_same(cast(x, dtype, "rtz"), expected.to(dtype))


@interpreted
@pytest.mark.parametrize("dtype", FP8)
@pytest.mark.parametrize("target", [torch.float32, BF16, torch.float16])
def test_every_fp8_code_widens_exactly(cast, dtype, target):
    codes = torch.arange(256).byte().view(dtype)
    assert_same(cast(codes, target), codes.float())


@triton.jit
def _add(x, y, z):
    return x + y


@triton.jit
def _multiply(x, y, z):
    return x * y


@triton.jit
def _less(x, y, z):
    return (x < y).to(tl.bfloat16)


@triton.jit
def _negate_and_scale(x, y, z):
    return -x * tl.full(x.shape, 0.3, tl.bfloat16)


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (_add, operator.add),
        (_multiply, operator.mul),
        (_less, operator.lt),
        (_negate_and_scale, lambda x, _: -x * torch.tensor(0.3, dtype=BF16)),
    ],
    ids=["add", "multiply", "less", "constant"],
)
def test_bf16_arithmetic(apply, function, reference):
    x, y = random_bf16(2, 1024)
    x[:3] = y[:3] = torch.tensor([3e38, math.inf, math.nan])
    assert_same(apply(function, x, y), reference(x, y))


@triton.jit
def _minimum(x, y, z):
    return tl.minimum(x, y)


@triton.jit
def _maximum(x, y, z):
    return tl.maximum(x, y)


@triton.jit
def _maximum_with_nan(x, y, z):
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _clamp(x, y, z):
    return tl.clamp(x, -1.0, 2.0)


@triton.jit
def _clamp_with_nan(x, y, z):
    return tl.clamp(x, -1.0, 2.0, propagate_nan=tl.PropagateNan.ALL)


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (_minimum, [1, -3, -5]),
        (_maximum, [1, -3, 4]),
        (_maximum_with_nan, [math.nan, math.nan, 4]),
        (_clamp, [-1, -1, 2]),
        (_clamp_with_nan, [math.nan, -1, 2]),
    ],
    ids=["minimum", "maximum", "maximum-nan", "clamp", "clamp-nan"],
)
def test_nan_is_dropped_unless_it_is_asked_for(apply, function, expected, dtype):
    x, y = torch.tensor([[math.nan, -3, 4], [1, math.nan, -5]], dtype=dtype)
    assert_same(apply(function, x, y), torch.tensor(expected))


@triton.jit
def _fma(x, y, z):
    return tl.fma(x, y, z)


@pytest.mark.parametrize(
    ("dtype", "operands", "expected"),
    [
        (BF16, (1 + 2**-7, 1 - 2**-7, -1), -(2**-14)),
        # The product is a tie, which only the tiny addend breaks.
        (BF16, (17, 17, 2**-100), 290),
        (torch.float32, (4097, 4097, 2**-100), 4097 * 4097 + 1),
    ],
)
def test_fma_rounds_once(apply, dtype, operands, expected):
    assert apply(_fma, *torch.tensor(operands, dtype=dtype)[:, None]).item() == expected


@triton.jit
def _reduce(out, x):
    index = tl.arange(0, 8)
    tile = tl.load(x + index[:, None] * 8 + index[None, :])
    tl.store(out + index, tl.sum(tile, axis=1))
    tl.store(out + 8 + index, tl.max(tile, axis=0))
    tl.store(out + 16 + index, tl.argmin(tile, axis=1))
    tl.store(out + 24 + index, tl.cumsum(tl.load(x + index), axis=0))
    tl.store(out + 32, tl.sum(tile))


def test_bf16_reductions(device):
    x = (random_bf16(8, 8) * 4).round()
    out = torch.empty(33, device=device)
    _reduce[(1,)](out, x.to(device))
    expected = torch.cat([x.sum(1), x.amax(0), x.argmin(1), x[0].cumsum(0), x.sum()[None]])
    assert out.tolist() == expected.tolist()


@triton.jit
def _reorder(out, x):
    index = tl.arange(0, 4)[:, None] * 8 + tl.arange(0, 8)[None, :]
    values = tl.load(x + index)
    tl.store(out + index, tl.flip(values, 1))
    tl.store(out + 32 + index, tl.sort(values))
    tl.store(out + 64 + tl.arange(0, 8), tl.xor_sum(values, 0))


def test_flip_sort_and_xor_sum(device):
    x = torch.randint(-999, 999, (4, 8), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    out = torch.empty(9, 8, dtype=torch.int32, device=device)
    _reorder[(1,)](out, x.to(device))
    assert out.tolist() == [
        *x.flip(1).tolist(),
        *x.sort().values.tolist(),
        (x[0] ^ x[1] ^ x[2] ^ x[3]).tolist(),
    ]


@triton.jit
def _dot(out, a, b):
    index = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(out + index, tl.dot(tl.load(a + index), tl.load(b + index)))


@pytest.mark.parametrize("dtype", [BF16, *(pytest.param(dtype, marks=interpreted) for dtype in FP8)])
def test_dot_reads_narrow_operands_and_keeps_nan(device, dtype):
    a, b = (random_bf16(2, 32, 32) * 3).round() / 512
    a[3, 5] = math.nan
    a, b = a.to(dtype), b.to(dtype)
    out = torch.empty(32, 32, device=device)
    _dot[(1,)](out, a.to(device), b.to(device))
    torch.testing.assert_close(out.cpu(), a.float() @ b.float(), rtol=0, atol=0, equal_nan=True)


@triton.jit
def _scalars(out, x, factor, wide: tl.float64, count: tl.int64, flag):
    tl.store(out, tl.load(x) * factor)
    tl.store(out + 1, wide)
    tl.store(out + 2, count * count)
    total = count * 0
    for step in range(count >> 18):
        total += step
    tl.store(out + 3, tl.where(flag, total, -1))


def test_scalar_arguments_have_their_types_on_a_gpu(device):
    out = torch.empty(4, dtype=torch.float64, device=device)
    _scalars[(1,)](out, torch.ones(1, dtype=BF16, device=device), 0.1, 0.1, count=1 << 20, flag=True)
    assert out.tolist() == [float(np.float32(0.1)), 0.1, 2**40, 6]
