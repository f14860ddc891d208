"""Torch operators in references: each passes its own result in float64, and fails a slightly wrong one."""

import pytest
import torch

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
