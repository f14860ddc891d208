"""Torch operators in references: each passes its own result in float64, and fails a slightly wrong one."""

from contextlib import nullcontext
from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from kernelproof.oracles._tape.bit_patterns import OPERATIONS, combined
from kernelproof.oracles._tape.bounds import Bounds
from kernelproof.testing import assert_matches

EXAMPLE = "probe-example-seed0"
STEPS = torch.tensor([-1.0, -0.25, 0.5, 1.5])


def as_complex(x):
    return torch.view_as_complex(x.view(4, 8, 2))


REFERENCES = {
    "nan_to_num": lambda x, y: torch.nan_to_num(x / y),
    "isfinite": lambda x, y: torch.where((x / y).isfinite(), x, y),
    "isneginf": lambda x, y: torch.where((x / y).isneginf() | (x / y).isposinf(), x, y),
    "fifth power": lambda x, y: (x**5 * y**-3 + x**0) * (x < 0),
    "cumulative product": lambda x, y: x.cumprod(0),
    "conjugate": lambda x, y: torch.view_as_real(as_complex(x) * as_complex(y).conj()),
    "bucketize": lambda x, y: torch.bucketize(x / y, STEPS.to(x.dtype)) * x,
    "searchsorted": lambda x, y: torch.searchsorted(STEPS.to(x.dtype), x / y, right=True) * x,
    "frexp": lambda x, y: torch.frexp(x / y)[0] + torch.frexp(x / y)[1],
    "copysign": lambda x, y: torch.copysign(x, x / y),
    "logaddexp": lambda x, y: torch.logaddexp(x / 3, y),
    "count with one tie": lambda x, y: ((x / y)[..., None] > STEPS * -(x / y)[0, 0]).sum(-1) * x,
}


@pytest.mark.parametrize("name", REFERENCES)
def test_an_operator_is_followed(name):
    torch.manual_seed(0)
    reference, args = REFERENCES[name], (torch.randn(4, 16), torch.randn(4, 16))

    def kernel(x, y, factor=1.0):
        return (reference(x.double(), y.double()) * factor).float()

    assert_matches(kernel, reference, args, case=EXAMPLE)
    with pytest.raises(AssertionError, match="outside the envelope"):
        assert_matches(lambda x, y: kernel(x, y, 1.001), reference, args, case=EXAMPLE)


def test_huge_logits_may_tie_once_they_are_rounded():
    def reference(x, scale):
        return (x * scale).softmax(-1)

    def kernel(x, scale):
        return (x.float() * scale.float()).softmax(-1).to(x.dtype)

    x = torch.tensor([[194.0, 195.0, 0.0], *[[0.0, 1.0, 2.0]] * 7]).bfloat16()
    scale = torch.tensor([[171.0 * 2**10], *[[1.0]] * 7]).bfloat16()
    assert reference(x, scale)[0].tolist() == [0.5, 0.5, 0]
    assert_matches(kernel, reference, (x, scale), case=EXAMPLE)


def mx_quantized(y, carry=0x200000, half=0x7FFFF):
    """Gives E8M0 scales and the top 12 bits of each scaled value, by the integer tricks of MX references."""
    groups = y.unflatten(-1, (-1, 8))
    power = ((groups.abs().amax(-1, keepdim=True).view(torch.int32) + carry) & 0xFF800000).view(torch.float32)
    bits = (groups / power).view(torch.int32)
    sign = bits & 0x80000000
    size = bits ^ sign
    codes = (size + half + ((size >> 20) & 1)) >> 20
    return (power.view(torch.int32) >> 23).to(torch.uint8), (codes | ((sign >> 20) & 0x800)).to(torch.int16)


@pytest.mark.parametrize("fault", [{}, {"carry": 0x100000}, {"half": 0x70000}], ids=str)
def test_bits_of_computed_floats_are_judged(fault):
    torch.manual_seed(0)

    def reference(x, y):
        return mx_quantized(F.silu(x) * y)

    def kernel(x, y):
        return mx_quantized((y * x) * x.sigmoid(), **fault)

    with pytest.raises(AssertionError, match="outside the envelope") if fault else nullcontext():
        assert_matches(kernel, reference, (torch.randn(8, 64), torch.randn(8, 64)))


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_the_range_of_an_integer_operation_holds_every_result(operation, dtype):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    most = 4 if "shift" in operation else limits.max
    lows = (
        rng.integers(limits.min, limits.max - 3, 5000),
        rng.integers(0 if most == 4 else limits.min, most - 1, 5000),
    )
    widths = rng.integers(0, 4, 5000), rng.integers(0, 2, 5000)
    a, b = (
        Bounds(low * 1.0, low * 1.0, (low + width) * 1.0) for low, width in zip(lows, widths, strict=True)
    )
    found = combined(a, b, operation, np.dtype(dtype))
    judged = ~np.isnan(found.low)
    assert judged[(widths[0] == 0) & (widths[1] == 0)].all()
    for i, j in product(range(4), range(2)):
        x, y = (
            (low + np.minimum(k, width)).astype(dtype)
            for low, k, width in zip(lows, (i, j), widths, strict=True)
        )
        result = getattr(np, operation)(x, y)
        assert ((found.low <= result) & (result <= found.high))[judged].all()


def test_a_quantizer_is_probed_with_a_vast_amax():
    def reference(x, most=127):
        exponent = (x.float().abs().amax(-1, keepdim=True) / 448).log2().ceil().clamp(-127, most)
        return (x / exponent.exp2()).to(torch.float8_e4m3fn), (exponent + 127).to(torch.uint8)

    torch.manual_seed(0)
    args = (torch.randn(8, 32).bfloat16(),)
    assert_matches(lambda x: reference(x), reference, args)
    with pytest.raises(AssertionError, match="outside the envelope"):
        assert_matches(lambda x: reference(x, 31), reference, args)


def test_a_reference_whose_reciprocal_of_a_tiny_scale_overflows_is_followed():
    def reference(x):
        scale = x.abs().amax(-1, keepdim=True).float() / 448
        return (x * (1 / scale)).to(torch.float8_e4m3fn), scale

    torch.manual_seed(0)
    assert_matches(lambda x: reference(x), reference, (torch.randn(8, 32).bfloat16(),))
