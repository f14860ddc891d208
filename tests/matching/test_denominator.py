"""Flash attention may round or truncate its weights, but its denominator stays in float32."""

import pytest
import torch

from kernelproof.testing import assert_matches

ROUNDINGS = {
    "rounded": lambda p: p.bfloat16().float(),
    "truncated": lambda p: (p.view(torch.int32) & -(1 << 16)).view(torch.float32),
}


def check(rounding, total):
    def kernel(q, k, v):
        logits = q.float() @ k.float().mT * 0.125
        p = (logits - logits.amax(-1, keepdim=True)).exp()
        rounded = ROUNDINGS[rounding](p)
        return (rounded @ v.float() / total(p, rounded)).bfloat16()

    generator = torch.Generator().manual_seed(0)
    example = [torch.randn(1, 1, n, 64, generator=generator).bfloat16() for n in (48, 192, 192)]
    assert_matches(kernel, torch.nn.functional.scaled_dot_product_attention, example)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("summed", [0, 1])
def test_it_may_sum_the_weights_before_or_after_their_rounding(rounding, summed):
    check(rounding, lambda *weights: weights[summed].sum(-1, keepdim=True))


def test_a_denominator_in_bf16_fails():
    with pytest.raises(AssertionError, match="outside the envelope"):
        check("rounded", lambda p, rounded: p.sum(-1, keepdim=True).bfloat16().float())
